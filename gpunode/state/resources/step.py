"""The properties of a Step."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

from gpunode.common.params.step import Context, Secrets, StepRequest
from gpunode.common.scaling.spending import Budget
from gpunode.spec.providers.rented import Place
from gpunode.state.login import Connection
from gpunode.state.machine_id import MachineId
from gpunode.state.parking import IntentContext
from gpunode.state.resources.base import BillingContext, Dump, Inputs, only


class InCloud(TypedDict):
    provider: str
    place: Place  # the keys of the stack file that choose an account and a region there


class NodeCloud(InCloud):
    """By this, a Host or a Step finds the cloud of its machine."""

    made_as: NotRequired[str | None]  # the node's first name, if that is another


class Pooled(TypedDict):
    """What it takes to start a parked node of a pool."""

    first_name: str
    budget: Budget
    keeps_address: bool
    boot_seconds: float
    cluster: str  # its group, if that is a cluster


class Whereabouts(IntentContext, total=False):
    """By this, a Host or a Step finds its node as it is now, whatever the state last saw."""

    cloud: NodeCloud  # of a rented node
    route: str  # the cloud's name for its address; empty if that stays the same
    pool: Pooled


class NodeContext(BillingContext, Whereabouts, total=False):
    ssh: float | None  # how many seconds to wait for a login


class StepContext(Context, Whereabouts, total=False):
    """Adds the keys of single kinds of step that the provider reads or writes."""

    rollout: str
    drain: float
    life: str  # a `MachineId`, for the watchdog


class LoneStep(TypedDict):
    """A step without the machine that it runs on."""

    node: str
    name: str
    kind: str
    revision: int
    params: Mapping[str, object]  # of its kind's type
    secrets: Secrets
    context: StepContext


class StoredWorker(TypedDict):
    machine: str  # a `MachineId`
    params: Mapping[str, object]  # of its kind's type


class StepInputs(Inputs, LoneStep):
    machine: str  # a `MachineId`
    # A park or a wake updates no step, so the stored address and flag may be out of date.
    connection: Dump[Connection]  # empty if the node is parked and has never had a machine
    parked: NotRequired[bool | None]  # the node stays parked in this run
    condition: str
    # The further nodes of a cluster, on which the head's step also runs.
    workers: NotRequired[dict[str, StoredWorker]]
    worker_connections: NotRequired[dict[str, Dump[Connection]]]


class StepProperties(StepInputs):
    result: Mapping[str, object]  # of its kind's type; empty if it has never run
    pending: NotRequired[bool | None]  # it changed while its node was parked, and has not run since
    applied: NotRequired[str | None]  # while it is pending, a fingerprint of what last ran
    failure: NotRequired[str | None]  # why its node could not be started for it


class ShownStep(TypedDict):
    """The inputs that the state and a preview have. Only the outputs have the others."""

    title: str
    name: str
    kind: str
    revision: int
    params: Mapping[str, object]
    machine: str
    condition: str
    parked: NotRequired[bool | None]
    workers: NotRequired[dict[str, StoredWorker]]
    context: NotRequired[Mapping[str, object]]  # only what tells an agent's rename


def shown_of(step: StepInputs | ShownStep) -> ShownStep:
    shown = {key: value for key, value in step.items() if key in ShownStep.__required_keys__}
    optional = {
        "parked": step.get("parked") is True,  # a preview may not know it
        "workers": step.get("workers"),
        "context": only(step.get("context", {}), "binary_file"),
    }
    return cast(ShownStep, shown | only(optional, *optional))


def is_pending(step: StepProperties) -> bool:
    """Release 0.1.0 stored no such flag, and took every step of a parked node to be pending."""
    return bool(step.get("pending", step.get("parked")))


def workers_of(step: StepInputs | ShownStep) -> dict[str, StoredWorker]:
    return step.get("workers", {})


def is_cluster(step: StepInputs) -> bool:
    """Whether the step serves on several nodes."""
    return bool(workers_of(step))


def machine_of(step: StepInputs | ShownStep | StoredWorker) -> MachineId:
    return MachineId.parse(step["machine"])


def request_of(step: LoneStep) -> StepRequest:
    """Returns the part of the properties that is sent to the node."""
    return {
        "name": step["name"],
        "node": step["node"],
        "kind": step["kind"],
        "revision": step["revision"],
        "params": step["params"],
        "secrets": step["secrets"],
        "context": step["context"],
    }
