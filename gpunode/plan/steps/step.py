"""The types of a planned step, and of the description of a kind of step.

`gpunode.plan.steps.kinds` has the descriptions. Both modules need only the standard library, so
the providers and the commands can import them at no cost.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NewType, TypeVar, cast

from gpunode.common.params.step import Context, Outline, Secrets

P = TypeVar("P", bound=Mapping[str, object])
C = TypeVar("C", bound=Context)
S = TypeVar("S", bound=Secrets)

# Parameters that mypy has checked against their kind's type. Only a `StepKind` makes them.
CheckedParams = NewType("CheckedParams", Mapping[str, object])

SETUP = "setup"


class Late(enum.Enum):
    """Names an input that the plan cannot know. The components add it to the step."""

    API_KEYS = enum.auto()  # the secret `api_keys`
    ROUTER_KEYS = enum.auto()  # on the router's node, the keys that the router admits
    ROUTER_TABLE = enum.auto()  # its code's fingerprint, the replicas, the pools, and all keys
    COMMITS = enum.auto()  # of the models, from their look-up
    DEVICE = enum.auto()  # the volume's, and its size
    CLOUD = enum.auto()  # where the machine is; the step's resource gets the node a key there
    LOCAL_PORT = enum.auto()  # for `gpunode tunnel`, even once the engine has left the plan
    TUNNEL_KEYS = enum.auto()
    ADMISSION = enum.auto()  # who may pass the firewall
    WIREGUARD_NETWORK = enum.auto()  # the node's key and address, and its peers
    GATEWAY_IDENTITY = enum.auto()  # its origin and certificates, and who may connect
    AGENT_SETTINGS = enum.auto()  # its filled templates and its certificate
    CLUSTER_GUARD = enum.auto()  # the other nodes, which may reach the engine's inner ports
    CLUSTER_WATCHDOGS = enum.auto()  # the other nodes, whose use counts too
    CLUSTER_RANK = enum.auto()  # only for the engine that spans the cluster


class Uploads(enum.Enum):
    """Names what a node may ask the operator to send for a step."""

    FILES = enum.auto()  # those of its `upload` parameter
    PROGRAM = enum.auto()  # that of its `binary` parameter


class OnChange(enum.Enum):
    """Says what a change of a step's parameters does, as `gpunode review` reports it."""

    APPLIES = enum.auto()
    RUNS_AGAIN = enum.auto()
    RESTARTS = enum.auto()  # unless only its `live_params` change
    PREPARES = enum.auto()  # for another step, which has the same parameters and is reported


@dataclass(frozen=True)
class StepPlan:
    """One step of one node. Make it with its kind's `plan`, which checks the parameters' type."""

    name: str
    kind: str
    params: CheckedParams
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    context: Context = field(default_factory=Context)
    after: tuple[str, ...] = ("base",)  # the names of the steps that it waits for
    revision: int = 1


# A step as the plan has it, or as a resource's inputs, a request or a node's record do.
AnyStep = StepPlan | Mapping[str, object]


@dataclass(frozen=True, eq=False)
class StepKind(Generic[P, C, S]):
    """Describes one kind of step, whose parameters, context and secrets are `P`, `C` and `S`."""

    name: str  # of its module in `gpunode.node.steps`
    title: str = "the step {name}"  # `{subject}` is what follows the dot in the step's name
    activity: str = SETUP  # what its time counts as in the last line of an `up`
    revision: int = 1  # raise it when the kind's code must run again on existing nodes
    late: tuple[Late, ...] = ()
    uploads: Uploads | None = None
    # Such a step is not deleted once another of its node has failed, which might have replaced it.
    is_used_by_clients: bool = False
    leaves_data: bool = True  # so that a machine on which it has run is not discarded unasked
    waits_for_volume: bool = True
    hides_url_secrets: bool = True  # of its parameters, by moving them to its secrets
    on_change: OnChange = OnChange.APPLIES
    live_params: frozenset[str] = frozenset()
    is_announced: bool = True  # whether `gpunode review` reports that it comes or goes
    announced_params: tuple[str, ...] = ()  # and with which parameters
    # Only the user's steps and agents have an outline, which lets them keep their work if renamed.
    outliner: Callable[[P, C], Outline] | None = None
    has_data_folder: bool = False  # which a rename keeps, and a removal deletes

    def plan(
        self,
        params: P,
        subject: str = "",
        *,
        context: C | None = None,
        secrets: S | None = None,
        after: tuple[str, ...] = ("base",),
        prefix: str = "",
    ) -> StepPlan:
        """Makes a step that is named `KIND`, `KIND.SUBJECT` or `PREFIX.SUBJECT`."""
        return StepPlan(
            f"{prefix or self.name}.{subject}" if subject else self.name,
            self.name,
            CheckedParams(params),
            secrets or Secrets(),
            context or Context(),
            after,
            self.revision,
        )

    def edited(
        self,
        step: StepPlan,
        params: P | None = None,
        *,
        context: C | None = None,
        secrets: S | None = None,
    ) -> StepPlan:
        """Returns a copy of the step in which each given part replaces the former."""
        self._demand(step.kind)
        return dataclasses.replace(
            step,
            params=step.params if params is None else CheckedParams(params),
            context=step.context if context is None else context,
            secrets=step.secrets if secrets is None else secrets,
        )

    def matches(self, step: AnyStep) -> bool:
        return _part(step, "kind") == self.name

    def params_of(self, step: AnyStep) -> P:
        self._demand(_part(step, "kind"))
        return cast(P, _part(step, "params"))

    def context_of(self, step: AnyStep) -> C:
        self._demand(_part(step, "kind"))
        return cast(C, _part(step, "context"))

    def secrets_of(self, step: AnyStep) -> S:
        self._demand(_part(step, "kind"))
        return cast(S, _part(step, "secrets"))

    @property
    def is_users(self) -> bool:
        """Says whether the user wrote steps of this kind, and may rename them."""
        return self.outliner is not None

    def outline(self, step: AnyStep) -> Outline:
        """Returns what the step is known by whatever its name, or nothing for one of gpunode's."""
        return self.outliner(self.params_of(step), self.context_of(step)) if self.outliner else {}

    def title_of(self, step_name: str) -> str:
        return self.title.format(name=step_name, subject=step_name.partition(".")[2])

    def _demand(self, kind: object) -> None:
        if kind != self.name:
            raise TypeError(f"a step of the kind {kind} was taken for one of the kind {self.name}")


# A kind that is known only at run time. Its steps' parameters cannot be read without a check.
AnyKind = StepKind[Mapping[str, object], Context, Secrets]


def _part(step: AnyStep, key: str) -> object:
    return getattr(step, key) if isinstance(step, StepPlan) else step[key]
