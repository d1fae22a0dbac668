"""Turns a machine that answers SSH into a node: the preflight, then the steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pulumi

from components.machines import Machine
from dynamic_providers.host import Host
from dynamic_providers.step import Step
from gpunode.plan.nodes import NodePlan


class Provisioning(pulumi.ComponentResource):
    """`token` is the stack's: a host that carries another is refused."""

    def __init__(
        self,
        plan: NodePlan,
        machine: Machine,
        token: pulumi.Input[str],
        api_keys: Mapping[str, pulumi.Input[str]],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("gpunode:index:Provisioning", plan.name, None, opts)
        inside = pulumi.ResourceOptions(parent=self, deleted_with=machine.deleted_with)
        shared = {"usd_per_hour": machine.usd_per_hour, "ssh": plan.timeouts.ssh}
        if plan.rental and not plan.rental.has_price:
            shared["bills"] = True
        self.host = Host(
            plan.name,
            machine.id,
            machine.login,
            machine.opened,
            plan.needs,
            token,
            shared | {"boot": plan.timeouts.boot},
            inside,
        )
        life = pulumi.Output.all(machine.id, machine.generation).apply(_life)
        self.steps: dict[str, Step] = {}
        for step in plan.steps:
            if step.takes_device:
                disk = {"device": machine.device, "size_gb": machine.volume_gb}
                step = dataclasses.replace(step, params=step.params | disk)
            earlier = pulumi.ResourceOptions(depends_on=[self.steps[name] for name in step.after])
            self.steps[step.name] = Step(
                plan.name,
                step,
                life,
                self.host.connection,
                api_keys,
                shared | {"group": plan.group},
                inside.merge(earlier),
            )
        self.register_outputs({})


def _life(values: list[Any]) -> str:
    machine, generation = values
    return f"{machine}#{generation:g}" if generation else str(machine)
