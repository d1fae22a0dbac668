"""Finds out whether a node runs now, and at which address.

A router, a watchdog and `gpunode resume` park and start nodes without a word to Pulumi.
"""

import contextlib
from collections.abc import Mapping

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared import cloud
from dynamic_providers._shared.run_state import Sight, Spot, this_run
from gpunode.clouds import pace
from gpunode.clouds.base import Instance
from gpunode.clouds.lifecycle import removal
from gpunode.common.errors import GpunodeError
from gpunode.remote.errors import NoLogin
from gpunode.spec.addresses import moved
from gpunode.spec.providers import registry
from gpunode.state.login import Connection
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.step import InCloud


def cloud_of(spot: Spot) -> InCloud | None:
    """Says where a rented node's machine is. Most steps of release 0.1.0 name only the cloud."""
    if place := spot.context.get("cloud"):
        return place
    provider = spot.machine.partition(":")[0]
    is_ours = spot.login.is_rented and provider in registry.CLOUDS
    return {"provider": provider, "place": {}} if is_ours else None


def _address(spot: Spot, instance: Instance) -> str:
    stored, route, places = spot.login.address, spot.context.get("route"), instance.addresses
    if route == "" or not places:
        return stored
    if route in places:
        return moved(stored, places[route])
    known = [moved(stored, place) for place in places.values()]
    return stored if stored in known else known[0]


def _in_its_cloud(spot: Spot, where: InCloud, oldest: float) -> Sight:
    instance = None
    with contextlib.suppress(GpunodeError):  # its Machine says why the cloud cannot be asked
        instance = removal.look_up(cloud.of(where), MachineId(spot.machine).instance, oldest)
    if not instance:
        return Sight("unknown", spot.login.address)
    if instance.state == "running":
        return Sight("running", _address(spot, instance))
    return Sight("parked" if instance.is_parked else "changing", spot.login.address)


def _on_the_host(spot: Spot) -> Sight:
    from gpunode.remote import pool  # late, like all that needs paramiko

    with contextlib.suppress(GpunodeError):
        if isinstance(spot.login, Connection):
            is_parked = pool.client(spot.login, retry=False).is_parked()
            return Sight("parked" if is_parked else "running", spot.login.address)
    return Sight("unknown", spot.login.address)


def look(spot: Spot, oldest: float = 0) -> Sight:
    """Asks the node's cloud, or else the host itself. It never fails."""
    where = cloud_of(spot)
    return _in_its_cloud(spot, where, oldest) if where else _on_the_host(spot)


def at_refresh(spot: Spot) -> Sight:
    """Finds a rented node in a list that all resources share, and leaves any other unknown."""
    where = cloud_of(spot)
    if not where:
        return Sight("unknown", spot.login.address)
    return _in_its_cloud(spot, where, 3 * pace.POLL_SECONDS)


def present(spot: Spot) -> Sight:
    """Returns where this run has found the node running, and looks if it has not."""
    known = this_run().running.get(spot.machine)
    return Sight("running", known) if known else look(spot)


def is_steady(spot: Spot) -> bool:
    """Says whether the node's services should all be up, so that one which is down has drifted."""
    from gpunode.remote import pool

    if cloud_of(spot) and look(spot).state in ("parked", "changing"):
        return False
    with contextlib.suppress(NoLogin):
        if isinstance(spot.login, Connection):
            return pool.client(spot.login, retry=False).phase() == "running"
    return True


def without_address(login: Mapping[str, object], context: Mapping[str, object]) -> object:
    """Drops the address from a login if the cloud may give the machine another at any start."""
    if is_unknown(login) or not context.get("route"):
        return login
    return {key: value for key, value in login.items() if key != "address"}
