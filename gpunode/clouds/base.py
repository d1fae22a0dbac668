"""What every cloud's client must do: list, rent and destroy machines."""

import abc
import datetime
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from gpunode.clouds import pace
from gpunode.clouds.errors import BadKey, CloudError, OutcomeUnknown
from gpunode.models.gpus import Gpus
from gpunode.spec.providers.rented import KeyValue, Place, RentedMachine
from gpunode.state.rental import Mark, Order, Rental, read_label

State = Literal["starting", "running", "stopped", "broken", "deleting"]
# Where a machine is heading although its state does not show it. A queued one waits for a GPU,
# and a stranded one was started without its GPU.
Transition = Literal["queued", "starting", "stranded", "stopping"]
Configured = Callable[
    [str], str | None
]  # reads the stack file, as `spec.loading.load.look_up` does


class Report(Protocol):
    """Takes what a slow call has to tell the user while it runs."""

    def progress(self, text: str) -> None: ...
    def note(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...


def epoch(moment: datetime.datetime) -> float:
    """Turns a cloud's time into seconds since 1970. One without a time zone is in UTC."""
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


@dataclass(frozen=True)
class Offer:
    """A machine that could be rented now."""

    id: str
    text: str
    usd_per_hour: float  # with its address and disks
    host: str = ""  # the machine behind it, where one offer can be rented only once
    download_usd: float = 0
    details: Any = field(default=None, compare=False, repr=False)
    gpus: Gpus | None = None  # None if they are not known
    disk_gb: float = 0  # where the machine's keys do not set it
    parked_usd_per_hour: float = 0
    image: str = ""  # its name; like the driver, empty if it is not known
    driver: str = ""  # the NVIDIA driver that the machine comes with
    ends: float | None = None  # as in `Instance`
    # What a stack file writes in `machine` to get one like it, besides `provider`.
    keys: Mapping[str, KeyValue] = field(default_factory=dict, compare=False)
    site: str = ""  # where no host is named: the `Instance.host` of what it rents, as a data center


@dataclass(frozen=True)
class Instance:
    """A machine that exists. `details` is the cloud's own record, which only its client reads."""

    id: str
    label: str
    state: State
    status: str  # in the cloud's own words
    addresses: dict[str, str] = field(default_factory=dict)  # host:port by route, the best first
    host: str = ""
    details: Any = field(default=None, compare=False, repr=False)
    is_parked: bool = False  # stopped in a way that bills no GPU
    created: float | None = None  # as `time.time()`, by the cloud's clock
    ends: float | None = None  # when the cloud stops it for good
    transition: Transition | None = None

    @property
    def mark(self) -> Mark | None:
        return read_label(self.label)

    def carries(self, token: str) -> bool:
        return bool(self.mark and self.mark.token == token)


class Cloud(abc.ABC):
    """The client of one account. A subclass names its model, as in `class A(Cloud, spec=Model)`.

    It must implement the six abstract methods. The hooks after them adjust how a machine is
    rented, and most do nothing by default. All else is in `gpunode.clouds.capabilities`.
    """

    SPEC: ClassVar[type[RentedMachine]]
    TITLE: ClassVar[str]  # the model's

    TRIES: ClassVar[int] = 2  # how many machines may fail to boot before renting gives up
    LISTING_SECONDS: ClassVar[float] = 60  # how late a new machine may show in the list
    SILENT_BOOT_FAILS: ClassVar[bool] = True  # false where a firewall could silence its SSH
    IS_MARKETPLACE: ClassVar[bool] = False  # each host has its own network, and its own end date
    SHARES_HOSTS: ClassVar[bool] = False  # its machines are containers, beside other customers'
    AFTER_THE_END: ClassVar[str] = "it cannot start again"  # what follows a rental's end date
    PLANTS_HOST_KEY: ClassVar[bool] = False  # whether `rent` passes on `first_login.planting`
    LAST_RESORTS: ClassVar[tuple[str, ...]] = ()  # routes that are slow
    RENTS_BESIDE: ClassVar[bool] = False  # whether a node's old machine is no obstacle to a new one

    def __init_subclass__(cls, spec: type[RentedMachine] | None = None) -> None:
        if spec:
            cls.SPEC, cls.TITLE = spec, spec.TITLE

    def __init__(self) -> None:
        self._instances = pace.SingleFlightCache(self.list_instances)
        self._account = pace.SingleFlightCache(self.find_account)
        self.choosing = threading.Lock()
        self.taken: set[str] = set()  # offers that this process has tried, which lists still show

    @staticmethod
    @abc.abstractmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[Hashable, ...]:
        """Finds the class's arguments, such as the API's address and key, or raises NoKey."""

    @abc.abstractmethod
    def list_instances(self) -> list[Instance]:
        """Lists the account's machines. Those without a label of ours may be left out."""

    @abc.abstractmethod
    def get(self, instance_id: str) -> Instance | None:
        """Reads one machine. It returns None only if the cloud says that it does not exist."""

    @abc.abstractmethod
    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        """Lists what fits and is in stock, the best first, whatever the price caps.

        The answer may come from a list that is up to `oldest` seconds old.
        """

    @abc.abstractmethod
    def rent(self, offer: Offer, order: Order) -> str:
        """Creates a machine with the order's label, and returns its id as soon as there is one.

        It never repeats the create call, since a lost reply may still have made a machine.
        """

    @abc.abstractmethod
    def destroy(self, instance_id: str) -> None:
        """Asks for a machine's deletion, and does not wait. It may raise Retryable or Gone."""

    # The hooks.

    def markets(self) -> list[Place]:
        """Lists the places to ask for all of the cloud's offers, where a machine must name one."""
        return [{}]

    def find_account(self) -> str:
        """Returns the id of the credentials' account, or nothing if the cloud has no accounts."""
        return ""

    def expect_account(self, account: str) -> None:
        """Refuses the key of another account, in which all our machines would seem to be gone."""
        if account and (found := self.account()) not in (account, ""):
            raise BadKey(
                f"this is {self.TITLE}'s account {found}, and the node is in {account}; "
                "use that account's key"
            )

    def user(self, instance: Instance) -> str:
        """Returns the login that the machine's image comes with."""
        return "root"

    def routes(self, instance: Instance, order: Order) -> dict[str, str]:
        """Returns the addresses at which this node may be reached, by route."""
        return instance.addresses

    def offer_mismatch(self, instance: Instance, order: Order) -> str | None:
        """Says how a new machine falls short of what was offered, if it does."""
        return None

    def configure(self, instance: Instance, order: Order, report: Report) -> None:
        """Gives a running machine what a login needs and the create call could not give."""
        return

    def drift(self, instance: Instance, order: Order) -> list[str]:
        """Names what `configure`, `settle` or attaching the volume would have to mend."""
        return []

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        """Returns the keys of `rental` that a machine rented for `before` is known to meet."""
        return set()

    def lasting_disk(self, rental: Rental, token: str) -> str | None:
        """Names a disk that outlives the node's machines, and that `cleanup` would delete."""
        return None

    def settle(self, order: Order, instance: Instance | None, report: Report) -> None:
        """Keeps what `rent` made for the machine that has let us in, and deletes what else it made.

        It is called before anything is written on the machine, or with None if none came up.
        """
        return

    def cleanup(self, rental: Rental, token: str | None) -> None:
        """Deletes what was made for a node's machine and is no longer used."""
        return

    # What callers use, and no client overrides.

    @property
    def tells_prices(self) -> bool:
        """Whether a price of 0 means that something is free, and not that nobody knows."""
        return self.SPEC.PRICES == "from_cloud" or not self.SPEC.BILLS

    def instances(self, oldest: float = 0) -> list[Instance]:
        """Lists the machines with a label of ours. Being absent here does not prove one gone."""
        return [instance for instance in self._instances.get(oldest) if instance.mark]

    def carrying(self, token: str, oldest: float = 0) -> list[Instance]:
        """Lists the machines whose label has a node's token."""
        return [instance for instance in self.instances(oldest) if instance.carries(token)]

    def account(self) -> str:
        """Returns the account's id, or nothing if this key may not ask for it."""
        try:
            return self._account.get(float("inf"))
        except OutcomeUnknown:
            raise
        except CloudError:
            self.instances()  # raises if the key is no good at all
            return ""
