"""The properties of a rented machine, and of the resources that go with it."""

from typing import NotRequired, TypedDict

from gpunode.common import Json
from gpunode.common.host import Owner
from gpunode.common.scaling.spending import Prices
from gpunode.spec.providers.rented import KeyValue
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.parking import Flags, IntentContext
from gpunode.state.rental import Rental
from gpunode.state.resources.base import Context, Dump, Inputs, load
from gpunode.state.resources.step import InCloud, LoneStep

StoredRule = tuple[str, str, int, int]  # a `gpunode.state.firewall.Rule`, which comes back a list


class RentalContext(Context):
    rental: Dump[Rental]
    obstacle: NotRequired[str]  # why no new machine could be rented now


class ClaimContext(RentalContext):
    account: NotRequired[str | None]  # that the program's credentials lead to


class ClaimInputs(Inputs, InCloud):
    token: str
    context: ClaimContext


class ClaimProperties(ClaimInputs):
    account: str


class Guard(TypedDict):
    """What a Machine needs to start the watchdog as soon as it bills."""

    step: LoneStep
    owner: Owner


class WayOut(TypedDict):
    """What a Machine needs to check a new host, such as its way to the node's downloads."""

    needs: Dump[HostRequirements]
    owner: Owner


class MachineContext(RentalContext, IntentContext):
    allow_from: list[str]
    guard: NotRequired[Guard | None]
    way_out: NotRequired[WayOut | None]


class MachineParts(TypedDict, total=False):
    """What other resources have made for the machine, on a cloud that works so."""

    attached: dict[str, str]  # ids by role; a change replaces the machine
    settings: Json  # which only that cloud reads
    cloud_config: Json | None  # the user's


class MachineInputs(Inputs, InCloud, MachineParts, Flags):
    shape: dict[str, KeyValue]  # the keys of the stack file whose change takes another machine
    volume: str
    labels: list[str]
    token: str
    account: str
    private_key: str
    condition: str
    waits: NotRequired[bool | None]  # for `gpunode resume`, once it has destroyed itself
    round: NotRequired[int | None]  # its Choice's, which may have rented another machine
    context: MachineContext


class MachineOutputs(TypedDict):
    """The strings are empty for a parked node for which nothing is rented."""

    route: str
    address: str
    host_key: str
    instance: str  # the cloud's id
    machine_id: str  # a `MachineId` without its generation
    generation: int
    device: str  # of its volume
    usd_per_hour: float  # what it bills now; under `scale`, what it bills when it runs
    prices: NotRequired[Prices | None]  # whatever its state is


class MachineProperties(MachineInputs, MachineOutputs):
    pass


class VolumeInputs(Inputs, InCloud):
    name: str
    size_gb: int
    keep: bool
    context: RentalContext


class VolumeProperties(VolumeInputs):
    account: str
    disk: NotRequired[str | None]  # its id, once it has been seen


class FirewallContext(Context, total=False):
    former_ports: dict[str, list[StoredRule]]  # by machine, those that clients are leaving


class FirewallInputs(Inputs):
    provider: str
    instance: str
    allow_from: list[str]
    peers: NotRequired[bool | None]  # whether the other nodes of its cluster are admitted
    opened: NotRequired[list[StoredRule] | None]
    router_from: NotRequired[list[str] | None]  # the addresses of the router's node, for SSH
    condition: str
    context: FirewallContext


class FirewallProperties(FirewallInputs):
    revision: int  # rises with each update


class OpenPortInputs(Inputs):
    provider: str
    instance: str
    rules: list[StoredRule]
    context: Context


def rental_of(props: ClaimInputs | MachineInputs | VolumeInputs) -> Rental:
    return load(Rental, props["context"]["rental"])
