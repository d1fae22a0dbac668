"""`gpunode park` parks nodes now, and asks first where that would wipe a disk."""

from typing import TYPE_CHECKING

from gpunode.cli.options import Nodes, Stack, Yes, read_state

if TYPE_CHECKING:
    from gpunode.control.state import Node

_PAUSED = " The router does not wake it until gpunode resume."
_WAY_BACK = {
    "edit": "",
    "resume": " gpunode resume brings it back.",
    "up": " gpunode resume or pulumi up brings it back.",
}


def command(nodes: Nodes = None, yes: Yes = False, stack: Stack = None) -> None:
    """Let running answers finish, then give up the nodes' GPUs. Their models are kept."""
    from gpunode.cli import terminal
    from gpunode.cli.printer import Printer
    from gpunode.control import parking, present
    from gpunode.control.machines import Machines

    state = read_state(stack)
    chosen = parking.with_clusters(state, nodes or [])
    asked = [*chosen, *(parking.router_homes(state) if any(n.is_pooled for n in chosen) else ())]
    state = present.look(state, [node for node in asked if node.claim])
    chosen = [state.nodes[node.name] for node in chosen]
    if (losses := [f"{n.name}: {n.parking.loss}" for n in chosen if n.parking.loss]) and not yes:
        print("\n".join(losses))
        terminal.confirm("Park all the same?")
    parking.park(Machines(state, Printer), chosen, _print)


def _print(node: "Node", outcome: str) -> None:
    is_paused = node.is_pooled and not node.parking.is_wanted
    then = _PAUSED if is_paused else _WAY_BACK[node.parking.way_back]
    print(f"{node.name}: {outcome}.{then}\n", end="", flush=True)
