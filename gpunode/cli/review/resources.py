"""Holds one resource's change in a preview, and picks resources by kind with their types."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from gpunode.state.parking import Flags, Phase
from gpunode.state.resources import base, condition
from gpunode.state.resources.fleet import DisksInputs, NodeOutputs, PriceInputs
from gpunode.state.resources.host import HostProperties, ShownHost
from gpunode.state.resources.keys import ApiKeyInputs, CertificateInputs
from gpunode.state.resources.machine import MachineInputs, MachineProperties
from gpunode.state.resources.router import RouterProperties
from gpunode.state.resources.step import ShownStep

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"  # Pulumi's mark for a value not yet known

Values = Mapping[str, object]  # the properties of a resource of any kind

In_co = TypeVar("In_co", bound=Values, covariant=True)
Out_co = TypeVar("Out_co", bound=Values, covariant=True)


@dataclass
class Resource(Generic[In_co, Out_co]):
    """Describes what an `up` would do to one resource. A side that does not exist is None."""

    kind: str  # such as Step for one of ours, else the type's token
    name: str
    op: str  # same, create, update, replace or delete
    old: In_co | None = None  # its inputs, after the refresh
    new: In_co | None = None
    found: Out_co | None = None  # its outputs, after the refresh
    node: str = ""  # empty for what belongs to the stack
    planned: Out_co | None = None  # a GpuNode's outputs, afterwards
    is_component: bool = False
    is_retained: bool = False
    has_vanished: bool = False  # the refresh took it out of the state

    @property
    def drift(self) -> str | None:
        """Returns the condition that the refresh has found, if that is not the wanted one."""
        found, wanted = (side.get("condition") if side else None for side in (self.old, self.new))
        # A running machine that is to be parked has not drifted.
        return None if found in (None, wanted, condition.RUNNING) else str(found)

    @property
    def has_no_visible_cause(self) -> bool:
        """Says whether the inputs look the same, so that a secret or the real thing has changed."""
        old: Values = self.old or {}
        new: Values = self.new or {}
        return all(old.get(key) == new.get(key) for key in {*old, *new} - {"context"})


AnyResource = Resource[Values, Values]
Host = Resource[ShownHost, HostProperties]
Machine = Resource[MachineInputs, MachineProperties]
Step = Resource[ShownStep, Values]
Disks = Resource[DisksInputs, Values]


@dataclass(frozen=True)
class Kind(Generic[In_co, Out_co]):
    """Picks the resources of one kind, and gives them that kind's types."""

    name: str

    def all(self, resources: Iterable[AnyResource]) -> list[Resource[In_co, Out_co]]:
        return cast("list[Resource[In_co, Out_co]]", [r for r in resources if r.kind == self.name])

    def one(self, resources: Iterable[AnyResource]) -> Resource[In_co, Out_co] | None:
        return next(iter(self.all(resources)), None)


API_KEY = Kind[ApiKeyInputs, Values]("ApiKey")
CERTIFICATE = Kind[CertificateInputs, Values]("Certificate")
DISKS = Kind[DisksInputs, Values]("Disks")
HOST = Kind[ShownHost, HostProperties]("Host")
MACHINE = Kind[MachineInputs, MachineProperties]("Machine")
NODE = Kind[Values, NodeOutputs](base.NODE)
PRICE = Kind[PriceInputs, Values]("Price")
ROUTER = Kind[RouterProperties, Values]("Router")
STEP = Kind[ShownStep, Values]("Step")


def phase_now(resource: Machine | Host) -> Phase:
    """Returns the node's phase of parking, as the refresh has found it."""
    return Phase.of(resource.found or Flags())


def is_another(host: Host) -> bool:
    """Says whether the Host is known to move to another machine."""
    return bool(host.new and host.new["machine"] not in (UNKNOWN, host.old and host.old["machine"]))
