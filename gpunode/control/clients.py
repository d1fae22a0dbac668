"""Makes profiles from a stack's state: the operator's own, and one to hand to a client."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from gpunode.common import files
from gpunode.common.errors import GpunodeError, suggestion
from gpunode.common.params.base import BaseResult
from gpunode.common.params.router import ClientLimits
from gpunode.control import endpoints
from gpunode.control.endpoints import Endpoint, Forward, access_of
from gpunode.control.profile import FILE, Profile
from gpunode.control.state import Node, State
from gpunode.keys import derived_keys
from gpunode.spec.addresses import in_url
from gpunode.state.login import Login
from gpunode.state.rental import slug

AnyForward = TypeVar("AnyForward", bound=Forward)


def _usable_models(router: Endpoint, limits: ClientLimits) -> Endpoint:
    def plain(model: str) -> str:
        return model.lower().removesuffix(":latest")

    allowed = set(map(plain, limits.get("models", router.models)))
    return router.model_copy(update={"models": [m for m in router.models if plain(m) in allowed]})


def is_reached_directly(node: Node) -> bool:
    """Says whether a client's way leads to the node: to its engines, its metrics or its router."""
    return not node.is_pooled and bool(node.serve_steps or node.router_step or node.gateway)


def _pools(state: State, router: Endpoint) -> dict[str, list[str]]:
    """Returns, by each name of a pool's endpoints, the models that the router lets a client use."""
    found: dict[str, list[str]] = {}
    for endpoint in endpoints.table(state).endpoints:
        node, usable = (
            state.nodes[endpoint.node],
            [m for m in endpoint.models if m in router.models],
        )
        if node.is_pooled and usable and not node.parking.is_wanted:
            for name in filter(None, endpoint.names):
                found[name] = list(dict.fromkeys([*found.get(name, []), *usable]))
    return found


def _profile(
    state: State, client: str, login_to: Callable[[Node], Login | None], limits: ClientLimits
) -> Profile:
    def with_login(row: AnyForward) -> AnyForward:
        return row.model_copy(update={"login": login_to(state.nodes[row.node])})

    own = state.certificates.get(client)
    table = endpoints.Table([], []) if limits else endpoints.table(state)
    if router := endpoints.router(state):
        router = _usable_models(with_login(router) if router.node else router, limits)
    uses_https = any(access_of(node) == "https" for node in state.nodes.values())
    return Profile(
        stack=state.name,
        client=client,
        api_key=state.api_keys[client],
        endpoints=[with_login(e) for e in table.endpoints if not state.nodes[e.node].is_pooled],
        metrics=[with_login(forward) for forward in table.metrics],
        router=router,
        pools=_pools(state, router) if router else {},
        is_limited=bool(limits),
        authority=state.authority if uses_https else "",
        certificate=own["certificate"] if own else "",
        key=own["key"] if own else "",
        folder=state.project.folder / ".gpunode" / "clients" / f"{state.name}-{client}",
    )


def own_login(node: Node) -> Login | None:
    """Returns the operator's login for tunnels, or None for a node on this machine."""
    return None if node.connection.local_folder else node.connection


def _while_running(state: State, profile: Profile) -> Profile:
    """Marks the profile as the operator's, and leaves the parked nodes out of it."""
    profile.is_operators = True
    parked = {name: node for name, node in state.nodes.items() if node.phase.is_parked}
    profile.endpoints = [found for found in profile.endpoints if found.node not in parked]
    profile.metrics = [found for found in profile.metrics if found.node not in parked]
    if profile.router and profile.router.node in parked:
        profile.router, profile.pools = None, {}
    for endpoint in endpoints.table(state).endpoints:
        node = state.nodes[endpoint.node]
        if node.name in parked and (node.parking.is_wanted or not node.is_pooled):
            profile.parked.append((endpoint, node.parked_text))
        elif node.is_pooled and not profile.router:
            why = why_no_router(state) or "that is not set up; run pulumi up to its end"
            profile.parked.append((endpoint, f"{node.group} needs the router, but {why}"))
    profile.why_none = next((node.parked_text for node in parked.values()), "")
    return profile


def operators_profile(state: State, client: str | None) -> Profile:
    """Makes a profile of the running nodes, with the stack's own logins and a client's API key."""
    state.expect_nodes()
    client = state.client(client)
    if (limits := state.limits_of(client)) and (reason := why_no_router(state)):
        raise GpunodeError(reason)
    return _while_running(state, _profile(state, client, own_login, limits))


