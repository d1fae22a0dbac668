"""Parks nodes at once, and keeps the router from waking them."""

import contextlib
from collections.abc import Callable, Sequence

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling.pauses import Pause
from gpunode.control import pausing, present
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.parallel import for_each
from gpunode.control.state import Node, State
from gpunode.remote import pool


def with_clusters(state: State, names: Sequence[str]) -> list[Node]:
    """Returns the named nodes with the rest of their clusters, which work only as a whole."""
    chosen = {one.name for node in state.select(names) for one in state.cluster_of(node)}
    return [node for name, node in state.nodes.items() if name in chosen]


def router_homes(state: State) -> list[Node]:
    """Returns the running nodes that have a router. While it moves, there are two."""
    homes = (node for node in state.nodes.values() if node.router_step and node.login)
    return [node for node in homes if not (node.claim and node.phase.is_parked)]


def tell_routers(machines: Machines, given: Sequence[Pause], is_pooled: bool) -> None:
    """Sets or lifts pauses here, and for a pool on the router's node, unless that is dead."""
    pausing.in_folder(machines.state.usage_folder())(given)
    for home in router_homes(machines.state) if is_pooled else ():
        try:
            pausing.on_node(home.connection)(given)
        except GpunodeError as error:
            machines.report(home.name).warn(f"its router could not be told: {error}")


def _drain(machines: Machines, node: Node) -> None:
    """Lets the running answers finish. A node that does not answer is parked all the same."""
    if not node.login or (node.claim and node.phase.is_parked):
        return
    report, is_told = machines.report(node.name), False

    def show(stream: str, text: str) -> None:
        nonlocal is_told
        if stream == "warning":
            report.warn(text)
        elif not is_told:
            is_told = True
            report.note(text)

    with contextlib.suppress(GpunodeError):
        client = pool.client(node.connection)
        if node.is_pooled:
            client.set_held(True)  # for the routers on other machines
        client.drain(show)


def park(machines: Machines, nodes: Sequence[Node], on_parked: Callable[[Node, str], None]) -> None:
    """Parks all that can be parked, and then fails if any could not.

    `on_parked` gets each node as soon as it is done, with a clause on what became of it.
    """
    state = machines.state

    def one(node: Node) -> str | None:
        try:
            outcome = machines.park(node)
        except GpunodeError as error:
            return f"{node.name} is not parked: {error}"
        present.note_move(state, node)
        on_parked(node, outcome)
        return None

    def together(cluster: Sequence[Node]) -> list[str | None]:
        for_each(lambda node: _drain(machines, node), cluster)  # a head needs its workers for that
        return for_each(one, cluster)

    by_hand = [pausing.by_hand(node.first_name, node.is_pooled) for node in nodes]
    try:
        tell_routers(machines, by_hand, any(node.is_pooled for node in nodes))
    except GpunodeError as error:  # nothing may keep a node billing
        machines.report("the router").warn(f"it could not be paused: {error}")
    budgets.witness(state, nodes)
    results = for_each(together, state.clusters(nodes))
    budgets.witness(state, nodes)
    if failures := [failure for its in results for failure in its if failure]:
        raise GpunodeError("\n".join(failures))
