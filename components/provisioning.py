"""Turns a machine that answers SSH into a node: the preflight, then the steps."""

from collections.abc import Mapping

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
        self.host = Host(
            plan.name,
            machine.id,
            machine.login,
            plan.needs,
            token,
            plan.timeouts,
            pulumi.ResourceOptions(parent=self),
        )
        self.steps: dict[str, Step] = {}
        context = {"group": plan.group, "ssh": plan.timeouts.ssh}
        for step in plan.steps:
            earlier = [self.steps[name] for name in step.after]
            options = pulumi.ResourceOptions(parent=self, depends_on=earlier)
            self.steps[step.name] = Step(
                plan.name, step, machine.id, self.host.connection, api_keys, context, options
            )
        self.register_outputs({})
