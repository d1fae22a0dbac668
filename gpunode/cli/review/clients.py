"""Finds the changes that clients must follow: URLs, models' names, keys and outputs' names.

It reads them from the resources, since a preview often knows none of the stack's outputs.
"""

from collections.abc import Iterable, Iterator

from gpunode.cli.review import renames
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.resources import (
    API_KEY,
    HOST,
    MACHINE,
    NODE,
    STEP,
    UNKNOWN,
    AnyResource,
    is_another,
)
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.common.params.serve import ServeParams
from gpunode.plan.nodes import endpoint_url, gateway_url
from gpunode.plan.steps import kinds
from gpunode.state.resources.fleet import NodeOutputs
from gpunode.state.resources.step import ShownStep

_OUTPUTS = {"node": "nodes", "group": "endpoints"}


class _Access:
    """Says how clients reach a node, either before or after the change."""

    def __init__(self, inputs: Iterable[ShownStep | None], outputs: NodeOutputs | None) -> None:
        steps = [step for step in inputs if step]
        serving = map(kinds.SERVE.params_of, filter(kinds.SERVE.matches, steps))
        self.has_steps = bool(steps)
        self.has_router = any(map(kinds.ROUTER.matches, steps))
        self.is_scaled = any(
            kinds.LIMITS.params_of(step).get("is_scaled")
            for step in filter(kinds.LIMITS.matches, steps)
        )
        self.engines = {params["name"]: params for params in serving}
        self.gateway = next(
            map(kinds.GATEWAY.params_of, filter(kinds.GATEWAY.matches, steps)), None
        )
        self.vpn = next(
            map(kinds.WIREGUARD.params_of, filter(kinds.WIREGUARD.matches, steps)), None
        )
        self.local_ports = outputs.get("local_ports", {}) if outputs else {}

    @property
    def port(self) -> int | None:
        """Returns the port that is open to clients, or None if they come through a tunnel."""
        if self.vpn:
            return self.vpn["port"]
        return self.gateway.get("port") if self.gateway else None

    @property
    def mode(self) -> str:
        return "wireguard" if self.vpn else "tunnel" if self.port is None else "https"

    @property
    def domain(self) -> str | None:
        return self.gateway.get("acme", {}).get("domain") if self.gateway else None

    @property
    def demands_certificates(self) -> bool:
        keys: dict[str, str] | None = self.gateway.get("client_keys") if self.gateway else None
        return keys is not None

    def url(self, engine: str) -> str | None:
        """Returns the engine's URL, or None while that is not known."""
        if self.mode == "tunnel":
            return endpoint_url(port) if (port := self.local_ports.get(engine)) else None
        origin = self.gateway.get("origin") if self.gateway else None
        return gateway_url(origin, engine) if origin and origin != UNKNOWN else None


def _moved(what: str, *details: str) -> Effect:
    return Effect(Verb.MOVED, what, details)


def _of_models(
    asked: str, old: Iterable[ServeParams], new: Iterable[ServeParams]
) -> Iterator[Effect]:
    were, are = ([model["name"] for p in side for model in p["models"]] for side in (old, new))
    if gone := [model for model in were if model not in are]:
        come = ", ".join(model for model in are if model not in were) or "none"
        yield _moved(f"the model to ask {asked} for", f"{', '.join(gone)} → {come}")


def _of_engines(old: _Access, new: _Access) -> Iterator[Effect]:
    added = [name for name in new.engines if name not in old.engines]
    for name, before in old.engines.items():
        if not (after := new.engines.get(name)):
            urls = filter(None, map(new.url, added))
            details = (f"-{old.url(name) or name}", *(f"+{url}" for url in urls))
            yield _moved(f"the endpoint {name} ends", *details)
            continue
        if (url := old.url(name)) and new.url(name) not in (url, None):
            yield _moved(f"the URL of {name}", f"{url} → {new.url(name)}")
        elif old.mode == new.mode == "tunnel" and before["port"] != after["port"]:
            ports = f"{before['port']} → {after['port']}"
            yield _moved(f"the port on the node to which tunnels to {name} lead", ports)
        yield from _of_models(name, [before], [after])


def _of_access(old: _Access, new: _Access) -> Iterator[Effect]:
    if old.mode != new.mode:
        yield _moved("the way in", f"access.mode: {old.mode} → {new.mode}")
    elif old.mode != "tunnel":
        # These move a URL, and are known before the node's address is.
        settings = {"port": (old.port, new.port), "domain": (old.domain, new.domain)}
        if details := [
            f"access.{key}: {before or 'unset'} → {after or 'unset'}"
            for key, (before, after) in settings.items()
            if before != after
        ]:
            yield _moved("the way in", *details)
        if new.demands_certificates and not old.demands_certificates:
            yield _moved("each needs its certificate")


def _has_new_machine(resources: list[AnyResource]) -> bool:
    if machine := MACHINE.one(resources):
        return machine.op in ("create", "replace")
    return any(map(is_another, HOST.all(resources)))


def effects(resources: list[AnyResource]) -> Iterator[Effect]:
    """Yields what the clients of one node must change."""
    steps, node = STEP.all(resources), NODE.one(resources)
    old = _Access((step.old for step in steps), node.found if node else None)
    new = _Access((step.new for step in steps), node.planned if node else None)
    if moved := [f"{_OUTPUTS[w]}.{a} → {_OUTPUTS[w]}.{b}" for w, a, b in renames.names(resources)]:
        yield _moved("the outputs", *moved)
    if old.engines and not new.has_steps:
        yield _moved("its endpoints end", *old.engines)
    elif new.is_scaled:  # its clients know only the router, and the models' names
        yield from _of_models("the router", old.engines.values(), new.engines.values())
    elif old.engines or (old.has_router and new.has_router):
        if _has_new_machine(resources):
            yield _moved("the node may get another address, so export the profiles again")
        yield from _of_access(old, new)
        yield from _of_engines(old, new)


def of_keys(resources: list[AnyResource]) -> Iterator[Effect]:
    """Yields each API key that stops working. A renamed client also gets another key."""
    for key in API_KEY.all(resources):
        if key.old and key.op in ("delete", "replace") and key.old["client"] != ROUTER_CLIENT:
            client = key.old["client"]
            yield _moved(f"the key of {client} stops working", f"api_keys.{client}")
