"""Asks each node for its status, which is therefore right during an `up` and after a failure."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpunode.common.errors import GpunodeError
from gpunode.common.protocol import LimitsReport, StepState
from gpunode.control import endpoints
from gpunode.control.endpoints import Endpoint
from gpunode.control.machines import Machines
from gpunode.control.nodes import doctor
from gpunode.control.parallel import for_each
from gpunode.control.state import Node, State
from gpunode.plan.environment import Environment
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.steps import kinds
from gpunode.remote import forwarding, pool
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.parking import sighting

_GO_ON = "run pulumi up"


@dataclass(frozen=True)
class Status:
    stage: str  # machine, host, a step's name, or done
    status: Literal["ready", "working", "waiting", "failed", "unreachable", "parked", "gone"]
    failure: str | None = None
    urls: dict[str, str] = field(default_factory=dict)  # of the engines and the router that serve
    limits: LimitsReport | None = None  # as the node's watchdog reports them
    warning: str | None = None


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
    return dataclasses.replace(
        _progress(node, steps), urls=urls, warning="; ".join(warnings) or None
    )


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
        return Status("host", "parked")
    status = judge(node, served, client.step_states())
    limits = client.limits() or None
    if limits and limits.get("failure") and status.status == "ready":
        status = _failed(status, "limits", limits["failure"])
    if status.status == "ready" and (problem := forwarding.problem(node.connection, needs)):
        status = _failed(status, "host", f"tunnel: {problem}")
    return dataclasses.replace(status, limits=limits)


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


def _status(
    node: Node,
    served: Sequence[Endpoint],
    machines: Machines,
    plan: Callable[[], tuple[Environment, FleetPlan]],
) -> Status:
    if (node.phase.is_parked or not node.host) and (found := _as_its_cloud_says(node, machines)):
        return found
    if node.host:
        try:
            return _as_the_node_says(node, HostRequirements(**node.host["needs"]), served)
        except GpunodeError as error:
            silent = Status("host", "unreachable", error.message)
            return _as_its_cloud_says(node, machines) or silent
    if node.claim:
        return Status("machine", "waiting", "it is not set up, and may bill; see gpunode audit")
    return _as_the_preflight_says(node, machines.state, *plan())


def of_nodes(state: State, names: Sequence[str]) -> dict[str, Status]:
    """Returns the status of the nodes of these names or groups, or of all."""
    nodes, plan = state.select(names), functools.cache(state.project.informed_plan)
    machines = Machines(state)
    known = [*endpoints.table(state).endpoints, *filter(None, [endpoints.router(state)])]
    if not all(node.host for node in nodes):
        plan()  # before the threads start, so that it is made only once

    def one(node: Node) -> Status:
        served = [endpoint for endpoint in known if endpoint.node == node.name]
        found = _status(node, served, machines, plan)
        warnings = filter(None, [machines.near_end(node), found.warning])
        return dataclasses.replace(found, warning="; ".join(warnings) or None)

    return dict(zip((node.name for node in nodes), for_each(one, nodes), strict=True))
