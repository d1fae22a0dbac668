"""What only some clouds can do. A client gains a capability by inheriting its class.

The plan imports no client, so it reads the first six from the cloud's model, and a test holds each
client to its model:

    SupportsParking    CAN_PARK
    SupportsFirewall   HAS_FIREWALL, unless the cloud's own components make the rules
    SupportsVolumes    HAS_VOLUMES
    SupportsPrices     PRICES
    SupportsSelfStop   NODE_KEY
    SupportsRouterKeys NODE_KEY, where it can park
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from gpunode.clouds.base import Cloud, Instance, Report
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.common.node_key import Key, RouterKey
from gpunode.spec.providers.rented import Place
from gpunode.state.firewall import Rule
from gpunode.state.rental import Order, Rental

Then = Literal["park", "destroy"]


@dataclass(frozen=True)
class Disk:
    id: str
    name: str
    size_gb: int
    usd_per_hour: float
    attached_to: str | None  # a machine's id
    token: str = ""  # of the node that it goes with, unless it is a written `volume`
    region: str = ""


@dataclass(frozen=True)
class Extra:
    """What a stack has in a cloud besides machines and volumes, as one line of the audit."""

    token: str
    label: str
    status: str


class Switch(NamedTuple):
    moment: float  # as `time.time()`
    is_running: bool  # from then on; otherwise it was parked


class _Capability(Cloud):
    _LACK: ClassVar[str]  # what is said of a cloud without it

    @classmethod
    def of(cls, cloud: Cloud) -> Self:
        """Returns the same client as one with this capability, or raises CloudError."""
        if not isinstance(cloud, cls):
            raise CloudError(f"{cloud.TITLE} {cls._LACK}")
        return cloud


class SupportsParking(_Capability):
    """A machine can give up its GPU, keep its disk, and start again later."""

    _LACK = "cannot park or start a machine"

    @abc.abstractmethod
    def start(self, instance: Instance) -> None:
        """Starts a stopped machine. If its GPU is taken, it raises NoStock and leaves it so."""

    @abc.abstractmethod
    def park(self, instance: Instance, keeps_address: bool) -> None:
        """Asks for the next move towards being parked, without waiting. It may raise Retryable."""

    def parking_obstacle(self, instance: Instance) -> str | None:
        """Says why this one machine cannot be parked, if so."""
        return None

    def glance(self, instance_id: str, oldest: float = 0) -> Instance | None:
        """Reads a machine as `get` does, for callers that ask twice a second about several.

        To stay within a rate limit, it may wait, or share an answer of the last `oldest` seconds.
        """
        return self.get(instance_id)

    def answers(self, instance: Instance) -> bool:
        """Says whether a started machine is at its address, where the cloud may be wrong."""
        return True

    def reconnect(self, instance: Instance, route: str) -> None:
        """Asks for the address that a started machine has not got back by itself."""
        return


class SupportsRouterKeys(SupportsParking):
    """A router on a node can get a credential with which it starts and parks a machine."""

    _LACK = "has no credential for a router on a node"

    @classmethod
    @abc.abstractmethod
    def with_router_key(cls, key: RouterKey) -> SupportsParking:
        """Returns a client of which only the methods of `SupportsParking` need to work."""

    def router_key(self, instance_id: str, token: str, read: Callable[[str], str]) -> RouterKey:
        """Returns a credential for one machine. `read` fetches a file from that machine."""
        raise CloudError(f"{self.TITLE} has no credential for one machine")

    def account_key(self) -> RouterKey | None:
        """Returns the operator's own, if the cloud has API keys."""
        return None

    def revoke_router_keys(self, token: str, but: str | None = None) -> None:
        """Revokes those that were made for a node's machines, except the one named `but`."""
        return


class SupportsHistory(_Capability):
    """The cloud tells when a machine was started and parked."""

    _LACK = "does not tell when a machine was parked"

    @abc.abstractmethod
    def switches(self, instance: Instance) -> list[Switch]:
        """Lists the latest ones in order, with none missing after the first. There may be none."""


class SupportsCharges(_Capability):
    """The cloud tells what it has charged."""

    _LACK = "does not tell its charges"

    @abc.abstractmethod
    def charges(self, since: float, until: float) -> dict[str, float]:
        """Returns the dollars by machine id, also for deleted machines."""


class SupportsFirewall(_Capability):
    """Each machine has ingress rules, which the client sets."""

    _LACK = "has no firewall"

    @abc.abstractmethod
    def set_rules(self, instance_id: str, wanted: list[Rule], report: Report) -> None:
        """Makes `wanted` the machine's only ingress rules, and returns once they are in force."""

    @abc.abstractmethod
    def rule_drift(self, instance: Instance, wanted: list[Rule], report: Report) -> list[str]:
        """Names the rules that are missing, and those that are open and not wanted."""


