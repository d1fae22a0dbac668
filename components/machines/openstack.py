"""A server on OpenStack, with what it attaches, and what it shares with the stack's others."""

from collections.abc import Awaitable
from typing import TypedDict

import pulumi

from components import openstack
from components.errors import plainly
from components.machines.base import FleetContext, Machine
from components.machines.rented import guard_of
from components.openstack.site import Site, connect, site_name
from components.settled import settled_now
from gpunode.clouds.pricing.forecast import UNKNOWN_TOKEN
from gpunode.clouds.providers.openstack.survey import volume_wishes
from gpunode.clouds.providers.openstack.volumes import VolumeRequest
from gpunode.plan.firewall import for_router, ingress
from gpunode.plan.nodes import NodePlan
from gpunode.spec.providers.openstack import OpenStackMachine
from gpunode.state.rental import Rental


def _site(rental: Rental, machine: OpenStackMachine, fleet_context: FleetContext) -> Site:
    # Adopting needs ids as plain values, so the program waits for the token that marks them.
    token = settled_now(fleet_context.cleared_token) or UNKNOWN_TOKEN
    return fleet_context.shared(
        ("site", site_name(connect(rental.place))),
        lambda: Site(
            machine.cloud,
            machine.region,
            token=token,
            opts=pulumi.ResourceOptions(parent=fleet_context.fleet),
        ),
    )


def _network(
    machine: OpenStackMachine, site: Site, fleet_context: FleetContext
) -> openstack.Network:
    existing, outside = machine.network, None
    if existing:
        name = f"{site.name}/network-{site.survey.catalog.network(existing)['id'][:8]}"
    else:
        found = site.survey.external_network(machine.external_network)
        outside = found["id"] if found else None
        name = f"{site.name}/to-{(outside or 'nowhere')[:8]}"
    return fleet_context.shared(
        name,
        lambda: openstack.Network(
            name,
            site,
            existing=existing,
            external_network=outside,
            dns=machine.dns,
            opts=pulumi.ResourceOptions(parent=site),
        ),
    )


class _VolumeArguments(TypedDict):
    volume_name: str
    volume_type: str | None
    zone: str | None
    size_gb: int
    keep: bool


def _volume_keys(wish: VolumeRequest) -> _VolumeArguments:
    return {
        "volume_name": wish.plan.name,
        "volume_type": wish.volume_type,
        "zone": wish.zone,
        "size_gb": wish.plan.size_gb,
        "keep": wish.plan.keep,
    }


async def _admit_router(group: openstack.SecurityGroup, sources: Awaitable[list[str]]) -> None:
    group.admit(for_router(await sources))


@plainly()
def make(plan: NodePlan, fleet_context: FleetContext, parent: pulumi.Resource) -> Machine:
    assert plan.rental
    # The cloud's marks hold the names of a node's parts, so those follow from its first name.
    rental, machine, node = plan.rental, plan.rental.machine_as(OpenStackMachine), plan.first_name
    site = _site(rental, machine, fleet_context)
    in_site, inside = pulumi.ResourceOptions(parent=site), pulumi.ResourceOptions(parent=parent)
    name = f"{site.name}/key"
    keypair = fleet_context.shared(
        name, lambda: openstack.Keypair(name, site, fleet_context.public_key, in_site)
    )
    name, rules = (
        f"{site.name}/group-{plan.group}",
        ingress(fleet_context.allow_from, False, rental.opened),
    )
    group = fleet_context.shared(
        name,
        lambda: openstack.SecurityGroup(name, site, rules, peers=rental.in_cluster, opts=in_site),
    )
    if fleet_context.routing and plan.is_routed:
        # No server waits for these rules. The program waits for every Output.
        pulumi.Output.all(_admit_router(group, fleet_context.routing.sources(plan)))
    network = _network(machine, site, fleet_context)
    port = openstack.Port(
        f"{node}/port", site, network, group, port_security=machine.port_security, opts=inside
    )
    address = None
    if wanted := machine.public_ip:
        address = openstack.FloatingIp(
            f"{node}/address",
            site,
            port,
            existing=wanted if isinstance(wanted, str) else None,
            external_network=machine.external_network,
            opts=inside,
        )
    boot, data = volume_wishes(rental)
    return openstack.Server(
        f"{node}/server",
        site,
        rental,
        port=port,
        boot_volume=openstack.BootVolume(
            boot.owner,
            site,
            image=boot.image,
            snapshot=boot.snapshot,
            flavor=boot.flavor,
            **_volume_keys(boot),
            opts=inside,
        ),
        data_volume=openstack.DataVolume(data.owner, site, **_volume_keys(data), opts=inside)
        if data
        else None,
        keypair=keypair,
        private_key=fleet_context.private_key,
        floating_ip=address,
        obstacle=fleet_context.obstacle(plan.group),
        guard=guard_of(plan, fleet_context),
        opts=inside,
    ).machine
