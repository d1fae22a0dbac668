"""What the models of all rented machines share. Such a machine is deleted with its stack."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpunode.spec.base import Section, plain
from gpunode.spec.hosts import Host, numbered
from gpunode.spec.providers.traits import (
    ApiKey,
    BootVolume,
    CredentialsFile,
    Holding,
    NodeKey,
    Plugin,
)
from gpunode.spec.values import Line, Whole, Word, by_commas, listed, matching, one_of


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value.strip().removeprefix("$") if isinstance(value, str) else value


def as_set(values: list[str]) -> list[str]:
    return sorted(set(values))


def _split_names(text: str) -> list[str]:
    return re.split(r"\s*,\s*", text)


GpuNames = Annotated[list[Line], listed(Line, _split_names), AfterValidator(as_set)]
Price = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1, le=64)]
User = Annotated[Word, matching(r"\w[\w.-]*", "write a user's name")]
CloudName = Annotated[Word, matching(r"\w[\w .-]{0,44}", "write up to 45 letters and digits")]
Tag = Annotated[Word, matching(r"[a-z0-9_-]{1,20}", "write up to 20 of a-z, 0-9, - and _")]
IfTaken = Literal["fail", "replace"]

KeyValue = bool | int | float | str | list[str]  # a machine's keys hold no mappings
Place = dict[str, str]  # the written keys among a model's `PLACE`


class Volume(Section):
    """A disk for the models."""

    size_gb: Annotated[Whole, Field(ge=1, le=102_400)]
    """Its size. Only on OpenStack does a change grow it."""
    name: CloudName | None = None
    """The name by which the next `up` adopts it. By default it is derived from the project, the
    stack and the node. A group's further nodes add `-1` and so on."""
    keep: bool = True
    """Whether it stays, and goes on billing, when its node is deleted. No other change deletes
    it."""


def _names(value: KeyValue) -> set[str]:
    return {plain(str(name)) for name in (value if isinstance(value, list) else [value])}


