"""The answers that a Caddy gives by itself, and never asks an engine for."""

from __future__ import annotations

import json
import re

from gpunode.common import Json

RETRY_AFTER = {"Retry-After": ["2"]}
# An upstream may refuse a request before its body has come. In full duplex, Caddy would then take
# the rest of that body for the connection's next request.
CLOSE_AFTER_AN_ERROR: Json = {"require": {"status_code": [4, 5]}, "set": {"Connection": ["close"]}}


def _fixed(status: int, document: Json, headers: dict[str, list[str]]) -> Json:
    return {
        "handler": "static_response",
        "status_code": status,
        "headers": {"Content-Type": ["application/json"], **headers},
        "body": re.sub(r"[{}]", r"\\\g<0>", json.dumps(document)),  # Caddy would expand braces
    }


def refusal(status: int, message: str, kind: str, headers: dict[str, list[str]]) -> Json:
    """Returns a handler that refuses in OpenAI's shape, so that clients show the message."""
    refused = _fixed(status, {"error": {"message": message, "type": kind}}, headers)
    # In full duplex, a body that is left unread would break the connection's next request.
    return {**refused, "close": True}


def unavailable(message: str) -> Json:
    return refusal(503, message, "service_unavailable", RETRY_AFTER)


def failures() -> Json:
    """Returns a server's `errors`. Without them, an engine that is away means an empty 502."""
    never_reached = {"vars_regexp": {"{http.error.message}": {"pattern": "^dial "}}}
    bad_gateway = {"vars": {"{http.error.status_code}": ["502"]}}
    broken = refusal(502, "the engine broke off; try again", "bad_gateway", {})
    return {
        "routes": [
            {"match": [never_reached], "handle": [unavailable("the engine is down; try again")]},
            {"match": [bad_gateway], "handle": [broken]},
        ]
    }


def model(name: str) -> Json:
    """Returns the route that describes one model, as OpenAI's API does."""
    exact = {"pattern": f"^/v1/models/{re.escape(name)}$"}
    described = {"id": name, "object": "model", "created": 0, "owned_by": "gpunode"}
    return {
        "match": [{"method": ["GET"], "path_regexp": exact}],
        "handle": [_fixed(200, described, {})],
    }


def cors(origins: list[str]) -> list[Json]:
    """Returns the routes that let these web pages call a server. They come before all others."""
    if not origins:
        return []
    is_listed = {"Origin": sorted(origins)}  # to Caddy too, `*` is any value
    always = {
        "Access-Control-Allow-Origin": ["{http.request.header.Origin}"],
        "Access-Control-Expose-Headers": ["Retry-After"],
        "Vary": ["Origin"],
    }
    allowed = {
        "Access-Control-Allow-Methods": ["{http.request.header.Access-Control-Request-Method}"],
        "Access-Control-Allow-Headers": ["{http.request.header.Access-Control-Request-Headers}"],
        "Access-Control-Allow-Private-Network": ["true"],
        "Access-Control-Max-Age": ["600"],
    }
    preflight = {"method": ["OPTIONS"], "header": is_listed}
    return [
        {
            "match": [{"header": is_listed}],
            "handle": [{"handler": "headers", "response": {"set": always}}],
        },
        {
            "match": [preflight],
            "handle": [{"handler": "static_response", "status_code": 204, "headers": allowed}],
        },
    ]
