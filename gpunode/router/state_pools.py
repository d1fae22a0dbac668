"""Describes the groups that have `scale` or a budget, for a router on the operator's machine."""

from collections.abc import Mapping

from gpunode.clouds.lifecycle import power
from gpunode.common.params.pools import Member, Pool, Scale
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.control.state import Node, State
from gpunode.plan.steps import kinds
from gpunode.state.login import Login
from gpunode.state.resources.step import workers_of

# The rest of a login may change while the way to the node stays, which must not be opened anew.
_WAY_IN = Login.model_fields.keys() - {"is_new", "sudo", "sudo_password"}


def way_in(login: Login) -> Mapping[str, object]:
    return login.model_dump(include=_WAY_IN, exclude_defaults=True)


def _port(node: Node) -> int:
    step = node.limits_step
    return kinds.LIMITS.params_of(step).get("router_port", 0) if step else 0


def _obstacle(node: Node, router_key: str) -> str:
    if node.parking.is_wanted:
        return "the stack file says state: parked"
    if not (node.login and _port(node)) or (node.claim and not node.instance):
        return "it is not set up; run pulumi up"
    keys = node.base_step["secrets"].get("api_keys", {}) if node.base_step else {}
    is_pending = node.pending or keys.get(ROUTER_CLIENT) != router_key
    return "it has pending steps; run pulumi up" if is_pending else ""


def _member(node: Node, router_key: str) -> Member:
    member: Member = {
        "node": node.name,
        "first_name": node.first_name,
        "port": _port(node) if node.login else 0,
        "budget": node.parking.budget,
        "prices": node.prices,
        "boot_seconds": node.host["context"]["boot"] if node.host else 0,
    }
    if node.login and not node.login.local_folder:
        member["login"] = way_in(node.login)
    if node.machine and node.instance:
        member["machine"] = power.handle_of(node.machine)
    if obstacle := _obstacle(node, router_key):
        member["obstacle"] = obstacle
    return member


def _is_a_head(node: Node) -> bool:
    return any(map(workers_of, node.steps.values()))


def _plain_scale(node: Node) -> Scale | None:
    """Keeps a pool waking while an `up` renames or ends it, and after that `up` has failed."""
    if not (node.parking.is_scaled and (idle := node.parking.idle)):
        return None
    return {"min": 0, "target": 4, "up_after": 60, "down_after": idle / 2, "schedule": []}


def of(state: State) -> list[Pool]:
    scales = (state.router and state.router.get("scales")) or {}
    groups: dict[str, list[Node]] = {}
    for node in state.nodes.values():
        if node.parking.is_scaled or node.parking.budget:
            groups.setdefault(node.group, []).append(node)
    return [
        {
            "group": group,
            "scale": scales.get(group) or _plain_scale(nodes[0]),
            "is_cluster": any(map(_is_a_head, nodes)),
            "members": [
                _member(node, state.router_key)
                for node in sorted(nodes, key=lambda n: not _is_a_head(n))
            ],
        }
        for group, nodes in groups.items()
    ]