class RentedMachine(Section):
    """The base of each cloud's model: its keys, and all that a plan must know of the cloud.

    The properties let shared code ask about keys that only some clouds have.
    """

    TITLE: ClassVar[str]
    SPELLINGS: ClassVar[tuple[str, ...]] = ()  # other names for the provider
    ON_THIS_MACHINE: ClassVar[bool] = False
    IS_ON_LOOPBACK: ClassVar[bool] = False  # only this machine and others of its kind reach it
    HAS_OWN_KERNEL: ClassVar[bool] = False  # so that a driver can be installed, and ports guarded
    BILLS: ClassVar[bool] = True
    HAS_LASTING_ADDRESS: ClassVar[bool] = False  # another resource holds it, and no wake moves it

    # The capabilities. The client implements exactly these; see `gpunode.clouds.capabilities`.
    CAN_PARK: ClassVar[bool] = False
    HAS_FIREWALL: ClassVar[bool] = False
    HAS_VOLUMES: ClassVar[bool] = False
    PRICES: ClassVar[Literal["from_cloud", "from_user"] | None] = None
    NODE_KEY: ClassVar[NodeKey | None] = None

    WIPED_BY_PARKING: ClassVar[str | None] = None  # a folder
    # The only folder that outlasts a stop. See `gpunode.clouds.wiped_disk`.
    LASTING_FOLDER: ClassVar[str | None] = None

    FIRST_LOGIN_SCRIPT: ClassVar[str] = ""  # closes what its images leave open; root runs it

    API_KEY: ClassVar[ApiKey | None] = None
    CREDENTIALS_FILE: ClassVar[CredentialsFile | None] = None
    PLUGIN: ClassVar[Plugin | None] = None
    TO_FILL_IN: ClassVar[str] = ""  # what the stack file of `gpunode init` leaves to the user

    # A change in a key of either kind means another machine. The rest are wishes for new ones.
    PLACE: ClassVar[set[str]] = set()
    SHAPE: ClassVar[set[str]]
    NAMING_KEYS: ClassVar[set[str]] = set()  # each holds a name, or several of which any will do
    NARROWING_KEYS: ClassVar[set[str]] = set()  # without one, any machine will do
    # Where machines boot from a volume that outlives them, the keys that take another volume.
    BOOT_VOLUME_KEYS: ClassVar[set[str]] = set()

    if TYPE_CHECKING:  # each cloud declares it, with its own name as the only value
        provider: str

    disposable: bool = False
    """Says that the machine's own disk holds nothing to keep. Without it, a change that would
    delete the disk is [refused](renting.md#changing-a-machine)."""

    def nodes(self, group: str, count: int | None) -> dict[str, Host]:
        return numbered(group, count, Host())

    def holdings(self, node: str) -> Iterator[Holding]:
        """Yields what this node uses and could clash over with another node."""
        return iter(())

    def still_suits(self, key: str, old: KeyValue | None, new: KeyValue | None) -> bool:
        """Says whether every machine that suited a key's old value suits this model's new one."""
        if key in self.NAMING_KEYS and old and new:
            return _names(old) <= _names(new)
        return key in self.NARROWING_KEYS and not new

    @classmethod
    def disks_outlive_machines(cls) -> bool:
        """Says whether a machine can be replaced without losing anything."""
        return bool(cls.BOOT_VOLUME_KEYS)

    @property
    def boot_volume(self) -> BootVolume | None:
        return None

    @property
    def sees_public_addresses(self) -> bool:
        """Whether the operator's logins reach the machine from a public address."""
        return True

    @property
    def has_price(self) -> bool:
        return self.PRICES == "from_cloud" or not self.BILLS

    @property
    def leaves_the_gpu_open(self) -> bool:
        """Whether no key names a GPU, so that the size of the models chooses one."""
        return False

    @property
    def gpus_per_node(self) -> int:
        return 1

    @property
    def disk_size_gb(self) -> int | None:
        """The size of its own disk, where a key sets that."""
        return None

    @property
    def jump_hosts(self) -> str | None:
        return None

    @property
    def login_user(self) -> str | None:
        return None

    @property
    def own_labels(self) -> list[str]:
        return []

    @property
    def price_cap(self) -> float | None:
        return None

    @property
    def is_spot(self) -> bool:
        return False

    @property
    def when_taken(self) -> IfTaken | None:
        return None


class CloudMachine(RentedMachine):
    """The base of the models of clouds that bill, with the keys that all of those take."""

    max_usd_per_hour: Price | None = None
    """The most that a new node may cost, with its address and disks."""
    spot: bool = False
    """Cheaper, but the cloud may stop or delete it. The next `up` resumes it, or rents another."""
    labels: Annotated[
        list[Tag], Field(max_length=4), listed(Tag, by_commas), AfterValidator(as_set)
    ] = []
    """Up to four labels of your own, for the cloud's console."""
    user: User | None = None
    """The user to log in as, if not the image's usual one."""
    if_taken: Annotated[IfTaken, one_of("fail", "replace")] | None = None
    """What to do if a parked node's GPU is taken when it resumes. `fail` leaves the node parked.
    `replace` rents another machine, and loses the old one's own disk. The default is `fail`, but
    `replace` for a machine that is both `spot` and `disposable`."""

    @model_validator(mode="after")
    def _has_a_price_to_cap(self) -> Self:
        if self.max_usd_per_hour and not self.has_price:
            fix = "add usd_per_hour" if self.PRICES == "from_user" else "remove it"
            raise ValueError(f"has max_usd_per_hour, but {self.TITLE} tells no price; {fix}")
        return self

    @property
    def login_user(self) -> str | None:
        return self.user

    @property
    def own_labels(self) -> list[str]:
        return self.labels

    @property
    def price_cap(self) -> float | None:
        return self.max_usd_per_hour

    @property
    def is_spot(self) -> bool:
        return self.spot

    @property
    def when_taken(self) -> IfTaken | None:
        return self.if_taken
