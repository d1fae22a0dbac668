"""Holds an edited stack file against the machines that run, before anything is touched.

An edit that a machine already satisfies keeps it. One that would delete its disk needs permission.
"""

import contextlib
import dataclasses
from typing import Literal, TypedDict

from gpunode.clouds import Connect
from gpunode.clouds.errors import CloudError, InvalidRequest, blaming
from gpunode.clouds.lifecycle import removal
from gpunode.plan import losses
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.nodes import NodePlan
from gpunode.spec.loading.problems import Problems
from gpunode.spec.providers.rented import KeyValue
from gpunode.state.parking import Parking
from gpunode.state.past import PastNode
from gpunode.state.rental import Rental, VolumePlan


class _Continuation(TypedDict, total=False):
    """The fields of a rental that depend on the machine that the node already has."""

    is_disposable: bool
    used: list[str]
    guarded: list[str]
    kept_shape_id: str | None
    boot_volume: VolumePlan
    parking: Parking


def _written(rental: Rental) -> dict[str, KeyValue]:
    """Returns the keys whose change means another machine."""
    volume = {"volume": rental.volume.name} if rental.volume else {}
    return {**rental.place, **rental.shape, **volume}


def _edited_keys(before: Rental, rental: Rental) -> set[str]:
    if before.provider != rental.provider:
        return {"provider"}
    old, new = _written(before), _written(rental)
    return {
        key
        for key in old.keys() | new.keys()
        if old.get(key) != new.get(key)
        and not rental.machine.still_suits(key, old.get(key), new.get(key))
    }


def unmet_keys(old: PastNode, before: Rental, rental: Rental, connect: Connect) -> set[str]:
    """Returns the edited keys that the machine fails: all, if its cloud cannot be asked."""
    keys = _edited_keys(before, rental)
    if not keys - {"provider", "volume"}:
        return keys
    try:
        with blaming(rental.group):
            cloud = connect(rental.provider, rental.place)
            cloud.expect_account(old.account)
            instance = removal.look_up(cloud, old.instance, 60) if old.instance else None
            usual = cloud.user(instance) if instance else None
            if (before.machine.login_user or usual) == (rental.machine.login_user or usual):
                keys.discard("user")
            return keys - cloud.satisfied_keys(instance, before, rental)
    except InvalidRequest:
        raise
    except CloudError:
        return keys


def state_of(old: PastNode, connect: Connect) -> Literal["running", "parked", "gone", "unknown"]:
    """Asks the cloud about a node's machine."""
    assert old.rental
    with contextlib.suppress(CloudError):
        cloud = connect(old.rental.provider, old.rental.place)
        if old.instance and (instance := removal.look_up(cloud, old.instance, 60)):
            return "parked" if instance.is_parked else "running"
        cloud.expect_account(old.account)
        return "gone"
    return "unknown"


def _may_hold_data(old: PastNode) -> bool:
    """Says whether any step has written to the node's disk, as far as the state tells."""
    assert old.rental
    if old.rental.machine.disks_outlive_machines():  # so those of its former machines count
        return bool(old.used)
    return old.instance in old.used


def has_lasting_disk(old: PastNode, connect: Connect) -> bool:
    """Says whether the node has a disk of its own that outlives its machines.

    That counts as data whatever the steps say, since an `up` without a machine resets those.
    """
    assert old.rental
    if not old.rental.machine.LASTING_FOLDER:
        return False
    with contextlib.suppress(CloudError):
        cloud = connect(old.rental.provider, old.rental.place)
        return bool(cloud.lasting_disk(old.rental, old.token))
    return True


def would_lose(old: PastNode, keys: set[str], connect: Connect) -> set[str]:
    """Returns those of the changed keys that would delete a disk with data."""
    if not (old.rental and keys):
        return set()
    if boot := old.rental.boot_volume:
        is_safe = boot.keep or not _may_hold_data(old)
        return set() if is_safe else keys & old.rental.machine.BOOT_VOLUME_KEYS
    if _may_hold_data(old) and state_of(old, connect) != "gone":
        return keys
    # Such a disk goes with the node's Claim, which only another cloud or place replaces.
    moving = keys & {"provider", *old.rental.machine.PLACE}
    return moving if moving and has_lasting_disk(old, connect) else set()


def _needs_a_full_resume(old: PastNode, rental: Rental) -> bool:
    """Says whether a pool's node is resumed by its Machine, and not by the first step with work.

    Only the Machine starts a first watchdog at once, and only it can rent another machine.
    """
    if not rental.parking.intent.on_demand:
        return False
    return old.instance not in old.guarded or (old.is_pending and rental.replaces_if_taken)


def _continued(node: NodePlan, connect: Connect, problems: Problems) -> NodePlan:
    old, rental = node.past, node.rental
    if not (old and (before := old.rental)):
        return node
    keys = unmet_keys(old, before, rental, connect) if rental else {"provider"}
    if not (rental and rental.is_disposable) and (lost := would_lose(old, keys, connect)):
        losses.refuse_loss(node, old, lost, problems)
    if not rental:
        return node
    found: _Continuation = {"is_disposable": rental.is_disposable or not _may_hold_data(old)}
    if "provider" not in keys:
        found |= {"used": sorted(old.used), "guarded": sorted(old.guarded)}
    if not keys:
        is_edited = _written(before) != _written(rental)
        found["kept_shape_id"] = before.shape_id if is_edited else before.kept_shape_id
    if before.boot_volume and rental.boot_volume and not keys & rental.machine.BOOT_VOLUME_KEYS:
        found["boot_volume"] = rental.boot_volume.model_copy(
            update={"name": before.boot_volume.name}
        )
    if not (
        rental.parking.intent.may_rent or rental.parking.is_wanted
    ):  # `resume` names other nodes
        state = state_of(old, connect)
        if state == "running":
            intent = dataclasses.replace(rental.parking.intent, may_rent=True)
            found["parking"] = rental.parking.with_intent(intent)
        elif keys and state != "gone":
            fix = "run pulumi up, which applies it"
            problems.add(["groups", node.group], f"this edit replaces the parked {old.name}; {fix}")
    elif _needs_a_full_resume(old, rental):
        intent = dataclasses.replace(rental.parking.intent, wakes=True)
        found["parking"] = rental.parking.with_intent(intent)
    return dataclasses.replace(node, rental=rental.model_copy(update=found))


def continued(plan: FleetPlan, connect: Connect) -> FleetPlan:
    """Returns the plan with what it keeps of the running machines, or refuses an unasked loss."""
    problems = Problems()

    def any_entry(node: NodePlan) -> NodePlan:
        return _continued(node, connect, Problems())  # its list was judged as a whole

    nodes = [
        node.with_each_entry(any_entry)
        if node.round and node.round.candidates
        else _continued(node, connect, problems)
        for node in plan.nodes
    ]
    for old in losses.leaving_nodes(nodes, plan.past):
        volume = old.rental and old.rental.volume
        if (volume and not volume.keep and old.used) or would_lose(old, {"provider"}, connect):
            losses.refuse_unasked_removal(old, nodes, plan.past, problems)
    problems.raise_if_any()
    return dataclasses.replace(plan, nodes=nodes)
