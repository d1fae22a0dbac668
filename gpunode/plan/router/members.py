"""Describes, for a router on a node, the groups that it scales or whose budgets it follows.

Nothing here follows a node's parking or its present address, so a wake is no change to Pulumi.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpunode.common.params.pools import Member, Pool
from gpunode.common.scaling.spending import FREE, Prices
from gpunode.plan.nodes import NodePlan


class Known(NamedTuple):
    """Holds what only a node's resources know of it."""

    login: Mapping[str, object] | None = None
    machine: Mapping[str, object] | None = None  # a handle, if one is rented
    prices: Prices | None = None
    pending: Sequence[str] = ()  # the names of steps


def _obstacle(node: NodePlan, known: Known) -> str | None:
    if node.parking.is_wanted:
        return "the stack file has state: parked"
    if node.rental and not known.machine:
        return "it has no machine until the next pulumi up"
    if node.is_routed and not known.login:
        return "the router has no way in to it until a pulumi up has set it up"
    if known.pending:
        return f"it has changes that wait for a pulumi up: {', '.join(known.pending)}"
    return None


def member(node: NodePlan, known: Known) -> Member:
    assert node.router_port
    found: Member = {
        "node": node.name,
        "first_name": node.first_name,
        "port": node.router_port,
        "budget": node.parking.budget,
        "prices": known.prices or FREE,
        "boot_seconds": node.timeouts.boot,
    }
    if known.login:
        found["login"] = known.login
    if known.machine and node.scale:  # the router gets a credential only for what it may start
        found["machine"] = known.machine
    if obstacle := _obstacle(node, known):
        found["obstacle"] = obstacle
    return found


def pools(nodes: Iterable[NodePlan], known: Mapping[str, Known]) -> list[Pool]:
    """`nodes` are in the plan's order, in which a cluster's head is its first."""
    found: dict[str, Pool] = {}
    for node in (node for node in nodes if node.router_port):
        empty = Pool(group=node.group, scale=node.scale, is_cluster=bool(node.cluster), members=[])
        found.setdefault(node.group, empty)["members"].append(member(node, known[node.name]))
    return list(found.values())
