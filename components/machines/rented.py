"""A machine from one of `gpunode.clouds`."""

from collections.abc import Mapping
from typing import Any, cast

import pulumi

from components.machines.base import FleetContext, Machine
from dynamic_providers import machine
from dynamic_providers.claim import Claim
from dynamic_providers.firewall import Firewall
from dynamic_providers.host import owner
from dynamic_providers.open_port import OpenPort
from dynamic_providers.volume import Volume
from gpunode.common import files
from gpunode.plan.firewall import for_router
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import kinds
from gpunode.state.rental import Rental, VolumePlan
from gpunode.state.resources.base import dump
from gpunode.state.resources.fleet import stored_disk
from gpunode.state.resources.machine import Guard, WayOut
from gpunode.state.resources.step import LoneStep, NodeContext, StepContext


def in_its_cloud(rental: Rental) -> NodeContext:
    """Returns the context by which other resources find the machine's cloud."""
    return {
        "cloud": {"provider": rental.provider, "place": rental.place, "made_as": rental.made_as}
    }


def lone_limits(plan: NodePlan) -> LoneStep | None:
    """Returns the `limits` step of a rented node, for resources that run it ahead of its own."""
    if not (plan.rental and plan.parking.has_watchdog):
        return None
    step = next(filter(kinds.LIMITS.matches, plan.steps))
    context = {**step.context, **in_its_cloud(plan.rental), "ssh": plan.timeouts.ssh}
    return {
        "name": step.name,
        "kind": step.kind,
        "revision": step.revision,
        "params": step.params,
        "node": plan.name,
        "secrets": {},
        "context": cast(StepContext, context),
    }


def guard_of(plan: NodePlan, fleet_context: FleetContext) -> Guard | None:
    if not (step := lone_limits(plan)):
        return None
    return {"step": step, "owner": owner(plan.name, fleet_context.token)}


def way_out_of(plan: NodePlan, fleet_context: FleetContext) -> WayOut | None:
    if not (plan.needs.sources or plan.needs.gpu):
        return None
    needs = dump(plan.needs, include={"sources", "mirror", "ignore"})
    return {"needs": needs, "owner": owner(plan.name, fleet_context.token)}


def _with_routers_rules(plan: NodePlan, rental: Rental) -> Rental:
    """A Machine sets its rules when it resumes, and must not shut out the router that it knows."""
    if not (plan.is_routed and plan.past and plan.past.router_from):
        return rental
    return rental.model_copy(
        update={"opened": [*rental.opened, *for_router(plan.past.router_from)]}
    )


def make(plan: NodePlan, fleet_context: FleetContext, parent: pulumi.Resource) -> Machine:
    assert plan.rental
    rental, inside = plan.rental, pulumi.ResourceOptions(parent=parent)
    token = fleet_context.cleared_token.apply(rental.token_in)
    # The Claim depends on what the machine attaches, so that it sweeps before that goes.
    attached = [Volume(rental, inside)] if rental.volume else []
    obstacle = fleet_context.obstacle(plan.group)
    claim = Claim(
        rental, token, obstacle, pulumi.ResourceOptions(parent=parent, depends_on=attached)
    )
    rented = machine.Machine(
        _with_routers_rules(plan, rental),
        claim,
        fleet_context.private_key,
        fleet_context.allow_from,
        obstacle,
        inside,
        guard=guard_of(plan, fleet_context),
        way_out=way_out_of(plan, fleet_context),
    )
    opened: pulumi.Input[int] = 0
    if rental.has_firewall:
        port, routing = plan.exposure.outer_port, fleet_context.routing
        firewall = Firewall(
            plan.name,
            rental.provider,
            rented.instance,
            fleet_context.allow_from,
            inside,
            rental.in_cluster,
            rental.opened,
            plan.past.ports_other_than(port) if plan.past else None,
            routing.sources(plan) if routing and plan.is_routed else None,
        )
        if port:
            OpenPort(plan.name, rental.provider, rented.instance, port, rental.opened, inside)
        opened = firewall.revision
    own = f"{plan.first_name}/{rental.provider}-{rental.shape_id}"
    disks: dict[str, VolumePlan | None] = {own: None}
    if rental.volume:
        where = files.fingerprint([rental.place, rental.volume.name])[:6]
        disks[f"{plan.first_name}/{where}"] = rental.volume
    return as_machine(rental, claim, rented, fleet_context.private_key, opened, disks)


def as_machine(
    rental: Rental,
    claim: Claim,
    rented: machine.Machine,
    private_key: pulumi.Input[str],
    opened: pulumi.Input[Any],
    disks: Mapping[str, VolumePlan | None],
    volume_gb: pulumi.Input[int] | None = None,
) -> Machine:
    """Describes a rented machine to Provisioning. In `disks`, None stands for its own disk."""
    login = {
        "address": rented.address,
        "host_key": rented.host_key,
        "private_key": private_key,
        "jump": rental.machine.jump_hosts,
        "is_rented": True,
    }
    return Machine(
        rented.machine_id,
        login,
        generation=rented.generation,
        opened=[opened, rented.generation],
        device=rented.device,
        usd_per_hour=rented.usd_per_hour,
        parked=rented.parked,
        deleted_with=claim,
        volume_gb=volume_gb,
        disks={identity: stored_disk(rental.node, volume) for identity, volume in disks.items()},
        instance=rented.instance,
        route=rented.route,
        may_move=not rental.machine.HAS_LASTING_ADDRESS,
        prices=rented.prices,
    )
