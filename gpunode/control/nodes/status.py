"""Asks each node for its status, which is therefore right during an `up` and after a failure."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict

from gpunode.common.errors import GpunodeError
from gpunode.common.protocol import DiskHealth, EngineHealth, GpuHealth, LimitsReport, StepState
from gpunode.common.scaling import pauses, spending
from gpunode.control import endpoints, present
from gpunode.control.cost import budgets
from gpunode.control.endpoints import Endpoint
from gpunode.control.machines import Machines
from gpunode.control.nodes import doctor, parked
from gpunode.control.nodes.routing import Role, RouterLine, Routing
from gpunode.control.parallel import for_each
from gpunode.control.state import Node, State
from gpunode.plan.environment import Environment
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.steps import kinds
from gpunode.remote import forwarding, pool
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.parking import sighting

_GO_ON = "run pulumi up"
_INTERVALS_SECONDS = 25
# When one of these fails, it has either touched nothing that runs, or has been rolled back.
_HARMLESS = {kind.name for kind in (kinds.ENGINE, kinds.MODELS, kinds.SERVE, kinds.ROUTER)}

Word = Literal[
    "ready",
    "serving",
    "working",
    "waiting",
    "failed",
    "unreachable",
    "parked",
    "waking",
    "parking",
    "gone",
]
_MOVES: tuple[Word, ...] = ("waking", "parking")


class BudgetLeft(TypedDict):
    left: dict[str, float]  # the seconds that it may still run, by the budget's keys
    spent: str | None  # a clause that says until when


@dataclass(frozen=True)
class Status:
    """The fields are the keys of `gpunode status --json`."""

    stage: str  # machine, host, a step's name, or done
    status: Word
    failure: str | None = None
    urls: dict[str, str] = field(default_factory=dict)  # of the engines and the router that serve
    limits: LimitsReport | None = None  # as the node's watchdog reports them
    warning: str | None = None
    ok: bool = False  # it is ready, or parked or changing on purpose
    parked: str | None = None  # why, and what wakes it
    budget: BudgetLeft | None = None
    engines: dict[str, EngineHealth] = field(default_factory=dict)
    disks: list[DiskHealth] = field(default_factory=list)
    gpus: list[GpuHealth] = field(default_factory=list)
    router: Role | None = None


class Report(NamedTuple):
    nodes: dict[str, Status]
    routing: Routing | None  # None if the stack has no router


def _step_of(node: Node, endpoint: Endpoint) -> str:
    return node.serve_steps[endpoint.engine]["name"] if endpoint.engine else kinds.ROUTER.name


def judge(node: Node, served: Sequence[Endpoint], steps: Mapping[str, StepState]) -> Status:
    """Compares the steps that were planned with `steps`, the node's own account of them."""
    urls = {
        endpoint.engine or kinds.ROUTER.name: endpoint.url
        for endpoint in served
        if (step := steps.get(_step_of(node, endpoint))) and not step["drift"]
    }
    warnings = [text for step in steps.values() for text in step.get("warnings", ())]
    found = _progress(node, steps)
    if found.status == "failed" and urls and len(urls) == len(served) and _serves_on(steps):
        found = dataclasses.replace(found, status="serving")
    return dataclasses.replace(found, urls=urls, warning="; ".join(warnings) or None)


def _serves_on(steps: Mapping[str, StepState]) -> bool:
    """Says whether all that runs is in order, and only changes have failed that leave it so."""
    failed = {name.partition(".")[0] for name, step in steps.items() if step["failure"]}
    return failed <= _HARMLESS and not any(step["drift"] for step in steps.values())


def _progress(node: Node, steps: Mapping[str, StepState]) -> Status:
    known = {name: steps[name] for name in node.planned if name in steps}
    if running := [name for name, step in known.items() if step["running"]]:
        return Status(", ".join(running), "working")
    if failed := [name for name, step in known.items() if step["failure"]]:
        last = max(failed, key=lambda name: known[name]["started"] or 0)
        return Status(last, "failed", known[last]["failure"])
    for name in node.planned:
        if name not in known or name not in node.steps:
            return Status(name, "waiting")
        if drift := known[name]["drift"]:
            return Status(name, "failed", "; ".join([*drift, _GO_ON]))
    return Status("done", "ready")


def _as_its_cloud_says(node: Node, machines: Machines) -> Status | None:
    """Returns a status if the node's cloud knows it to be parked or gone."""
    if not node.claim:
        return None
    try:
        seen = sighting(node.phase, [instance.is_parked for instance in machines.of(node)])
    except GpunodeError:
        return None
    if seen == "gone" and node.host:  # without a host, it has not had a machine yet
        return Status("machine", "gone", "it has no machine")
    return Status("machine", "parked") if seen == "parked" else None


def _failed(status: Status, stage: str, failure: str | None) -> Status:
    return dataclasses.replace(status, stage=stage, status="failed", failure=failure)


def _as_the_node_says(node: Node, needs: HostRequirements, served: Sequence[Endpoint]) -> Status:
    client = pool.client(node.connection)
    if client.is_parked():
        return Status("host", "parked", budget=_counted(node, client.limits()))
    status = judge(node, served, steps := client.step_states())
    is_down = status.status == "failed" and not any(step["failure"] for step in steps.values())
    if is_down and node.is_pooled and client.phase() == "waking":
        status = dataclasses.replace(status, status="waking", failure=None)
    limits, is_up = client.limits() or None, status.status in ("ready", "serving")
    if is_up and limits and limits.get("failure"):
        status = _failed(status, "limits", limits["failure"])
    elif is_up and (problem := forwarding.problem(node.connection, needs)):
        status = _failed(status, "host", f"tunnel: {problem}")
    budget = _counted(node, limits or {})
    return dataclasses.replace(status, limits=limits, budget=budget, **client.health())


