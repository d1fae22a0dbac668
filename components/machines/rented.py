"""A machine from one of `gpunode.clouds`."""

import pulumi

from components.machines.base import Commons, Machine
from dynamic_providers import machine
from dynamic_providers.claim import Claim
from dynamic_providers.firewall import Firewall
from dynamic_providers.volume import Volume
from gpunode.plan.nodes import NodePlan
from gpunode.plan.rental import node_token


def make(plan: NodePlan, commons: Commons, parent: pulumi.Resource) -> Machine:
    assert plan.rental
    rental, inside = plan.rental, pulumi.ResourceOptions(parent=parent)
    token = commons.cleared_token.apply(lambda t: node_token(t, plan.name))
    # The Claim depends on what the machine attaches, so that it sweeps before that goes.
    attached = [Volume(rental, inside)] if rental.volume else []
    obstacle = commons.obstacle(plan.group)
    claim = Claim(
        rental, token, obstacle, pulumi.ResourceOptions(parent=parent, depends_on=attached)
    )
    rented = machine.Machine(
        rental, claim, commons.private_key, commons.allow_from, obstacle, inside
    )
    opened: pulumi.Input[int] = 0
    if rental.has_firewall:
        firewall = Firewall(plan.name, rental.provider, rented.instance, commons.allow_from, inside)
        opened = firewall.revision
    login = {
        "address": rented.address,
        "host_key": rented.host_key,
        "private_key": commons.private_key,
        "jump": rental.machine.get("jump"),
        "is_rented": True,
    }
    return Machine(
        rented.machine_id,
        login,
        generation=rented.generation,
        opened=[opened, rented.generation],
        device=rented.device,
        usd_per_hour=rented.usd_per_hour,
        deleted_with=claim,
    )
