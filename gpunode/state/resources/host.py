"""The properties of a Host, and of the private sshd of a `local` one."""

from typing import NotRequired, TypedDict, cast

from gpunode.common.facts import HostSummary
from gpunode.common.host import Owner
from gpunode.common.scaling.spending import Budget
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import Connection, Login
from gpunode.state.parking import Flags, IntentContext
from gpunode.state.resources.base import Dump, Inputs, only
from gpunode.state.resources.step import LoneStep, NodeContext

PREFLIGHT = "preflight"


class OwnBudget(TypedDict, total=False):
    """The budget of an owned host, which has no Machine to hold it."""

    first_name: str
    budget: Budget


class HostContext(NodeContext, OwnBudget):
    boot: float  # how many seconds it may take to boot
    load: NotRequired[Dump[Load]]
    steps: list[str]
    limits: NotRequired[LoneStep | None]  # which run even if the preflight fails


class HostInputs(Inputs, Flags):
    machine: str  # a `MachineId` without its generation
    login: Dump[Login]  # without its secret fields
    secrets: Dump[Login]  # those fields
    needs: Dump[HostRequirements]
    owner: Owner
    # Any value that changes when a way to the host is opened. A rented machine's is a list that
    # ends with its generation.
    opened: object
    context: HostContext


class ShownHost(Flags):
    """The inputs that the state and a preview have. Only the outputs have the others."""

    title: str
    machine: str
    login: Dump[Login]
    owner: Owner
    needs: NotRequired[Dump[HostRequirements]]
    opened: NotRequired[object]
    context: "_ShownContext"


class _ShownContext(IntentContext):
    load: NotRequired[Dump[Load]]


def shown_of(host: HostInputs) -> ShownHost:
    context = host["context"]
    intent = {key: context.get(key) for key in IntentContext.__annotations__}
    shown = only(host, "title", "login", "owner", "needs", "opened", "park")
    always = {"machine": host["machine"], "context": intent | only(context, "load")}
    return cast(ShownHost, shown | always)


class HostOutputs(TypedDict):
    """The first two are empty if the node is parked and has never had a machine."""

    connection: Dump[Connection]
    facts: HostSummary
    problem: str  # why the last refresh could not log in, or empty


class HostProperties(HostInputs, HostOutputs):
    # What waits until a rented node runs: `PREFLIGHT`, and the names of the steps that have left.
    pending: NotRequired[list[str] | None]
    failure: NotRequired[str | None]  # why it could not be started for that


class SshdInputs(Inputs):
    folder: str
    private_key: str


class SshdProperties(SshdInputs):
    path: str
    host_key: str


def no_host() -> HostOutputs:
    """Returns the outputs for a parked node that has never had a machine."""
    return cast(HostOutputs, {"connection": {}, "facts": {}, "problem": ""})


def is_in_a_cloud(host: HostInputs) -> bool:
    """Says whether gpunode has rented the host's machine, and so can park and delete it."""
    return host["context"].get("cloud") is not None


def generation_of(host: HostInputs) -> object:
    """Returns a value that changes each time that a rented host is resumed."""
    opened = host.get("opened")
    return opened[-1] if isinstance(opened, list) else 0