def _counted(node: Node, limits: LimitsReport) -> BudgetLeft | None:
    """Returns the budget as the node's watchdog has counted it."""
    left = {key: s for key, s in limits.get("left", {}).items() if key in node.parking.budget}
    return {"left": left, "spent": limits.get("spent") or None} if left else None


def _as_the_preflight_says(
    node: Node, state: State, environment: Environment, fleet: FleetPlan
) -> Status:
    """Runs the checks again, since a host that was not admitted holds no record of why."""
    plans = {planned.name: planned for planned in fleet.nodes}
    plan = plans.get(node.name)
    findings = doctor.findings_of(plan, state, environment, set(plans)) if plan else []
    if failures := [found for found in findings if found.level == "fail"]:
        text, is_silent = "; ".join(map(str, failures)), failures[0].check == "ssh"
        return Status("host", "unreachable" if is_silent else "failed", text)
    return Status("host", "waiting")


class Inspector:
    """Asks about the nodes of one reading of the state, from any thread, and wakes none.

    It asks a node's cloud only until the node itself answers, and again once that stops.
    """

    def __init__(self, state: State) -> None:
        self.state, self._machines = state, Machines(state)
        self._served = [*endpoints.for_clients(state), *filter(None, [endpoints.router(state)])]
        self._answering: dict[str, Node] = {}  # at their present addresses
        self._endings: dict[str, str | None] = {}
        self._intervals: dict[str, list[spending.Interval]] = {}
        self._intervals_due = float("-inf")
        self._lock = threading.Lock()
        self._plan = functools.cache(state.project.informed_plan)

    def of(self, node: Node) -> Status:
        """Returns what the node and its cloud tell. `completed` adds the rest."""
        found = self._asked(node)
        if node.parking.budget and not found.budget:
            found = dataclasses.replace(found, budget=self._recorded(node))
        if node.name not in self._endings:
            self._endings[node.name] = self._machines.near_end(node)
        warnings = filter(None, [self._endings[node.name], found.warning])
        return dataclasses.replace(found, warning="; ".join(warnings) or None)

    def _recorded(self, node: Node) -> BudgetLeft:
        with self._lock:  # all nodes share one reading, which may take a login to the router's node
            if time.monotonic() >= self._intervals_due:
                self._intervals = budgets.known(self.state, list(self.state.nodes.values()))
                self._intervals_due = time.monotonic() + _INTERVALS_SECONDS
        facts = node.parking.budget, self._intervals[node.name], time.time(), node.prices
        spent = spending.spent(*facts)
        return {"left": spending.left(*facts), "spent": str(spent) if spent else None}

    def _asked(self, node: Node) -> Status:
        if now := self._answering.pop(node.name, None):
            with contextlib.suppress(GpunodeError):
                return self._over_ssh(now)
        seen = None
        if node.claim and node.instance:
            with contextlib.suppress(GpunodeError):
                seen = self._machines.power(node).look()
        if seen and seen.state == "parked":
            return Status("machine", "parked")
        if seen and seen.state == "running":
            node = present.at(node, seen.place)
        is_in_doubt = node.phase.is_parked or not node.host or (seen and seen.state == "gone")
        if is_in_doubt and (found := _as_its_cloud_says(node, self._machines)):
            return found
        if node.host:
            try:
                return self._over_ssh(node)
            except GpunodeError as error:
                doing = (
                    f" (its cloud says {seen.status})" if seen and seen.state == "changing" else ""
                )
                silent = Status("host", "unreachable", error.message + doing)
                return _as_its_cloud_says(node, self._machines) or silent
        if node.claim:
            return Status("machine", "waiting", "it is not set up, and may bill; see gpunode audit")
        if node.phase.is_parked:  # from its start, so it has had no preflight
            return Status("host", "parked")
        with self._lock:
            planned = self._plan()
        return _as_the_preflight_says(node, self.state, *planned)

    def _over_ssh(self, node: Node) -> Status:
        assert node.host
        served = [endpoint for endpoint in self._served if endpoint.node == node.name]
        found = _as_the_node_says(node, HostRequirements(**node.host["needs"]), served)
        self._answering[node.name] = node
        return found


def completed(state: State, found: Mapping[str, Status], routing: Routing | None) -> Report:
    """Adds what the router does with each node, and why one is parked."""
    is_any_parked = any(status.status == "parked" for status in found.values())
    paused = pauses.in_force(state.usage_folder()) if is_any_parked else {}

    def one(node: Node, status: Status) -> Status:
        role = routing.role_of(node.name) if routing else None
        status = dataclasses.replace(status, router=role, ok=status.status in ("ready", "waking"))
        # An engine that loads, or a machine that goes down, looks broken to anyone else.
        if role and status.status in ("failed", "unreachable", "parked"):
            for word in _MOVES:
                if role["state"] == word:
                    return dataclasses.replace(status, status=word, failure=None, ok=True)
        if status.status != "parked":
            return status
        why = parked.why(node, status.budget and status.budget["spent"], paused, routing)
        return dataclasses.replace(status, parked=why or parked.UNEXPLAINED, ok=bool(why))

    return Report({name: one(state.nodes[name], s) for name, s in found.items()}, routing)


def of_nodes(state: State, names: Sequence[str]) -> Report:
    """Returns the status of the nodes of these names or groups, or of all."""
    nodes, inspector = state.select(names), Inspector(state)
    with contextlib.closing(RouterLine(state)) as line, ThreadPoolExecutor(1) as thread:
        routing = thread.submit(line.ask)
        found = dict(zip((node.name for node in nodes), for_each(inspector.of, nodes), strict=True))
        return completed(state, found, routing.result())
