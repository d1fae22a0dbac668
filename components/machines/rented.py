"""A machine from one of `gpunode.clouds`."""

from collections.abc import Mapping
from typing import Any

import pulumi

from components.machines.base import Commons, Machine
from dynamic_providers import machine
from dynamic_providers.claim import Claim
from dynamic_providers.firewall import Firewall
from dynamic_providers.volume import Volume
from gpunode.node import files
from gpunode.plan.nodes import NodePlan
from gpunode.plan.rental import Rental, VolumePlan, node_token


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
        firewall = Firewall(
            plan.name,
            rental.provider,
            rented.instance,
            commons.allow_from,
            inside,
            rental.in_cluster,
            rental.opened,
        )
        opened = firewall.revision
    disks: dict[str, VolumePlan | None] = {f"{plan.name}/{rental.provider}-{rental.shape_id}": None}
    if rental.volume:
        where = files.fingerprint([rental.place, rental.volume.name])[:6]
        disks[f"{plan.name}/{where}"] = rental.volume
    return as_machine(rental, claim, rented, commons.private_key, opened, disks)


def as_machine(
    rental: Rental,
    claim: Claim,
    rented: machine.Machine,
    private_key: pulumi.Input[str],
    opened: pulumi.Input[Any],
    disks: Mapping[str, VolumePlan | None],
    volume_gb: pulumi.Input[int] | None = None,
) -> Machine:
    """In `disks`, None is the machine's own."""
    login = {
        "address": rented.address,
        "host_key": rented.host_key,
        "private_key": private_key,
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
        parked=rented.parked,
        deleted_with=claim,
        volume_gb=volume_gb,
        disks={
            identity: {
                "node": rental.node,
                "title": f"the volume {volume.name}" if volume else "the machine's own disk",
                "keep": bool(volume and volume.keep),
            }
            for identity, volume in disks.items()
        },
    )
