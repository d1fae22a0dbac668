"""Starts a parked node of a pool for the resource that has work to do there.

Only a resource's own diff knows whether it has: a new key, another node's address and drift all
count. So the Machine, which comes first, leaves such a node alone.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from dynamic_providers._shared import spending, stack_config
from dynamic_providers._shared.parked import presence
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import Refusal, Spot, this_run
from gpunode.clouds.lifecycle.power import Handle, Power
from gpunode.common.errors import GpunodeError
from gpunode.spec.addresses import moved
from gpunode.state.login import NEW_MACHINE_SECONDS, Connection
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.base import Inputs

NEEDS_A_REFRESH = "the node is parked; run pulumi up with a refresh"


def for_budget(reason: str) -> Refusal:
    return Refusal(f"it is not started, since {reason}", is_by_budget=True)


def refuse(node: str, refusal: Refusal, row: ResourceLog) -> None:
    """Says that the node stays parked. Its steps learn the reason from here."""
    this_run().refusals[node] = refusal
    row.warn_untitled(f"{node}: {refusal.text}")


def failure(node: str, is_new_change: bool) -> str | None:
    """Says why a change that has to wait fails this `up`, if it does.

    A budget may stay spent for weeks, and a failed `up` deletes nothing. So it fails only one.
    """
    refusal = this_run().refusals.get(node)
    return refusal.text if refusal and (is_new_change or not refusal.is_by_budget) else None


def announce(node: str, props: Inputs) -> None:
    """Says once, and so also in a preview, that a change will start a parked node."""
    if this_run().to_announce.pop(node, False):
        ResourceLog(props).tell(f"{node}: it is parked, and is started to apply a change")


def _power(spot: Spot) -> Power:
    context = spot.context
    handle: Handle = {
        "provider": context["cloud"]["provider"],
        "place": context["cloud"]["place"],
        "instance": MachineId(spot.machine).instance,
        "route": context["route"],
        "keeps_address": context["pool"]["keeps_address"],
        "boot_seconds": context["pool"]["boot_seconds"],
    }
    if not context["route"]:
        handle["address"] = spot.login.address.rpartition("@")[2]
    return Power(handle, stack_config.credential)


def _start(spot: Spot, row: ResourceLog) -> str:
    """Returns the node's address once it takes a login there."""
    from gpunode.remote import pool  # late, like all that needs paramiko

    login = spot.login
    if not presence.cloud_of(spot):
        assert isinstance(login, Connection)  # or it could not have been found parked
        pool.client(login).wake()
        return login.address
    if (place := _power(spot).start(row).place) and spot.context["route"]:
        login = login.model_copy(update={"address": moved(login.address, place)})
    patience = spot.context.get("ssh") or NEW_MACHINE_SECONDS
    pool.retry_ssh(lambda: pool.link(login), login, patience, row.progress)
    return login.address


def _park_again(spot: Spot, row: ResourceLog) -> None:
    if not presence.cloud_of(spot):
        return  # it bills nothing
    try:
        _power(spot).park(row)
    except GpunodeError as error:
        row.warn_untitled(f"{spot.node}: it bills until its limits park it: {error}")


def _start_all(spots: list[Spot], props: Inputs) -> Refusal | None:
    """Starts all or none, since a part of a cluster serves nobody."""
    row = ResourceLog(props)

    def said(spot: Spot, text: str) -> str:
        return f"{text} ({spot.node})" if spot.context["pool"]["cluster"] else text

    for spot in spots:
        pooled = spot.context["pool"]
        if reason := spending.refusal(props, pooled["first_name"], pooled["budget"]):
            return for_budget(said(spot, reason))
    with ThreadPoolExecutor(len(spots)) as threads:
        starts = [(spot, threads.submit(_start, spot, row)) for spot in spots]
    addresses: dict[str, str] = {}
    for spot, start in starts:
        try:
            addresses[spot.machine] = start.result()
        except GpunodeError as error:
            with ThreadPoolExecutor(len(spots)) as threads:
                list(threads.map(lambda one: _park_again(one, row), spots))
            text = f"it cannot be started now: {said(spot, error.message)}"
            return Refusal(text, is_by_budget=False)
    this_run().running.update(addresses)
    return None


def _wake(spots: Iterable[Spot], props: Inputs) -> None:
    run, down = this_run(), []
    for spot in spots:
        if spot.machine in run.running or spot.node in run.refusals:
            continue
        if (seen := presence.look(spot)).state == "running":
            run.running[spot.machine] = seen.address
        elif seen.state != "unknown":
            down.append(spot)
    if down and (refusal := _start_all(down, props)):
        for spot in down:
            refuse(spot.node, refusal, ResourceLog(props))


def reach(spots: list[Spot], props: Inputs) -> dict[str, str] | None:
    """Returns the nodes' present addresses by node, or None if one of them stays parked.

    The first spot is that of the resource with these properties, and the others are its workers.
    """
    run, context = this_run(), spots[0].context
    if context.get("on_demand"):
        cluster = context["pool"]["cluster"]
        with run.waking.setdefault(cluster or spots[0].machine, threading.Lock()):
            mates = run.clusters.get(cluster, {}) | {spot.node: spot for spot in spots}
            _wake(mates.values(), props)
    addresses = {}
    for spot in spots:
        if spot.node in run.refusals:
            run.refusals.setdefault(spots[0].node, run.refusals[spot.node])
            return None
        seen = presence.present(spot)
        if seen.state == "parked" and context.get("wakes", True):
            raise GpunodeError(NEEDS_A_REFRESH)
        if seen.state == "parked":
            return None
        if seen.state == "running":
            run.running[spot.machine] = seen.address
        addresses[spot.node] = seen.address
    return addresses
