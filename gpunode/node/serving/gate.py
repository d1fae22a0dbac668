"""The part of a proxy that turns new requests away, and tells how many still run.

The gate is closed for as long as a marker file lies in the proxy's folder, so closing it takes no
reload. A key that only the node knows gets through, for the inference test.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from gpunode.common import Json
from gpunode.node.layout import Layout
from gpunode.node.serving import loopback, replies
from gpunode.node.system import locks

MARKER = "drained-"  # how a marker's name starts
IS_THE_NODE = {"vars": {"caller": ["node"]}}

_COUNT = "/_running/"
_HEALTH = [{"method": ["GET", "HEAD"], "path": ["/healthz"]}, {"method": ["HEAD"], "path": ["/"]}]


def new_key() -> str:
    return f"test-{secrets.token_hex(24)}"


def key_in(document: Json) -> str | None:
    """Returns the node's own key from a proxy's configuration, which is the one place it is in."""
    with contextlib.suppress(LookupError, TypeError):
        for route in _outer(document)["routes"]:
            if route["handle"][0]["handler"] == "vars":
                return str(route["match"][0]["header"]["Authorization"][0].split()[1])
    return None


def _outer(document: Json) -> Json:
    server: Json = document["apps"]["http"]["servers"]["proxy"]
    return server


def for_listing(dial: str) -> str:
    """Spells an engine's address in another way, so that Caddy counts those requests apart.

    A router asks for the list of models all the time, and that is no answer to wait for.
    """
    return dial.replace("unix/", "unix/./") if dial.startswith("unix/") else f"tcp4/{dial}"


def _counter(what: str, dial: str) -> Json:
    """Returns a route that fails at once, and by then has looked the address's requests up.

    Caddy keeps that number across reloads. Its admin API would tell it too, but to any local user.
    """
    transport = {"protocol": "http", "dial_timeout": "1ns"}
    attempt = {"handler": "reverse_proxy", "upstreams": [{"dial": dial}], "transport": transport}
    return {"match": [{**IS_THE_NODE, "path": [_COUNT + what]}], "handle": [attempt]}


def add_to(document: Json, service: str, key: str) -> None:
    """Gives the configuration of the proxy `service` its gate, unless it has one."""
    if key_in(document):
        return
    # Relative to the proxy's working folder, since Caddy would read a whole path as a pattern.
    is_closed = {"file": {"root": "../services", "try_files": [f"{service}/{MARKER}*"]}}
    closed = replies.unavailable("the engine is being changed; try again")
    refuses = {"match": [{**is_closed, "not": [IS_THE_NODE]}], "handle": [closed]}
    knows_the_node = {
        "match": [{"header": {"Authorization": [f"Bearer {key}"]}}],
        "handle": [{"handler": "vars", "caller": "node"}],
    }
    outer = _outer(document)
    dial = outer["routes"][-2]["handle"][-1]["upstreams"][0]["dial"]
    unwell = {"handler": "static_response", "status_code": 503, "headers": replies.RETRY_AFTER}
    first = [
        knows_the_node,
        _counter("answers", dial),
        _counter("listings", for_listing(dial)),
        {"match": [{**asks, **is_closed} for asks in _HEALTH], "handle": [unwell]},
        {"match": _HEALTH, "handle": [{"handler": "static_response", "status_code": 200}]},
    ]
    for server in document["apps"]["http"]["servers"].values():
        routes = server["routes"]
        after = 1 + [route["handle"][0].get("status_code") for route in routes].index(401)
        # Where use is counted, the next route is the detour, and must stay the next.
        after += server is outer and "use" in document["apps"]["http"]["servers"]
        server["routes"] = [*routes[:after], refuses, *routes[after:]]
    outer["routes"] = [*first, *outer["routes"]]
    tells = {
        "handler": "static_response",
        "status_code": 200,
        "body": "{http.reverse_proxy.upstream.requests}",
    }
    counts = {"match": [{**IS_THE_NODE, "path": [f"{_COUNT}*"]}], "handle": [tells]}
    outer["errors"] = {"routes": [counts, *replies.failures()["routes"]]}


def _count(document: Json, what: str) -> int:
    with contextlib.suppress(LookupError, TypeError, ValueError, loopback.NoAnswer):
        port, key = int(_outer(document)["listen"][0].rpartition(":")[2]), key_in(document)
        with loopback.request(port, _COUNT + what, key=key, timeout=10) as response:
            return int(response.read())
    return 0


def answers(document: Json) -> int:
    """Returns how many requests the proxy has at its engine. One that is not running has none."""
    return _count(document, "answers")


def listings(document: Json) -> int:
    """Returns the same for the requests that only ask for the list of models."""
    return _count(document, "listings")


def markers(layout: Layout, service: str = "proxy.*") -> Iterator[Path]:
    return layout.services.glob(f"{service}/{MARKER}*")


def open_abandoned(layout: Layout) -> None:
    """Deletes the markers that no living process holds, as after a power cut."""
    for marker in markers(layout):
        with contextlib.suppress(OSError):
            if not locks.is_held(marker):
                marker.unlink()
