"""Holds a stack's nodes against a region's catalog and quotas, before anything is made."""

import contextlib
from collections import Counter

from gpunode.clouds.base import Instance
from gpunode.clouds.errors import CloudError, QuotaSpent, blaming
from gpunode.clouds.providers.openstack import replies
from gpunode.clouds.providers.openstack.api import Api
from gpunode.clouds.providers.openstack.refusals import MORE_QUOTA
from gpunode.clouds.providers.openstack.replies import Collection, Described, Size
from gpunode.clouds.providers.openstack.servers import details
from gpunode.clouds.providers.openstack.survey import Survey, volume_wishes
from gpunode.spec.providers.openstack import OpenStackMachine
from gpunode.state.rental import Rental

_LIMITS = {
    "servers": ("maxTotalInstances", "totalInstancesUsed"),
    "cores": ("maxTotalCores", "totalCoresUsed"),
    "MB of memory": ("maxTotalRAMSize", "totalRAMUsed"),
    "volumes": ("maxTotalVolumes", "totalVolumesUsed"),
    "GB of volumes": ("maxTotalVolumeGigabytes", "totalGigabytesUsed"),
}
_NEUTRON: dict[str, Collection[Described]] = {
    "floating IPs": replies.FLOATING_IPS,
    "routers": replies.ROUTERS,
    "networks": replies.NETWORKS,
    "ports": replies.PORTS,
    "security groups": replies.SECURITY_GROUPS,
}


def _free(api: Api) -> dict[str, int]:
    """Returns what is left of each quota that has a limit, and that this user may ask about."""
    quotas: dict[str, tuple[int, int]] = {}
    for service in ("compute", "block_storage"):
        with contextlib.suppress(CloudError, KeyError):
            told = api.get(service, "/limits", "limits")["absolute"]
            quotas |= {name: (told[a], told[b]) for name, (a, b) in _LIMITS.items() if a in told}
    with contextlib.suppress(CloudError, KeyError):
        told = api.get("network", f"/quotas/{api.scope.project}/details", "quota")
        rows = {name: told[kind.key.removesuffix("s")] for name, kind in _NEUTRON.items()}
        quotas |= {name: (row["limit"], row["used"]) for name, row in rows.items()}
    return {name: max(limit - used, 0) for name, (limit, used) in quotas.items() if limit >= 0}


def _server(flavor: Size) -> dict[str, int]:
    return {"servers": 1, "cores": flavor["vcpus"], "MB of memory": flavor["ram"]}


def _volumes(rental: Rental, survey: Survey, needed: Counter[str]) -> None:
    for choice in map(survey.volume, filter(None, volume_wishes(rental))):
        needed["volumes"] += not choice.existing
        present_gb = choice.existing["size"] if choice.existing else 0
        needed["GB of volumes"] += choice.size_gb - present_gb


def _gateway(rental: Rental, survey: Survey) -> set[str]:
    """Checks the node's networks, and returns the external one that it needs a router to."""
    machine = rental.machine_as(OpenStackMachine)
    outside = machine.external_network
    if isinstance(machine.public_ip, str):
        survey.floating_ip(machine.public_ip)
    elif machine.public_ip:
        survey.pool(outside)
    if machine.network:
        survey.catalog.network(machine.network)
        return set()
    return {found["id"]} if (found := survey.external_network(outside)) else set()


def validate(
    rentals: list[Rental], stack_token: str, servers: list[Instance], survey: Survey
) -> None:
    needed, gateways = Counter[str](), set[str]()
    for rental in rentals:
        token = rental.token_in(stack_token)
        present = [server for server in servers if server.carries(token)]
        with blaming(rental.group):
            if not any(server.mark == (token, rental.shape_id) for server in present):
                flavor = survey.catalog.flavor(rental.machine_as(OpenStackMachine).flavor)
                needed.update(_server(flavor))
                for server in present:  # it is deleted first
                    needed.subtract(_server(details(server)["flavor"]))
            _volumes(rental, survey, needed)
            gateways |= _gateway(rental, survey)
    wanted = {
        "floating IPs": sum(
            rental.machine_as(OpenStackMachine).public_ip is True for rental in rentals
        ),
        "routers": len(gateways),
        "networks": len(gateways),
        "ports": len(rentals),
        "security groups": len({rental.group for rental in rentals}),
    }
    needed.update({name: n - len(survey.ours(_NEUTRON[name])) for name, n in wanted.items()})
    free = _free(survey.api) if +needed else {}
    if short := [name for name, count in needed.items() if count > free.get(name, count)]:
        said = ", ".join(f"{name}: {needed[name]} more needed, {free[name]} free" for name in short)
        raise QuotaSpent(f"the OpenStack project's quota is spent ({said}); {MORE_QUOTA}")