class SupportsVolumes(_Capability):
    """A node can keep its models on a disk that outlives its machine."""

    _LACK = "has no volumes"

    @abc.abstractmethod
    def disks(self) -> list[Disk]:
        """Lists all volumes that gpunode has made in the account."""

    @abc.abstractmethod
    def attach_disk(self, instance_id: str, order: Order, report: Report) -> str:
        """Attaches the order's volume, which it makes if there is none, and returns its device.

        Where the cloud mounts the volume itself, it returns that folder.
        """

    @abc.abstractmethod
    def delete_disk(self, disk_id: str, report: Report) -> None:
        """Deletes a volume, and returns once it is gone."""

    def has_made(self, disk: Disk) -> bool:
        """Says whether this client has created the volume, which no earlier run can have filled."""
        return False

    def is_in_reach(self, disk: Disk, rental: Rental) -> bool:
        """Says whether a machine in the rental's place can have this volume."""
        return True

    def disk_of(self, rental: Rental, known_id: str | None = None) -> Disk | None:
        """Finds the volume that the rental names.

        A cloud whose list may leave one out overrides this, and also asks about `known_id`.
        """
        assert rental.volume
        name = rental.volume.name
        if len(found := [disk for disk in self.disks() if disk.name == name]) > 1:
            twins = ", ".join(disk.id for disk in found)
            raise InvalidRequest(f"the volumes {twins} are all called {name}; delete all but one")
        return found[0] if found else None


class SupportsPrices(_Capability):
    """The client knows what a machine costs, from the cloud or from the stack file."""

    _LACK = "tells no prices"

    @abc.abstractmethod
    def price(self, instance: Instance) -> float:
        """Returns the dollars an hour that a machine bills now, with its address and disks."""

    def price_if(self, instance: Instance, rental: Rental, is_parked: bool) -> float:
        """Returns what it would bill if it ran, or if it were parked, whatever its state is now."""
        return self.price(instance)

    def balance(self) -> float | None:
        """Returns the account's prepaid money, where there is such a thing."""
        return None


class SupportsSelfStop(_Capability):
    """A node can get a credential with which it parks or destroys itself."""

    _LACK = "has no key for a node"

    @abc.abstractmethod
    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        """Returns a credential that lets the machine do `then`, and as little else as can be."""

    def revoke_node_keys(self, token: str, but: str | None = None) -> None:
        """Revokes the credentials that were made for a node, except the one named `but`."""
        return


class SupportsValidation(_Capability):
    """The cloud can tell before renting whether it will take a whole stack, as by its quotas."""

    _LACK = "cannot check a stack before renting"

    @abc.abstractmethod
    def validate(self, rentals: list[Rental], stack_token: str) -> None:
        """Raises InvalidRequest for whatever is wrong and does not show in `offers`."""


class SupportsAvailability(_Capability):
    """A cloud that bills nothing can tell whether a new machine could be had.

    A forecast looks only at the offers of clouds that bill, and asks this of the others.
    """

    _LACK = "cannot tell whether a machine can be had"

    @abc.abstractmethod
    def expect_available(self, rental: Rental) -> None:
        """Raises NoStock if renting would fail."""


class SupportsPlaces(_Capability):
    """Each place, such as a region, has its own list of machines, so the audit asks them all."""

    _LACK = "has only one list of machines"

    @staticmethod
    @abc.abstractmethod
    def place_named(name: str) -> Place:
        """Returns the place that `gpunode audit --cloud NAME` stands for."""

    @abc.abstractmethod
    def other_places(self, place: Place) -> list[Place]:
        """Lists where else the same credentials lead."""


class SupportsExtras(_Capability):
    """A stack has more than machines and volumes in this cloud, and the audit lists it."""

    _LACK = "has only machines and volumes"

    # Each kind of the cloud's own resources that claims something, and the output that says what:
    # an extra's token, or a volume's name. Such a resource also has a `place`.
    CLAIMS: ClassVar[Mapping[str, str]]

    @abc.abstractmethod
    def extras(self) -> list[Extra]:
        """Lists those of all stacks."""

    @abc.abstractmethod
    def delete_extra(self, extra: Extra, report: Report) -> None:
        """Deletes one, and returns once it is gone."""


def price_of(cloud: Cloud, instance: Instance) -> float:
    """Returns the dollars an hour that a machine bills, or 0 where the client knows no prices."""
    return cloud.price(instance) if isinstance(cloud, SupportsPrices) else 0


def why_it_cannot_park(cloud: Cloud, instance: Instance) -> str | None:
    if isinstance(cloud, SupportsParking):
        return cloud.parking_obstacle(instance)
    return f"{cloud.TITLE} cannot park a machine"
