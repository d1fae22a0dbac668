"""Says why a node is parked and what wakes it, as far as that is known without waking it."""

from collections.abc import Mapping

from gpunode.common.scaling.pauses import ALL_NODES
from gpunode.control.nodes.routing import Routing
from gpunode.control.state import Node

_RESUME = "gpunode resume wakes it"
UNEXPLAINED = f"its cloud has stopped it, or gpunode park has from another machine; {_RESUME}"


def _in_a_pool(node: Node, paused: Mapping[str, str], routing: Routing | None) -> str:
    if node.pending:
        return f"it waits for {', '.join(node.pending)}; pulumi up applies that, and wakes it"
    if not routing or routing.problem:
        return f"no router answers that could wake it; {_RESUME}"
    if (role := routing.role_of(node.name)) and role["doing"]:
        return role["doing"]
    if reason := paused.get(ALL_NODES):
        return f"the router is paused, since {reason}"
    return "its pool does not need it now; the router wakes it when it does"


def why(
    node: Node, spent: str | None, paused: Mapping[str, str], routing: Routing | None
) -> str | None:
    """Returns None if nothing that is known here asks for the node to be parked."""
    if node.parking.is_wanted:
        return "the stack file parks it; write state: running, and run pulumi up"
    is_by_hand = node.first_name in paused
    if spent:
        waker = "the router may wake it" if node.is_pooled and not is_by_hand else _RESUME
        return f"{spent}; after that, {waker}"
    if is_by_hand:
        return f"gpunode park has parked it; {_RESUME}"
    if node.is_pooled:
        return _in_a_pool(node, paused, routing)
    if node.parking.is_planned:
        limits = ", ".join([*node.parking.limits, *node.parking.budget])
        return f"it parks itself by its limits ({limits}); {_RESUME}"
    # Nothing but gpunode parks a host of your own.
    return None if node.claim else f"gpunode park has parked it; {_RESUME}"
