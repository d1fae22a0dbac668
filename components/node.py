"""One node: its machine, its provisioning, and what the outputs say of it."""

import asyncio
from collections.abc import Mapping
from typing import Any

import pulumi

from components import machines
from components.provisioning import Provisioning
from dynamic_providers.identity import Identity
from gpunode.plan.nodes import NodePlan
from gpunode.spec import properties


class GpuNode(pulumi.ComponentResource):
    def __init__(
        self,
        plan: NodePlan,
        identity: Identity,
        api_keys: Mapping[str, pulumi.Input[str]],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("gpunode:index:GpuNode", plan.name, None, opts)
        self.plan = plan
        self.machine = machines.make(plan, identity, self)
        self.provisioning = Provisioning(
            plan, self.machine, identity.token, api_keys, pulumi.ResourceOptions(parent=self)
        )
        # Plain values reach the state at once, so `gpunode` has them even after a failed `up`.
        self.register_outputs(
            {
                "group": plan.group,
                "provider": plan.provider,
                "steps": [step.name for step in plan.steps],
                "local_ports": {name: e.local_port for name, e in plan.endpoints.items()},
            }
        )

    async def describe(self) -> dict[str, Any]:
        """The node's entry in `nodes`. What a failed resource lacks spoils nothing else."""
        host, steps = self.provisioning.host, self.provisioning.steps.values()
        problem, facts, machine_id, *results = await asyncio.gather(
            *map(_settled, (host.problem, host.facts, self.machine.id, *(s.result for s in steps)))
        )
        # In a preview, unknown means not yet made, and no step has failed.
        done = pulumi.runtime.is_dry_run() or all(result is not None for result in results)
        return {
            "group": self.plan.group,
            "role": self.plan.role,
            "provider": self.plan.provider,
            "machine_id": machine_id,
            "status": "ready" if done and not problem else "failed",
            **{
                key: _fact(host.facts, facts, key) for key in ("hostname", "address", "ssh", "gpus")
            },
            "agents": {},
            "usd_per_hour": 0,
        }


async def _settled(value: pulumi.Input[Any]) -> Any:
    """The value, or None if it is unknown."""
    output = pulumi.Output.from_input(value)
    return properties.unpack(await output.future()) if await output.is_known() else None


def _fact(output: pulumi.Output[Any], facts: dict[str, Any] | None, key: str) -> Any:
    if facts is not None:
        return facts[key]
    if pulumi.runtime.is_dry_run():
        return output[key]
    return [] if key == "gpus" else None
