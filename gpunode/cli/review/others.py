"""Says what changes mean in the resources other than a node's machine, host and steps."""

from collections.abc import Iterable, Iterator
from typing import cast

from gpunode.cli.review.differences import Addresses, differences, without
from gpunode.cli.review.effect import VERBS, Effect, Verb
from gpunode.cli.review.resources import API_KEY, CERTIFICATE, AnyResource, Disks
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.plan.losses import is_kept, is_lost
from gpunode.spec.providers import registry
from gpunode.state.resources.fleet import is_volume

UNCOMPARED = ("condition", "context", "lifecycle", "title")

# These only keep the stack's books, and what their changes mean is said elsewhere.
_SILENT = {
    "Addresses",
    "Choice",
    "ChoiceClaim",
    "Claim",
    "Disks",
    "Ledger",
    "OpenPort",
    "Pin",
    "Price",
    "Renames",
    "Router",
    "SiteClaim",
    "Sshd",
    "Volume",
    "VolumeClaim",
}
_TITLES = {
    "Authority": "the certificate authority",
    "Firewall": "the cloud's firewall",
    "Identity": "the stack's SSH key",
}
# Some clouds make these with a Pulumi plugin of their own.
_RULES = {plugin.firewall_rule for plugin in registry.plugins()}
_VOLUMES = {plugin.volume for plugin in registry.plugins()}


def _title(resource: AnyResource) -> str:
    if (key := API_KEY.one([resource])) and (for_whom := key.new or key.old):
        client = for_whom["client"]
        return f"the API key of {'the router' if client == ROUTER_CLIENT else client}"
    if (certificate := CERTIFICATE.one([resource])) and (it := certificate.new or certificate.old):
        # One that belongs to no node is a client's.
        return f"the {it['kind']} certificate" + ("" if resource.node else f" of {it['name']}")
    if resource.kind in _TITLES:
        return _TITLES[resource.kind]
    return f"{resource.kind.rpartition(':')[2]} {resource.name.removeprefix(f'{resource.node}/')}"


def _is_silent(resource: AnyResource) -> bool:
    key = API_KEY.one([resource])
    if key and key.op != "replace" and (of := key.new or key.old) and of["client"] == ROUTER_CLIENT:
        return True  # it comes and goes with the router
    is_in_disks = resource.kind in _VOLUMES and resource.node and resource.op != "update"
    is_inner = resource.is_component or resource.kind.startswith("pulumi:")
    return bool(resource.op == "same" or resource.kind in _SILENT or is_inner or is_in_disks)


def _of_one(resource: AnyResource, addresses: Addresses) -> Iterator[Effect]:
    title = _title(resource)
    if resource.op == "delete" and resource.is_retained:
        yield Effect(Verb.KEPT, f"{title}, outside the stack")
    elif resource.op in ("create", "delete"):
        yield Effect(VERBS[resource.op], title)
    else:
        if resource.drift:
            yield Effect(Verb.REPAIRED, title, (resource.drift,))
        old, new = (without(inputs or {}, UNCOMPARED) for inputs in (resource.old, resource.new))
        # These are single addresses too, but must not pass for the runner's.
        routers = [cast(list[str], inputs.pop("router_from", [])) for inputs in (old, new)]
        details = tuple(differences(old, new, addresses))
        if routers[0] != routers[1]:
            details += (f"SSH for the router: {', '.join(routers[1]) or 'closed'}",)
        if details or resource.op == "replace":
            yield Effect(VERBS[resource.op], title, details)
        elif resource.has_no_visible_cause:
            yield Effect(Verb.CHANGED, f"{title}, for a new secret or a change made by hand")


def effects(resources: Iterable[AnyResource], addresses: Addresses) -> list[Effect]:
    found, rules = list[Effect](), {"create": list[str](), "delete": list[str]()}
    for resource in sorted(resources, key=lambda resource: resource.name):
        if resource.kind in _RULES and resource.op in rules:
            rules[resource.op].append(resource.name.partition("/group-")[2] or resource.name)
        elif not _is_silent(resource):
            found += _of_one(resource, addresses)
    come, go = addresses.changes(rules["delete"], rules["create"])
    if details := (*(f"+{rule}" for rule in come), *(f"-{rule}" for rule in go)):
        found.append(Effect(Verb.CHANGED, _TITLES["Firewall"], details))
    return found


def of_disks(disks: Disks) -> Iterator[tuple[str, Effect]]:
    """Yields what happens to each disk, with the name of its node."""
    before, after = (inputs["disks"] if inputs else {} for inputs in (disks.old, disks.new))
    staying = disks.new["context"]["staying"] if disks.new else []
    for identity, disk in after.items():
        if identity not in before and is_volume(disk):
            yield disk["node"], Effect(Verb.CREATED, f"{disk['title']}, unless it is there")
    for identity, disk in before.items():
        if identity not in after and is_kept(identity, disk, staying):
            yield disk["node"], Effect(Verb.KEPT, f"{disk['title']}, which goes on billing")
        elif identity not in after:
            if not disks.new or is_lost(identity, disk, disks.new["context"]):
                yield disk["node"], Effect(Verb.LOSES, disk["title"])
        elif disk["keep"] != after[identity]["keep"]:
            keep = f"keep: {str(after[identity]['keep']).lower()}"
            yield disk["node"], Effect(Verb.CHANGED, disk["title"], (keep,))
