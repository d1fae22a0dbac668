"""Builds Caddy's configuration: demand a key, then pass on the listed routes and no others."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from gpunode.common import Json, files
from gpunode.node.limits import use
from gpunode.node.serving import gate, loopback, replies
from gpunode.node.serving.replies import refusal

FILE = "caddy.json"  # in the service's folder
REVISION_HEADER = "X-Gpunode-Proxy"
# Without full duplex, Caddy can cut off an answer that begins while it still reads the request.
SERVER: Json = {
    "automatic_https": {"disable": True},
    "protocols": ["h1"],
    "enable_full_duplex": True,
}
NO_ADMIN = {"disabled": True, "config": {"persist": False}}

_LISTING = "GET /v1/models"


def demand_key(keys: list[str], revision: str) -> Json:
    """Returns the route that refuses a request unless it has one of the keys, or the node's own."""
    challenge = {"WWW-Authenticate": ["Bearer"], REVISION_HEADER: [revision]}
    one = "|".join(re.escape(key).replace(r"\-", "-") for key in sorted(keys))
    forms = {"Authorization": f"^(?i:bearer) +(?:{one})$", "X-Api-Key": f"^(?:{one})$"}
    admitted = [{"header_regexp": {name: {"pattern": form}}} for name, form in forms.items()]
    return {
        "match": [{"not": [*(admitted if keys else []), gate.IS_THE_NODE]}],
        "handle": [refusal(401, "a valid API key is needed", "invalid_api_key", challenge)],
    }


def keep_keys_out_of_the_log(document: Json) -> None:
    """Caddy logs the headers of a request that breaks off, and would not hide `x-api-key`."""
    dropped = {"request>headers": {"filter": "delete"}}
    log = document.setdefault("logging", {}).setdefault("logs", {}).setdefault("default", {})
    log["encoder"] = {"format": "filter", "wrap": {"format": "json"}, "fields": dropped}


def _matcher(route: str) -> Json:
    """Returns Caddy's matcher for `[METHOD] /path`, where a final `*` stands for any ending."""
    method, _, path = route.rpartition(" ")
    exact = re.escape(path.rstrip("*")) + (".*" if path.endswith("*") else r"(\?.*)?")
    # `path` sees the cleaned path and the pattern the raw one. The engine may go by either.
    matcher: Json = {
        "path": [path],
        "vars_regexp": {"{http.request.uri}": {"pattern": f"^{exact}$"}},
    }
    return {**matcher, "method": [method]} if method else matcher


def _dial(engine: loopback.Address) -> str:
    # A socket lies in the proxy's working folder.
    return f"127.0.0.1:{engine}" if isinstance(engine, int) else f"unix/{Path(engine).name}"


def _forward(dial: str, engine: loopback.Address, engine_key: str | None) -> list[Json]:
    host = _dial(engine) if isinstance(engine, int) else "localhost"
    headers: Json = {"set": {"Host": [host]}, "delete": ["Authorization", "Origin", "X-Api-Key"]}
    if engine_key:
        headers["set"]["Authorization"] = [f"Bearer {engine_key}"]
        headers["delete"].remove("Authorization")
    # An engine that is loading, or full, may answer 503 itself.
    when_to_retry = {"require": {"status_code": [503]}, "set": replies.RETRY_AFTER}
    # Caddy flushes streams as they come. Setting flush_interval would also keep the engine
    # generating for a client that has left.
    forward = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": dial}],
        "headers": {"request": headers, "response": {"delete": ["Access-Control-*"]}},
        # An engine may close an idle connection just as it is used again, and an open one would
        # look like a client to the liveness monitor.
        "transport": {"protocol": "http", "keep_alive": {"enabled": False}},
    }
    edits = (when_to_retry, replies.CLOSE_AFTER_AN_ERROR)
    return [*({"handler": "headers", "response": edit} for edit in edits), forward]


def configuration(
    port: int,
    engine: loopback.Address,
    routes: list[str],
    keys: list[str],
    counts_use: bool = False,
    engine_key: str | None = None,
    *,
    service: str = "proxy",
    own_key: str | None = None,
    origins: Sequence[str] = (),
    described: Sequence[str] = (),
) -> tuple[str, str]:
    """Returns the file's text and its revision, which the proxy names in each 401 that it sends.

    `own_key` is the node's. `described` are the models whose `/v1/models/NAME` the engine lacks.
    """
    dial, key_check = _dial(engine), demand_key(keys, "")
    listing = [_matcher(route) for route in routes if route == _LISTING]
    lists = {"match": listing, "handle": _forward(gate.for_listing(dial), engine, engine_key)}
    server: Json = {
        "listen": [f"127.0.0.1:{port}"],
        **SERVER,
        "routes": [
            key_check,
            *map(replies.model, described),
            *([lists] if listing else []),
            {"match": list(map(_matcher, routes)), "handle": _forward(dial, engine, engine_key)},
            {"handle": [refusal(403, "this route is not in access.routes", "forbidden", {})]},
        ],
    }
    document = {
        "admin": NO_ADMIN,
        "apps": {"http": {"servers": {"proxy": server}}},
    }
    keep_keys_out_of_the_log(document)
    gate.add_to(document, service, own_key or gate.new_key())
    server["routes"] = [*replies.cors(list(origins)), *server["routes"]]
    if counts_use:
        use.count_in(document, port)
    revision = files.fingerprint(document)
    key_check["handle"][0]["headers"][REVISION_HEADER] = [revision]
    return json.dumps(document, indent=1), revision


def way_to_the_engine(document: Json) -> object:
    """Returns where a configuration sends requests, and with which key, unless it is damaged."""
    try:
        forward = document["apps"]["http"]["servers"]["proxy"]["routes"][-2]["handle"][-1]
        return forward["upstreams"], forward["headers"]["request"]["set"]
    except (LookupError, TypeError):
        return None


def ports_of(document: Json) -> tuple[int, int | None]:
    """Returns the proxy's port in a configuration, and the engine's unless that has a socket."""
    server = document["apps"]["http"]["servers"]["proxy"]
    engine = re.search(r'"dial": "127\.0\.0\.1:(\d+)"', json.dumps(server))
    return int(server["listen"][0].rpartition(":")[2]), int(engine[1]) if engine else None


def running_revision(port: int) -> str | None:
    try:
        with loopback.request(port, "/", timeout=5) as response:
            return response.getheader(REVISION_HEADER)
    except loopback.NoAnswer:
        return None
