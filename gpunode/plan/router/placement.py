"""Decides on which node the router runs, and refuses a place where it could not work."""

from dataclasses import dataclass

from gpunode.common.errors import suggestion
from gpunode.common.params.pools import Scale
from gpunode.common.params.router import ClientLimits
from gpunode.plan.drafts import Draft
from gpunode.plan.steps import access, router
from gpunode.spec.loading.problems import Problems
from gpunode.spec.stack import Stack

_KEY = ("router", "runs_on")
_OWN_PATHS = {"v1", "api", "healthz", "metrics"}  # the first words of the router's paths
_SSH = 22


@dataclass(frozen=True)
class RouterPlan:
    node: str | None  # without one, the operator runs it
    local_port: int
    hold: float
    cors: list[str]
    clients: dict[str, ClientLimits]
    scales: dict[str, Scale]  # by group


def _its_node(name: str, stack: Stack, drafts: list[Draft], problems: Problems) -> Draft | None:
    members = [draft for draft in drafts if draft.group_name == name]
    if len(members) == 1:
        return members[0]
    if name in stack.groups:
        fix = "name a group of one node, which needs no engine"
        problems.add(_KEY, f"names {name}, which has {len(members)} nodes; {fix}")
    elif not problems.has_errors:  # else the group may be one that could not be read
        renamed = [new for new, group in stack.groups.items() if group.renamed_from == name]
        fix = f"write its new name, {renamed[0]}" if renamed else suggestion(name, stack.groups)
        problems.add(_KEY, f"{name} is no group; {fix}")
    return None


def _check_its_node(home: Draft, drafts: list[Draft], problems: Problems) -> None:
    if home.group.limits.idle:
        text = "would park the router, which all clients need; remove it, or move the router"
        problems.add([*home.path, "limits", "idle"], text)
    for key in home.group.limits.budget_keys:
        text = "parks the router too once it is spent, and then no client is answered"
        problems.warn([*home.path, "limits", key], text)
    if home.group.access.local_port and not home.engine_names:
        text = "is for engines, and the group has none; write gpunode:router.port"
        problems.add([*home.path, "access", "local_port"], text)
    routes = (route for draft in drafts for route in draft.group.access.routes)
    taken = _OWN_PATHS | {route.split("/")[1].lower() for route in routes}
    for engine in home.engines if home.is_exposed else ():
        if engine.name.lower() in taken:
            text = f"would take the router's paths under /{engine.name}; rename the engine"
            problems.add(engine.path, text)


def _guards_ssh(draft: Draft) -> bool:
    ranges = (p.removesuffix("/tcp").split("-") for p in access.open_ports(draft) if "tcp" in p)
    return any(int(first) <= _SSH <= int(last) for first, last in ranges)


def _check_the_way(home: Draft, draft: Draft, problems: Problems) -> None:
    here, there = home.group.machine, draft.group.machine
    if there.IS_ON_LOOPBACK and not (home.is_local or here.provider == there.provider):
        problems.add(
            _KEY,
            f"{home.name} cannot reach the nodes of {draft.group_name}, which are on your own "
            f"machine; remove runs_on, or name a group on {there.provider}",
        )
    if draft.is_routed and _guards_ssh(draft):
        text = (
            f"guards SSH, by which the router comes; have the address of {home.name} in allow_from"
        )
        problems.warn([*draft.path, "firewall", "ports"], text)


def place(stack: Stack, drafts: list[Draft], problems: Problems) -> None:
    """Marks the draft that runs the router, those that it follows, and those it logs in to."""
    for draft in drafts if stack.router else ():
        draft.is_followed = bool(draft.group.scale or draft.group.limits.budget_keys)
    name = stack.router.runs_on if stack.router else None
    if not (name and (home := _its_node(name, stack, drafts, problems))):
        return
    home.runs_router = True
    _check_its_node(home, drafts, problems)
    for draft in drafts:
        if (draft.served or draft.is_followed) and draft is not home:
            draft.is_routed = not draft.is_local
            _check_the_way(home, draft, problems)


def plan_router(stack: Stack, drafts: list[Draft], local_port: int) -> RouterPlan | None:
    if not stack.router:
        return None
    node = next((draft.name for draft in drafts if draft.runs_router), None)
    scales = {draft.group_name: draft.scale for draft in drafts if draft.scale}
    hold = stack.router.hold
    return RouterPlan(node, local_port, hold, router.cors(stack), router.clients(stack), scales)
