"""The types that describe a planned node."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypedDict

from gpunode.common.params.pools import Scale
from gpunode.models.query import Query
from gpunode.plan.cluster import ClusterPlan
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.agents import Agent
from gpunode.spec.loading.problems import KeyPath
from gpunode.spec.stack import Timeouts
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import Login
from gpunode.state.parking import Parking
from gpunode.state.past import PastNode
from gpunode.state.rental import Rental

BASE, DRIVER, WIREGUARD = "base", "driver", "wireguard"
LIMITS, ROUTER = "limits", "router"


@dataclass(frozen=True)
class Use:
    """One model of one engine."""

    engine: str
    name: str
    query: Query
    path: KeyPath
    why_no_parts: str | None = None  # for an engine that cannot read a GGUF in parts


@dataclass(frozen=True)
class EndpointPlan:
    models: list[str]
    port: int
    local_port: int

    @property
    def url(self) -> str:
        return endpoint_url(self.local_port)


def gateway_url(origin: str, engine: str) -> str:
    return f"{origin}/{engine}/v1"


def endpoint_url(local_port: int) -> str:
    return f"http://127.0.0.1:{local_port}/v1"


@dataclass(frozen=True)
class Exposure:
    """How the node is reached, beyond its engines' own ports."""

    sources: list[str] = field(default_factory=list)  # `self` is still to be filled in
    public_address: str | None = None  # by default the one for SSH
    host_address: str | None = None  # the host's written `public_address`, even under a domain
    port: int | None = None  # the gateway's, under `https` or `wireguard`
    outer_port: tuple[str, int] | None = None  # the protocol and the number that clients reach
    has_domain: bool = False
    mutual_tls: bool = False
    metrics: dict[str, str] = field(default_factory=dict)  # what is scraped, and its path
    metrics_port: int | None = None  # the tunnel's


class PlannedEngine(TypedDict):
    type: str
    models: list[str]
    local_url: str  # its proxy's, on the node
    engine_url: str


class TemplateValues(TypedDict):
    """Holds the variables of an agent's templates, as far as the plan knows them."""

    node: str
    group: str
    role: str
    vars: dict[str, str]
    fabrics: dict[str, list[str]]
    engines: dict[str, PlannedEngine]


@dataclass(frozen=True)
class AgentPlan:
    name: str
    spec: Agent
    templates: dict[str, str]  # by their files' paths
    trust: str
    values: TemplateValues


@dataclass(frozen=True)
class Round:
    """What a node's Choice does in this `up`."""

    number: int
    is_due: bool = False  # if not, the state has this round already
    candidates: tuple[int, ...] = ()  # the entries to try; without any, it only clears up
    is_moving: bool = False  # whether the node's machine goes, since its entry has
    kept_on: str = ""  # the provider on which the node's machine or disks stay


@dataclass(frozen=True)
class NodePlan:
    name: str
    first_name: str  # before any rename of its group; its volume, label and ports follow from it
    group: str
    role: str
    provider: str
    access: str
    login: Login | None  # of a host that is there already
    rental: Rental | None  # of one that is not
    timeouts: Timeouts
    needs: HostRequirements
    steps: list[StepPlan]  # each after those it depends on
    endpoints: dict[str, EndpointPlan]
    uses: list[Use] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    parking: Parking = field(default_factory=Parking)
    cluster: ClusterPlan | None = None
    exposure: Exposure = field(default_factory=Exposure)
    agents: dict[str, AgentPlan] = field(default_factory=dict)
    runs_router: bool = False
    is_routed: bool = False  # whether a router on another node logs in to this one
    scale: Scale | None = None  # its group's
    router_port: int | None = None  # its watchdog's, if a router asks that
    renamed_from: str | None = None  # its group's former name
    past: PastNode | None = field(default=None, repr=False)
    # Where `machine` is a list: the node's plan under each entry, and the index of this one's.
    alternatives: list["NodePlan"] = field(default_factory=list, repr=False)
    entry: int = 0
    round: Round | None = None  # if it has a Choice

    @property
    def entries(self) -> list["NodePlan"]:
        return self.alternatives or [self]

    def on_entry(self, index: int) -> "NodePlan":
        """Returns the plan under another entry of the list."""
        return replace(self.entries[index], alternatives=self.alternatives, round=self.round)

    def with_each_entry(self, change: Callable[["NodePlan"], "NodePlan"]) -> "NodePlan":
        if not self.alternatives:
            return change(self)
        return replace(self, alternatives=[*map(change, self.alternatives)]).on_entry(self.entry)

    @property
    def former_entry(self) -> int | None:
        """The entry that describes the same machine as the last `up` did, if any does."""
        if not (before := self.past and self.past.rental):
            return None
        same = [
            (rental.machine != before.machine, node.entry)
            for node in self.entries
            if (rental := node.rental)
            and (rental.provider, rental.place) == (before.provider, before.place)
            and rental.shape == before.shape
        ]
        return min(same)[1] if same else None

    @property
    def is_woken_on_demand(self) -> bool:
        """Whether the router may wake it at any time, which `state: parked` overrules."""
        return bool(self.scale and not self.parking.is_wanted)

    @property
    def has_a_router(self) -> bool:
        """Whether one is planned here, or has left the plan and runs until an `up` has passed."""
        return self.runs_router or bool(self.past and ROUTER in self.past.step_names)


def by_choice(nodes: Iterable[NodePlan]) -> list[list[NodePlan]]:
    """Puts those nodes together that must share an entry, which are a cluster's."""
    together: dict[tuple[str, str], list[NodePlan]] = {}
    for node in nodes:
        together.setdefault((node.group, "" if node.cluster else node.name), []).append(node)
    return list(together.values())


def waiting_for(
    first: StepPlan, steps: list[StepPlan], but: Collection[str] = ()
) -> list[StepPlan]:
    """Puts `first` between the base step and all others, except those named in `but`."""
    base, *others = steps

    def moved(step: StepPlan) -> StepPlan:
        return replace(step, after=tuple(first.name if n == BASE else n for n in step.after))

    return [
        base,
        first,
        *(step if step.name in but else moved(step) for step in others),
    ]
