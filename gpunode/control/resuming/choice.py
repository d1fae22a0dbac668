"""Decides, before anything is started, how each node comes back and whether it may."""

import functools
import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpunode.clouds import operator_address
from gpunode.clouds.pricing import budget
from gpunode.common.errors import GpunodeError
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.parallel import for_each
from gpunode.control.parking import with_clusters
from gpunode.control.state import Node, State
from gpunode.remote import pool
from gpunode.spec.addresses import SELF
from gpunode.spec.loading.load import look_up, read_stack
from gpunode.spec.loading.problems import Problems
from gpunode.spec.stack import Stack
from gpunode.state.resources.machine import rental_of


@dataclass
class Outcome:
    """Says, by node, why it is left to a `pulumi up`, or why it has failed. Each is a clause."""

    for_up: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class Choice(Outcome):
    clusters: list[list[Node]] = field(default_factory=list)  # to wake; most are of one node
    parked: set[str] = field(default_factory=set)  # the others run already
    prices: dict[str, float] = field(default_factory=dict)  # in dollars an hour, once they run


def _stack_file(machines: Machines) -> Stack | None:
    """Returns the valid parts of the stack file. Only what restricts a resume is taken from it."""
    try:
        return read_stack(machines.keys(), (), Problems())
    except (GpunodeError, ValueError):
        return None


def _not_held(state: State, names: Sequence[str], written: Stack | None) -> list[Node]:
    nodes, groups = with_clusters(state, names), written.groups if written else {}
    in_the_file = {name for name, group in groups.items() if group.state == "parked"}
    held = sorted({n.group for n in nodes if n.parking.is_wanted or n.group in in_the_file})
    free = [node for node in nodes if node.group not in held]
    if held and (names or not free):
        fix = "write running, and run pulumi up"
        raise GpunodeError(f"gpunode:groups.{held[0]}.state is parked; {fix}")
    return free


def _state_of(node: Node, machines: Machines) -> str:
    if node.claim:
        return machines.power(node).look().state if node.instance else "gone"
    return "running" if node.login and not pool.client(node.connection).is_parked() else "parked"


def _has_revoked_keys(state: State, node: Node) -> bool:
    """Finds a key that an `up` has revoked before it failed, without getting to this node."""
    given = node.base_step["secrets"].get("api_keys", {}) if node.base_step else {}
    return not {*given.values()} <= {*state.api_keys.values(), state.router_key}


def _why_up(state: State, node: Node, now: str) -> str | None:
    if now == "gone":
        return "its machine is gone" if node.instance else "it has no machine"
    if not (node.host and node.planned):
        return "it is not set up"
    if pending := node.pending:
        return f"it has pending steps ({', '.join(pending)})"
    if _has_revoked_keys(state, node):
        return "it still holds a revoked key"
    return node.parking.loss if now != "running" and node.parking.loss else None


def _own_address(written: Stack | None) -> str | None:
    """Returns the operator's address if the firewalls follow it, and it can be looked up."""
    try:
        return operator_address.look_up() if written and SELF in written.allow_from else None
    except GpunodeError:
        return None


def _shuts_us_out(node: Node, own_address: Callable[[], str | None]) -> bool:
    if not (node.claim and rental_of(node.claim).has_firewall and node.allow_from):
        return False
    if not (network := own_address()):
        return False
    address = ipaddress.ip_network(network).network_address
    return not any(address in ipaddress.ip_network(one, strict=False) for one in node.allow_from)


def _cap(machines: Machines, written: Stack | None) -> float | None:
    """Returns the stack file's cap, or that of the last `up` if the file's cannot be read."""
    if written and (written.max_usd_per_hour or not look_up(machines.keys(), "max_usd_per_hour")):
        return written.max_usd_per_hour
    rentals = (rental_of(node.claim) for node in machines.state.nodes.values() if node.claim)
    return min(filter(None, (rental.stack_cap for rental in rentals)), default=None)


def _price(machines: Machines, choice: Choice, cap: float | None) -> None:
    """Prices the nodes that are to start, and holds the whole stack against its cap."""
    starting = {node.name for one in choice.clusters for node in one} & choice.parked
    nodes = [n for n in machines.state.nodes.values() if n.name in starting or (cap and starting)]
    found = for_each(lambda node: machines.price(node, node.name in starting), nodes)
    choice.prices = {n.name: p for n, p in zip(nodes, found, strict=True) if n.name in starting}
    if any(choice.prices.values()):
        budget.expect_within_stack_cap(sum(found), cap)


def choose(machines: Machines, names: Sequence[str]) -> Choice:
    """Sorts the named nodes, or all. It fails for `state: parked` and for the stack's price cap."""
    state, written, choice = machines.state, _stack_file(machines), Choice()
    nodes, own_address = (
        _not_held(state, names, written),
        functools.cache(lambda: _own_address(written)),
    )

    def look(node: Node) -> str:
        try:
            return _state_of(node, machines)
        except GpunodeError as error:
            choice.failures[node.name] = error.message
            return "unknown"

    now = dict(zip((node.name for node in nodes), for_each(look, nodes), strict=True))
    choice.parked = {name for name in now if now[name] not in ("running", "unknown")}
    spent = budgets.refusal(state, [node for node in nodes if node.name in choice.parked])
    for cluster in state.clusters(nodes):
        reasons = (_why_up(state, node, now[node.name]) for node in cluster)
        parked = (node for node in cluster if node.name in choice.parked)
        if any(node.name in choice.failures for node in cluster):
            continue
        if why := next(filter(None, reasons), None):  # first, since that may raise a budget
            choice.for_up |= {node.name: why for node in cluster}
        elif refused := {node.name: spent[node.name] for node in cluster if node.name in spent}:
            choice.failures |= refused
        elif any(_shuts_us_out(node, own_address) for node in parked):
            why = "its firewall does not admit your present address"
            choice.for_up |= {node.name: why for node in cluster}
        else:
            choice.clusters.append(cluster)
    _price(machines, choice, _cap(machines, written))
    return choice
