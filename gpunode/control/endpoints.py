"""Builds the table of what a stack serves. Every command and every profile reads this one.

It is made from the steps in the state. The stack's outputs would not do, since a failed `up`
leaves them as they were, and a node's outputs then name what was planned and not what runs.
"""

import urllib.parse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from pydantic import BaseModel, ConfigDict

from gpunode.common.params.serve import Figures, ServeResult
from gpunode.plan.nodes import endpoint_url, gateway_url
from gpunode.plan.steps import kinds
from gpunode.state.login import Login

if TYPE_CHECKING:  # a client that has only a profile reads no state
    from gpunode.control.state import Node, State

Access = Literal["tunnel", "wireguard", "https"]


class Forward(BaseModel):
    """Names a port on a node, and the port on this machine from which a tunnel leads to it."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    node: str
    port: int
    local_port: int
    login: Login | None = None  # a profile adds it where the port is reached over SSH


class Endpoint(Forward):
    """Describes one engine on one node, or the router. A profile's file stores these fields."""

    group: str
    engine: str
    access: Access
    url: str
    models: list[str]  # chat models come first
    has_public_certificate: bool = False
    had_a_problem: bool = False  # at the last `up`
    # A profile of the first release lacks these three.
    routes: list[str] | None = None  # each as `[METHOD] /path[*]`
    cors: list[str] | None = None
    needs_certificate: bool | None = None

    @property
    def origin(self) -> str:
        return self.url.removesuffix("/v1")

    @property
    def title(self) -> str:
        """Names it in an error. A router that the operator runs has no node."""
        return self.node or "the router"

    @property
    def names(self) -> list[str]:
        """Lists the names by which a user may ask for it. The first is GROUP/ENGINE."""
        owners = [self.group, self.node]
        return [*(f"{owner}/{self.engine}" for owner in owners), *owners, self.engine]


class Table(NamedTuple):
    endpoints: list[Endpoint]  # in the order of the nodes, and then of the engines' names
    metrics: list[Forward]  # only those that need a tunnel


def table(state: "State") -> Table:
    """Lists what the stack's nodes serve, also the parked ones. It holds no secret."""
    nodes = [node for node in state.nodes.values() if node.host]
    return Table(
        [endpoint for node in nodes for endpoint in _endpoints(state, node)],
        [forward for node in nodes if (forward := _metrics(node))],
    )


def for_clients(state: "State") -> list[Endpoint]:
    """Lists the table's endpoints, but those of a pool with the router's URL, if it has one."""
    entrance = router(state)
    routed = {"url": entrance.url, "access": entrance.access} if entrance else {"url": ""}
    return [
        one.model_copy(update=routed) if state.nodes[one.node].is_pooled else one
        for one in table(state).endpoints
    ]


def access_of(node: "Node") -> Access:
    """Says how clients reach the node."""
    origin = _origin(node)
    return "tunnel" if not origin else "https" if origin.startswith("https") else "wireguard"


def _origin(node: "Node") -> str | None:
    return node.gateway.get("origin") if node.gateway else None


def _metrics(node: "Node") -> Forward | None:
    if not (node.metrics_port and node.gateway) or _origin(node):
        return None
    return Forward(node=node.name, port=node.gateway["inner_port"], local_port=node.metrics_port)


