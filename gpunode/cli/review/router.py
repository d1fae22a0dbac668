"""Says that the router comes, goes or moves, and how the clients' limits and the pools change."""

import datetime
from collections.abc import Iterable, Iterator

from gpunode.cli.review import renames
from gpunode.cli.review.differences import Addresses, differences
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.resources import API_KEY, NODE, ROUTER, AnyResource
from gpunode.common.params.pools import Scale
from gpunode.common.params.router import ClientLimits
from gpunode.node.limits.clock import span
from gpunode.plan.nodes import endpoint_url
from gpunode.plan.router import wording
from gpunode.state.resources.router import RouterProperties

_IT = "the router"


def _place(router: RouterProperties) -> str:
    return router.get("node") or "your machine"


def _written(limits: ClientLimits) -> dict[str, str]:
    """Returns each limit in the words of the stack file."""
    found = {key: str(value) for key, value in limits.items()}
    if models := limits.get("models"):
        found["models"] = ", ".join(models)
    if "expires" in limits:
        moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=limits["expires"])
        found["expires"] = moment.isoformat(" ", "minutes").removesuffix(" 00:00") + " UTC"
    return found


def _of_limits(client: str, old: ClientLimits, new: ClientLimits) -> Iterator[Effect]:
    before, after = _written(old), _written(new)
    if details := tuple(
        f"{key}: {before.get(key, 'unset')} → {after.get(key, 'unset')}"
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
    ):
        yield Effect(Verb.CHANGED, f"the limits of {client}", details)


def _of_scale(group: str, old: Scale | None, new: Scale | None) -> Iterator[Effect]:
    before, after = (wording.settings(side) if side else {} for side in (old, new))
    if not new:
        yield Effect(Verb.CHANGED, f"{_IT} no longer parks and wakes {group}")
    elif not old:
        details = tuple(f"{key}: {value}" for key, value in after.items())
        yield Effect(Verb.CHANGED, f"{_IT} parks and wakes {group}", details)
    elif details := tuple(
        f"{key}: {before[key]} → {value}" for key, value in after.items() if before[key] != value
    ):
        yield Effect(Verb.CHANGED, f"the scale of {group}", details)


def _of_pools(
    old: RouterProperties | None, new: RouterProperties | None, nodes: list[list[AnyResource]]
) -> Iterator[Effect]:
    renamed = {a: b for its in nodes for what, a, b in renames.names(its) if what == "group"}
    before, after = ((side.get("scales") if side else None) or {} for side in (old, new))
    before = {renamed.get(group, group): scale for group, scale in before.items()}
    staying = {
        node.planned.get("group", "")
        for its in nodes
        for node in NODE.all(its)
        if node.planned and node.op not in ("create", "delete")
    }
    for group in sorted({*after, *(staying & before.keys())}):
        yield from _of_scale(group, before.get(group), after.get(group))
        if group in staying and group not in before:
            yield Effect(Verb.MOVED, f"only {_IT} reaches {group}", (f"endpoints.{group}",))


def _of_update(
    old: RouterProperties, new: RouterProperties, renamed: dict[str, str], addresses: Addresses
) -> Iterator[Effect]:
    if renamed.get(_place(old), _place(old)) != _place(new):
        way = (f"{_place(old)} → {_place(new)}",)
        yield Effect(Verb.MOVED, f"{_IT} moves, so export the profiles again", way)
        yield Effect(Verb.KEPT, f"the usage so far, on {_place(old)}; the new count starts at 0")
    if old["local_port"] != new["local_port"]:
        urls = " → ".join(endpoint_url(side["local_port"]) for side in (old, new))
        yield Effect(Verb.MOVED, f"{_IT}'s URL on their own machines", (urls,))
    before, after = ({"hold": span(side["hold"]), "cors": side["cors"]} for side in (old, new))
    if details := tuple(differences(before, after, addresses)):
        yield Effect(Verb.CHANGED, _IT, details)


def effects(
    shared: list[AnyResource], nodes: Iterable[list[AnyResource]], addresses: Addresses
) -> Iterator[Effect]:
    """`shared` are the stack's own resources, and `nodes` those of each node."""
    if not (router := ROUTER.one(shared)) or router.op == "same":
        return
    old, new, nodes = router.old, router.new, list(nodes)
    if old and new:
        renamed = {a: b for its in nodes for what, a, b in renames.names(its) if what == "node"}
        yield from _of_update(old, new, renamed, addresses)
    elif new:
        yield Effect(Verb.CREATED, f"{_IT}, on {_place(new)}")
    elif old:
        yield Effect(Verb.MOVED, f"{_IT} goes, so its URL ends", ("url",))
    yield from _of_pools(old, new, nodes)
    keys = API_KEY.all(shared)
    known = {key.old["client"] for key in keys if key.old and key.op != "delete"}
    before, after = (side["clients"] if side else {} for side in (old, new))
    for client in sorted({*after, *(known & before.keys())}):
        was, becomes = before.get(client, {}), after.get(client, {})
        if becomes and not was and client in known:
            yield Effect(Verb.MOVED, f"{client} gets limits, so only {_IT} takes its key")
        yield from _of_limits(client, was, becomes)
