"""One node: its machine, its provisioning, and what the outputs say of it."""

from collections.abc import Collection
from typing import Literal, TypedDict, cast

import pulumi

from components import machines, renaming
from components.cluster import Cluster
from components.keyring import Keyring
from components.provisioning import Provisioning
from components.settled import settled
from dynamic_providers._pulumi import stack_traces
from gpunode.common.facts import HostSummary
from gpunode.common.params.agent import AgentResult
from gpunode.common.params.driver import DriverResult
from gpunode.plan.nodes import DRIVER, NodePlan
from gpunode.state.resources.base import dump
from gpunode.state.resources.fleet import NodeOutputs

_ShownFact = Literal["hostname", "address", "ssh", "gpus"]


class NodeEntry(TypedDict):
    """One node in the output `nodes`, which `gpunode.spec.outputs.Node` reads."""

    group: str
    role: str
    provider: str
    machine_id: str | None
    status: Literal["ready", "parked", "failed"]
    scaled: bool
    # Each of these four is the host's fact, or in a preview an Output for it.
    hostname: object
    address: object
    ssh: object
    gpus: object
    agents: dict[str, AgentResult]
    usd_per_hour: float


class GpuNode(pulumi.ComponentResource):
    """It is empty until `declare`, since what a node consists of may depend on its Choice."""

    def __init__(self, plan: NodePlan, opts: pulumi.ResourceOptions | None = None) -> None:
        opts = renaming.aliases(plan).merge(opts)
        with stack_traces.left_out():
            super().__init__("gpunode:index:GpuNode", plan.name, None, opts)
        self.plan = plan

    def declare(
        self,
        plan: NodePlan,
        fleet_context: machines.FleetContext,
        cluster: Cluster | None,
        keyring: Keyring,
        engines: dict[str, list[str]],
    ) -> None:
        self.plan = plan
        self.machine = machines.make(plan, fleet_context, self)
        self.provisioning = Provisioning(
            plan,
            self.machine,
            fleet_context.token,
            keyring.node_keys(plan),
            pulumi.ResourceOptions(parent=self),
            cluster,
            keyring,
            engines,
            fleet_context.routing,
        )
        # Plain values reach the state at once, so `gpunode` has them even after a failed `up`.
        outputs: NodeOutputs = {
            "group": plan.group,
            "first_name": plan.first_name if plan.first_name != plan.name else None,
            "provider": plan.provider,
            "parking": dump(plan.parking.policy, exclude_defaults=True),
            "steps": list(self.provisioning.steps),
            "local_ports": {name: e.local_port for name, e in plan.endpoints.items()},
            "metrics_port": plan.exposure.metrics_port if plan.exposure.metrics else None,
        }
        self.register_outputs(dict(outputs))

    async def describe(self, usd_per_hour: float) -> NodeEntry:
        """Returns the node's entry in the output `nodes`, even if some of its resources failed."""
        host, steps = self.provisioning.host, self.provisioning.steps.values()
        problem, facts = await settled(host.problem), await settled(host.facts)
        machine_id: str | None = await settled(self.machine.id)
        results = [await settled(step.result) for step in steps]
        is_scaled = self.plan.parking.is_scaled
        is_parked = await (self._is_out_of_its_pool() if is_scaled else settled(host.parked))
        if is_parked is None:
            is_parked = pulumi.runtime.is_dry_run() and self.plan.parking.is_wanted
        if facts and not facts["gpus"] and (driver := self.provisioning.steps.get(DRIVER)):
            # The host was examined before it had one.
            found = cast(DriverResult, await settled(driver.result) or {})
            facts = facts | {"gpus": found.get("gpus", [])}
        # In a preview, unknown means not yet made, and no step has failed.
        done = pulumi.runtime.is_dry_run() or all(result is not None for result in results)
        # Each wake may give it another address, and the outputs would not tell.
        moves = is_scaled and self.machine.may_move
        return {
            "group": self.plan.group,
            "role": self.plan.role,
            "provider": self.plan.provider,
            "machine_id": machine_id or None,
            "status": "parked" if is_parked else "ready" if done and not problem else "failed",
            "scaled": is_scaled,
            "hostname": _fact(host.facts, facts, "hostname"),
            "address": None if moves else _fact(host.facts, facts, "address"),
            "ssh": None if moves else _fact(host.facts, facts, "ssh"),
            "gpus": _fact(host.facts, facts, "gpus"),
            "agents": {name: await self._joined(name) for name in self.plan.agents},
            "usd_per_hour": usd_per_hour,
        }

    async def _is_out_of_its_pool(self) -> bool:
        """Says whether the router may not wake the node. One that it may wake counts as ready."""
        waiting = [await settled(step.pending) for step in self.provisioning.steps.values()]
        is_waiting = any(waiting) or bool(await settled(self.provisioning.host.pending))
        return self.plan.parking.is_wanted or is_waiting

    async def failure(self) -> str | None:
        """Says why the node could not be started for a change, once all its steps have ended."""
        reasons = [await settled(step.failure) for step in self.provisioning.steps.values()]
        return next(filter(None, [await settled(self.provisioning.host.failure), *reasons]), None)

    async def _joined(self, agent: str) -> AgentResult:
        result = await settled(self.provisioning.steps[f"agent.{agent}"].result)
        return {"id": cast(AgentResult, result or {}).get("id")}


async def _raise_failures(nodes: Collection[GpuNode]) -> None:
    reasons = {node.plan.name: await node.failure() for node in nodes}
    if lines := [f"{name}: {reason}" for name, reason in reasons.items() if reason]:
        ending = "The changes stay pending on these nodes, until a pulumi up can start them."
        raise pulumi.RunError("\n".join([*lines, ending]))


def expect_applied(nodes: Collection[GpuNode]) -> None:
    """Fails the `up` if a node could not be started for a change.

    That comes last, since Pulumi starts no further resource once any has failed.
    """
    if not pulumi.runtime.is_dry_run():
        pulumi.Output.all(_raise_failures(nodes))  # the program waits for every Output


def _fact(output: pulumi.Output[HostSummary], facts: HostSummary | None, key: _ShownFact) -> object:
    if facts:
        return facts[key]
    if facts is None and pulumi.runtime.is_dry_run():
        return output[key]
    return [] if key == "gpus" else None