def _endpoints(state: "State", node: "Node") -> Iterator[Endpoint]:
    steps, origin, gateway = node.serve_steps, _origin(node), node.gateway
    # A step that was added while its node was parked has no result, and serves nothing yet.
    results = {e: cast(ServeResult, step["result"]) for e, step in steps.items() if step["result"]}
    for engine in sorted(results):
        since, tests = results[engine].get("time", 0), results[engine]["tests"]
        if any(other.get("replaced", {}).get(engine, 0) > since for other in results.values()):
            continue  # another engine took its place, in an `up` that failed before deleting it
        params = kinds.SERVE.params_of(steps[engine])
        models = [model["name"] for model in params["models"]]
        local_port = _local_port(state, node, engine)
        yield Endpoint(
            node=node.name,
            group=node.group,
            engine=engine,
            access=access_of(node),
            url=gateway_url(origin, engine) if origin else endpoint_url(local_port),
            port=params["port"],
            local_port=local_port,
            models=sorted(models, key=lambda name: not _chats(tests.get(name, {}))),
            has_public_certificate=bool(gateway and gateway.get("acme")),
            had_a_problem=bool(node.host and node.host["problem"]),
            routes=params["routes"],
            cors=params.get("cors"),
            needs_certificate=bool(gateway and gateway.get("client_keys")),
        )


def router(state: "State") -> Endpoint | None:
    """Describes the router that clients can use now, with the models and routes of all engines."""
    if not state.router:
        return None
    served, port = table(state).endpoints, _loopback_port(state.published_url)
    port = port or state.router["local_port"]
    found = Endpoint(
        node="",
        group="",
        engine="",
        access="tunnel",
        url=endpoint_url(port),
        port=port,
        local_port=port,
        models=_all_models(state, served),
        routes=sorted({route for endpoint in served for route in endpoint.routes or ()}),
    )
    if not (planned := state.router.get("node")):
        return found
    # While it moves to another node, the former one still serves.
    homes = [node for node in state.nodes.values() if node.host and node.router_step]
    home = min(homes, key=lambda node: node.name != planned, default=None)
    return _on_its_node(found, home) if home else None


def _on_its_node(found: Endpoint, node: "Node") -> Endpoint | None:
    assert node.router_step
    port, gateway = kinds.ROUTER.params_of(node.router_step)["port"], node.gateway
    found = found.model_copy(update={"node": node.name, "group": node.group, "port": port})
    if node.connection.local_folder:
        return found.model_copy(update={"url": endpoint_url(port), "local_port": port})
    if not (gateway and (origin := _origin(node))):
        return found
    exposed = {
        "access": access_of(node),
        "url": f"{origin}/v1",
        "has_public_certificate": bool(gateway.get("acme")),
        "needs_certificate": bool(gateway.get("client_keys")),
    }
    return found.model_copy(update=exposed) if gateway.get("router") else None


def _all_models(state: "State", served: list[Endpoint]) -> list[str]:
    """Lists each model once. Chat models come first, and among them those of running nodes."""

    def rank(endpoint: Endpoint, model: str) -> tuple[bool, bool]:
        node = state.nodes[endpoint.node]
        tests = cast(ServeResult, node.serve_steps[endpoint.engine]["result"])["tests"]
        is_woken = node.is_pooled and not node.parking.is_wanted
        return not _chats(tests.get(model, {})), node.phase.is_parked and not is_woken

    pairs = sorted(((one, model) for one in served for model in one.models), key=lambda p: rank(*p))
    return list(dict.fromkeys(model for _, model in pairs))


def _loopback_port(url: str) -> int | None:
    return urllib.parse.urlsplit(url).port if url.startswith("http://127.0.0.1:") else None


def _chats(figures: Figures) -> bool:
    """Tells a chat model from the others by what its inference test measured."""
    completes: bool = figures.get("completes", False)
    dimensions: int | None = figures.get("dimensions")
    documents: int | None = figures.get("documents")
    return not completes and dimensions is None and documents is None


def _local_port(state: "State", node: "Node", engine: str) -> int:
    """Returns the port of the tunnel's URL. A failed `up` must not move one that clients know."""
    step = node.serve_steps[engine]
    on_the_node = kinds.SERVE.params_of(step)["port"]
    if node.connection.local_folder:
        return on_the_node
    for engines in state.published.values():
        if port := _loopback_port(engines.get(engine, {}).get("urls", {}).get(node.name, "")):
            return port
    return node.planned_ports.get(engine, step["context"].get("local_port", on_the_node))