def running_profile(state: State) -> Profile:
    """Makes the operator's profile of all that runs, for a caller that needs no certain client."""
    state.expect_nodes()
    if not state.api_keys:
        raise GpunodeError("the stack has no client yet; run pulumi up")
    profile = _profile(state, min(state.api_keys), own_login, {})
    return _while_running(state, profile)


def why_no_router(state: State) -> str:
    """Says why the router that should run on a node cannot be used. It is empty if it can."""
    if not (planned := state.router and state.router.get("node")):
        return ""
    if not (router := endpoints.router(state)):
        return f"the router on {planned} is not set up; run pulumi up to its end"
    home = state.nodes[router.node]
    return home.parked_text if home.phase.is_parked else ""


def _tunnel_login(node: Node, private_key: str) -> Login | None:
    """Returns a client's login for tunnels, or None if the node is reached without one."""
    assert node.host  # only such a node is in the table of endpoints
    connection, facts, base = node.connection, node.host["facts"], node.base_step
    if connection.local_folder or access_of(node) != "tunnel":
        return None
    if not (base and (user := cast(BaseResult, base["result"]).get("tunnel_user"))):
        raise GpunodeError(
            f"{node.name} lacks the clients' keys; run pulumi up, and mind its warnings"
        )
    return Login(
        address=f"{user}@{in_url(facts['address'])}:{facts['ssh']['port']}",
        private_key=private_key,
        host_key=facts["ssh"]["host_key"],
        jump=",".join(connection.jump_keys) or None,
        jump_keys=connection.jump_keys,
        is_rented=True,  # so that this key alone is offered
    )


def _expect_room(profile: Profile) -> None:
    """Refuses a folder that holds anything but an earlier export for the same client."""
    there = files.read_json(profile.folder / FILE)
    is_the_same = (there.get("stack"), there.get("client")) == (profile.stack, profile.client)
    if files.children(profile.folder) and not is_the_same:
        raise GpunodeError(f"{profile.folder} holds other files; name a new folder with --output")


def _write(profile: Profile, more: dict[str, str]) -> None:
    folder = profile.folder
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    texts = {FILE: profile.model_dump_json(indent=2, exclude_none=True) + "\n", **more}
    for name, text in texts.items():
        files.write(folder / name, text, 0o600)
    profile.write_tls_files(folder)


def unreached(state: State, profile: Profile) -> list[str]:
    """Names the pools that an exported profile cannot reach, since it has no router."""
    pools = {node.group for node in state.nodes.values() if node.is_pooled}
    return [] if profile.router else sorted(pools)


def export(state: State, client: str, folder: Path | None = None) -> Profile:
    """Writes a client's profile and keys into `folder`, or else under the project's `.gpunode`."""
    state.expect_nodes()
    if client not in state.api_keys:
        fix = f"{suggestion(client, state.api_keys)} To add one, list it in gpunode:clients"
        raise GpunodeError(f"there is no client {client}; {fix} and run pulumi up")
    key = derived_keys.tunnel(state.private_key, state.api_keys[client]).private
    profile = _profile(
        state, client, lambda node: _tunnel_login(node, key), state.limits_of(client)
    )
    profile.router = profile.router_on_a_node  # nobody else can reach one on the operator's machine
    if profile.is_limited and not profile.router:
        raise GpunodeError(
            why_no_router(state)
            or f"{client} has limits, so only the router admits it, and that runs on your machine; "
            f"set gpunode:router.runs_on, or use gpunode env --client {client} here"
        )
    if not profile.router:
        profile.pools = {}
    if unreached(state, profile) and not (profile.endpoints or profile.metrics):
        raise GpunodeError(
            why_no_router(state)
            or "only the router serves a group with scale, and that runs on your machine; "
            f"set gpunode:router.runs_on, or use gpunode env --client {client} here"
        )
    ways, more = [*profile.endpoints, *filter(None, [profile.router])], {}
    if folder:
        profile.folder = folder
        _expect_room(profile)
    if any(forward.login for forward in (*ways, *profile.metrics)):
        more["tunnel_key"] = key
    if client in state.wireguard_files:  # its name becomes the interface's, of at most 15 letters
        more[f"gn-{slug(state.name, 12)}.conf"] = state.wireguard_files[client]
    elif any(endpoint.access == "wireguard" for endpoint in ways):
        raise GpunodeError(f"{client} has no WireGuard file yet; run pulumi up to its end")
    try:
        _write(profile, more)
    except OSError as error:
        raise GpunodeError(f"{error.filename}: {error.strerror}; correct --output") from None
    return profile
