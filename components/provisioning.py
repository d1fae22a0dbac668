"""Turns a machine that answers SSH into a node: the preflight, then the steps."""

from collections.abc import Mapping
from typing import cast

import pulumi

from components.cluster import Cluster
from components.keyring import Keyring
from components.late_inputs import LateInputs
from components.machines import Machine
from components.machines.rented import in_its_cloud, lone_limits
from components.node_access import NodeAccess
from components.routing import Routing
from dynamic_providers._pulumi import stack_traces
from dynamic_providers._shared.handover import Plans
from dynamic_providers._shared.resource import later
from dynamic_providers.host import Host
from dynamic_providers.limits import LimitsStep
from dynamic_providers.router_step import RouterStep
from dynamic_providers.step import Step, Worker
from gpunode.plan.fleet import engines_by_node
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import kinds, outlines
from gpunode.plan.steps.step import Late, StepPlan
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.base import dump
from gpunode.state.resources.host import OwnBudget
from gpunode.state.resources.step import NodeContext, StepContext


def _whereabouts(plan: NodePlan, machine: Machine) -> NodeContext:
    """Returns the context by which the node's resources find it, and start it if they may."""
    parking = plan.rental.parking if plan.rental else plan.parking
    where = cast(NodeContext, parking.context)
    if plan.rental:
        where |= in_its_cloud(plan.rental)
        where["route"] = later(machine.route) if machine.may_move else ""
    if parking.is_scaled:
        where["pool"] = {
            "first_name": plan.first_name,
            "budget": parking.budget,
            "keeps_address": parking.keeps_address,
            "boot_seconds": plan.timeouts.boot,
            "cluster": plan.group if plan.cluster else "",
        }
    return where


def _own_budget(plan: NodePlan) -> OwnBudget:
    is_for_the_host = plan.parking.budget and not plan.rental
    return {"first_name": plan.first_name, "budget": plan.parking.budget} if is_for_the_host else {}


def _resource_for(step: StepPlan) -> type[Step]:
    late = kinds.named(step.kind).late
    return LimitsStep if Late.CLOUD in late else RouterStep if Late.ROUTER_TABLE in late else Step


def _needs_plans(step: StepPlan, is_in_a_fleet: bool) -> bool:
    """A run with `--target` may check a step and not its Host.

    In a Fleet, the provider then finds the user's other steps in the stack file.
    """
    kind = kinds.named(step.kind)
    return Late.CLUSTER_RANK in kind.late or (kind.is_users and not is_in_a_fleet)


class Provisioning(pulumi.ComponentResource):
    """`token` is the stack's: a host that carries another is refused.

    A Fleet also passes the node's cluster, the stack's keyring, the engines of all its nodes, and
    what a router on one of them must learn.
    """

    def __init__(
        self,
        plan: NodePlan,
        machine: Machine,
        token: pulumi.Input[str],
        api_keys: Mapping[str, pulumi.Input[str]],
        opts: pulumi.ResourceOptions | None = None,
        cluster: Cluster | None = None,
        keyring: Keyring | None = None,
        engines: dict[str, list[str]] | None = None,
        routing: Routing | None = None,
    ) -> None:
        if plan.parking.is_planned and not plan.rental and machine.login.get("is_rented"):
            raise pulumi.RunError(
                f"{plan.name}: gpunode cannot park a machine that the program rents, so it would "
                "go on billing; remove limits and state"
            )
        with stack_traces.left_out():
            super().__init__("gpunode:index:Provisioning", plan.name, None, opts)
        inside = pulumi.ResourceOptions(parent=self, deleted_with=machine.deleted_with)
        shared: NodeContext = {
            "usd_per_hour": later(machine.usd_per_hour),
            "ssh": plan.timeouts.ssh,
        }
        if plan.rental and not plan.rental.has_price:
            shared["bills"] = True
        where = _whereabouts(plan, machine)
        is_scaled, is_held = plan.parking.is_scaled, plan.parking.is_wanted or None
        plans: Plans = {
            "outlines": outlines.of_node(plan),
            "former_name": plan.past.name if plan.past else None,
            "stored_steps": plan.past.step_names if plan.past else [],
            "engines": engines or engines_by_node([plan]),
        }
        self.host = Host(
            plan.name,
            machine=machine.id,
            login=machine.login,
            opened=machine.opened,
            needs=plan.needs,
            token=token,
            context={
                **shared,
                **where,
                "boot": plan.timeouts.boot,
                "load": dump(plan.load, mode="json", exclude_defaults=True),
                "steps": [step.name for step in plan.steps],
                "limits": lone_limits(plan),
                **_own_budget(plan),
            },
            # A rented node's Machine decides whether it is parked, unless a router does.
            park=machine.parked if plan.rental and not is_scaled else is_held,
            plans=plans,
            opts=inside,
        )
        machine_id = pulumi.Output.all(machine.id, machine.generation).apply(
            lambda both: str(MachineId(*both))
        )
        self.steps: dict[str, Step] = {}
        if cluster:
            cluster.add_host(plan.name, self.host)
        # The steps of a pool's node start it if they have to.
        held = pulumi.Output.from_input(is_held) if is_scaled else None
        if routing:
            is_parked = cluster.is_parked if cluster else self.host.parked
            routing.add_host(plan.name, self.host, is_parked if held is None else held)
        self.reach = NodeAccess(plan, self.host, keyring)
        late = LateInputs(
            plan,
            machine,
            self.host,
            self.reach,
            api_keys,
            where,
            self.steps,
            keyring,
            cluster,
            routing,
            self,
        )
        for step in map(late.complete, plan.steps):
            earlier: list[pulumi.Resource] = [self.steps[name] for name in step.after]
            workers: list[Worker] = []
            if cluster and cluster.spans(step):
                if plan.name != cluster.plan.head:
                    worker = Worker(plan.name, machine_id, self.host.connection, step.params)
                    cluster.workers.append(worker)
                    cluster.earlier_steps += earlier
                    continue
                workers, earlier = cluster.workers, earlier + cluster.earlier_steps
            is_parked = cluster.is_parked if cluster and workers else self.host.parked
            self.steps[step.name] = _resource_for(step)(
                plan.name,
                step,
                machine=machine_id,
                connection=self.host.connection,
                context=cast(StepContext, shared | where) | {"group": plan.group},
                is_parked=is_held if is_scaled else is_parked,
                workers=workers,
                plans=plans if _needs_plans(step, is_in_a_fleet=engines is not None) else None,
                opts=inside.merge(pulumi.ResourceOptions(depends_on=earlier)),
            )
        self.register_outputs({})
