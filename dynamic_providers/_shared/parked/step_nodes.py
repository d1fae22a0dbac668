"""Finds the nodes of a step as they are now: its own, and those of a cluster's workers."""

from collections.abc import Mapping
from typing import TypeVar, cast

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared.parked import presence, waking
from dynamic_providers._shared.run_state import Spot, this_run
from gpunode.common.errors import GpunodeError
from gpunode.state.login import Connection
from gpunode.state.resources.base import Dump, load
from gpunode.state.resources.step import (
    NodeContext,
    StepInputs,
    is_cluster,
    machine_of,
    workers_of,
)

Props = TypeVar("Props", bound=StepInputs)


def spots(props: StepInputs) -> list[Spot]:
    """Returns the step's node and then its workers, but none that has never had a machine."""
    nodes = [(props["node"], machine_of(props), props["connection"])]
    for node, worker in workers_of(props).items():
        nodes.append((node, machine_of(worker), props["worker_connections"][node]))
    context = cast(NodeContext, props["context"])
    return [
        Spot(node, machine.name, load(Connection, stored), context)
        for node, machine, stored in nodes
        if stored
    ]


def at(props: Props, addresses: Mapping[str, str]) -> Props:
    """Returns the step with other addresses for some of its nodes."""

    def moved(node: str, stored: Dump[Connection]) -> object:
        return {**stored, "address": addresses[node]} if node in addresses else stored

    changed = {"connection": moved(props["node"], props["connection"])}
    if is_cluster(props):
        workers = cast(StepInputs, props)["worker_connections"].items()
        changed["worker_connections"] = {node: moved(node, one) for node, one in workers}
    return cast(Props, {**props, **changed})


def followed(props: Props) -> Props:
    return at(props, {spot.node: presence.present(spot).address for spot in spots(props)})


def reached(news: StepInputs) -> StepInputs | None:
    """Returns the step with its nodes' present addresses, or None if it has to wait for them."""
    if news.get("parked") or len(found := spots(news)) <= len(workers_of(news)):
        return None
    addresses = waking.reach(found, news)
    return None if addresses is None else at(news, addresses)


def other_connections(olds: StepInputs, news: StepInputs) -> list[str]:
    """Names the connections that differ in more than an address which the cloud has changed."""

    def lasting(stored: Mapping[str, object]) -> object:
        return presence.without_address(stored, news["context"])

    changed = []
    # These are unknown whenever the Host is updated. `machine` says if that means another one.
    if not is_unknown(own := news["connection"]) and lasting(olds["connection"]) != lasting(own):
        changed.append("connection")
    if not is_unknown(news.get("worker_connections")):
        before, after = (
            {node: lasting(one) for node, one in props.get("worker_connections", {}).items()}
            for props in (olds, news)
        )
        changed += ["worker_connections"] if before != after else []
    return changed


def is_left_for_the_resume(olds: StepInputs) -> bool:
    """Says whether the rented node of a step that leaves is parked."""
    run, node = this_run(), olds["node"]
    if node in run.left_parked:
        return True
    is_parked = presence.present(spots(olds)[0]).state == "parked"
    if is_parked and node in run.stored_steps:  # it stays, and its Host has recorded nothing
        raise GpunodeError(waking.NEEDS_A_REFRESH)
    return is_parked
