"""Parking as one pure state machine, for the providers, `review`, `watch` and the commands.

A `Policy` is what the stack file says of a node, and lasts from one run to the next. An `Intent`
is what a single run of Pulumi may do to it. A node is in one `Phase`, which each `Event` moves on.
"""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NotRequired, Self, TypedDict, cast

from pydantic import BaseModel, ConfigDict

from gpunode.common.scaling.spending import Budget

RESUME_VARIABLE = "GPUNODE_RESUME"  # `gpunode resume` names the nodes to wake in it


@dataclasses.dataclass(frozen=True)
class Intent:
    """What this run may do to a node. It says nothing about the next run."""

    wakes: bool = True  # whether it resumes a node that something else parked
    may_rent: bool = True  # whether it rents for a node that has no machine
    on_demand: bool = False  # whether it starts a pool's node for a step that has to run there


class Policy(BaseModel):
    """Whether the stack file parks a node, and when the node parks itself."""

    model_config = ConfigDict(frozen=True)

    is_wanted: bool = False  # by `state: parked`
    is_manual: bool = False  # by `resume: manual`
    keeps_address: bool = False
    idle: float | None = None
    max_uptime: float | None = None
    hours_per_day: float | None = None
    usd_per_month: float | None = None
    is_scaled: bool = False  # by a router; `idle` is then set too
    then: Literal["park", "destroy"] = "park"
    enforced_by: Literal["node", "watch"] = "node"
    loss: str = ""  # what parking wipes

    @property
    def limits(self) -> dict[str, float]:
        both = {"idle": self.idle, "max_uptime": self.max_uptime}
        return {name: seconds for name, seconds in both.items() if seconds}

    @property
    def budget(self) -> Budget:
        both = {"hours_per_day": self.hours_per_day, "usd_per_month": self.usd_per_month}
        return cast(Budget, {name: most for name, most in both.items() if most})

    @property
    def has_watchdog(self) -> bool:
        return bool(self.limits or self.budget)

    @property
    def is_planned(self) -> bool:
        return self.is_wanted or (self.has_watchdog and self.then == "park")

    @property
    def waits_when_gone(self) -> bool:
        """Whether a node that has destroyed itself counts as parked until `gpunode resume`."""
        return self.is_manual and self.then == "destroy"

    @property
    def way_back(self) -> Literal["edit", "resume", "up"]:
        """What wakes the parked node: `state: running`, `gpunode resume`, or any `pulumi up`."""
        return "edit" if self.is_wanted else "resume" if self.is_manual else "up"

    def intent_for(self, node: str, variables: Mapping[str, str]) -> Intent:
        """What a run with these environment variables may do to the node."""
        named = variables.get(RESUME_VARIABLE)
        is_passed_over = bool(named and node not in named.split(","))
        wakes = not is_passed_over if named else not (self.is_manual or self.is_scaled)
        may_start = not (self.is_wanted or is_passed_over)
        return Intent(wakes, may_rent=may_start, on_demand=may_start and self.is_scaled)

    def with_intent(self, intent: Intent) -> "Parking":
        return Parking(**self.policy.model_dump(), **dataclasses.asdict(intent))

    @property
    def policy(self) -> "Policy":
        """The policy alone, without any run's intent."""
        return Policy(**self.model_dump(include=set(Policy.model_fields)))


class IntentContext(TypedDict, total=False):
    """How a resource's context holds what the run may do to its node."""

    wakes: bool
    is_scaled: bool
    on_demand: bool


class Parking(Policy):
    """A policy with one run's intent, in the flat form in which a rental stores the two."""

    wakes: bool = True
    may_rent: bool = True
    on_demand: bool = False

    @property
    def intent(self) -> Intent:
        return Intent(self.wakes, self.may_rent, self.on_demand)

    @property
    def context(self) -> IntentContext:
        if self.is_scaled:
            return {"wakes": self.wakes, "is_scaled": True, "on_demand": self.on_demand}
        return {"wakes": self.wakes}

    @property
    def event(self) -> "Event":
        """What the `up` with this plan is to the node."""
        return Event.up(self.is_wanted, self.wakes, self.is_scaled)


def resume_variables(nodes: Iterable[str]) -> dict[str, str]:
    """The environment of a `pulumi up` that wakes these nodes and no others."""
    return {RESUME_VARIABLE: ",".join(sorted(nodes))}


class Flags(TypedDict):
    """How a Machine or a Host stores its phase."""

    park: NotRequired[bool | None]  # an input: the node must be parked
    parked: NotRequired[bool | None]  # an output: it is


class Event(enum.Enum):
    HOLD = enum.auto()  # an `up` with `state: parked`
    WAKE = enum.auto()  # an `up` that resumes what is parked
    PASS_OVER = enum.auto()  # an `up` under `resume: manual`, or a resume of other nodes
    LEAVE = enum.auto()  # an `up` under `scale`, where the router decides
    FOUND_PARKED = enum.auto()  # after a limit, `gpunode park`, or a stop in the cloud's console
    FOUND_RUNNING = enum.auto()

    @classmethod
    def up(cls, park: bool | None, wakes: bool, is_scaled: bool = False) -> "Event":
        if park or wakes:
            return cls.HOLD if park else cls.WAKE
        return cls.LEAVE if is_scaled else cls.PASS_OVER

    @classmethod
    def found(cls, is_parked: bool) -> "Event":
        return cls.FOUND_PARKED if is_parked else cls.FOUND_RUNNING


def event_of(inputs: Flags) -> Event:
    """Says what an `up` is to the Machine or the Host with these inputs."""
    context = cast(Mapping[str, IntentContext], inputs)["context"]
    return Event.up(inputs.get("park"), context.get("wakes", True), context.get("is_scaled", False))


class Phase(enum.Enum):
    """Each value is the pair of stored flags, `park` and `parked`."""

    RUNNING = (False, False)
    PARKED = (False, True)  # by something other than the stack file
    HELD = (True, True)  # by the stack file
    ESCAPED = (True, False)  # the stack file parks it, and something has started it

    @classmethod
    def of(cls, stored: Flags) -> Self:
        return cls((bool(stored.get("park")), bool(stored.get("parked"))))

    @property
    def is_held(self) -> bool:
        """Whether the stack file said `state: parked` at the last `up`."""
        return self.value[0]

    @property
    def is_parked(self) -> bool:
        return self.value[1]

    def after(self, event: Event) -> "Phase":
        match event:
            case Event.HOLD:
                return Phase.HELD
            case Event.WAKE:
                return Phase.RUNNING
            case Event.PASS_OVER:
                # Taking `state: parked` out of the stack file wakes a node in any case.
                return Phase.PARKED if self is Phase.PARKED else Phase.RUNNING
            case Event.LEAVE:
                return Phase.PARKED if self.is_parked else Phase.RUNNING
            case Event.FOUND_PARKED | Event.FOUND_RUNNING:
                return Phase((self.is_held, event is Event.FOUND_PARKED))

    def must_look(self, event: Event) -> bool:
        """Whether an `up` would end otherwise if the node had been parked or started unseen."""
        unseen = self.after(Event.found(not self.is_parked))
        return unseen.after(event) is not self.after(event)


def sighting(phase: Phase, are_parked: Collection[bool]) -> Literal["running", "parked", "gone"]:
    """Sums up a rented node from each machine that its cloud has for it.

    A node that was parked before anything was rented has none, and is not gone.
    """
    if not all(are_parked):
        return "running"
    return "parked" if are_parked or phase.is_parked else "gone"
