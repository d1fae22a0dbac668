"""The configuration of the gateway: the one Caddy that listens beyond loopback.

It ends TLS, turns strangers away, and passes `/ENGINE/...` on to that engine's proxy, which
checks key and route. So a change of who is admitted never touches an engine. On the router's node,
all other paths but the metrics' go to the router, which likewise checks the key.
"""

from __future__ import annotations

import json
import re

from gpunode.common import Json, files
from gpunode.common.params.gateway import GatewayParams, GatewaySecrets
from gpunode.node.serving import proxy, replies

_NODE_ITSELF = ["127.0.0.1/32", "::1/128"]
_CLIENTS_KEY = "{http.request.tls.client.public_key_sha256}"
_ROUTER_WAIT = "15s"  # more than a restart of the router takes
_HEALTH: Json = {
    "match": [{"path": ["/healthz"], "method": ["GET", "HEAD"]}],
    "handle": [{"handler": "static_response", "body": "ok"}],
}


def _unless(matcher: Json) -> Json:
    return {
        "match": [{"not": [matcher]}],
        "handle": [{"handler": "static_response", "abort": True}],
    }


def _to_port(port: int, **headers: Json) -> Json:
    return {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"127.0.0.1:{port}"}],
        "headers": {**headers, "response": replies.CLOSE_AFTER_AN_ERROR},
    }


def _forward(match: Json, rewrite: Json, port: int, **headers: Json) -> Json:
    handlers = [{"handler": "rewrite", **rewrite}, _to_port(port, **headers)]
    return {"match": [match], "handle": handlers}


def _engine_routes(engines: dict[str, int]) -> list[Json]:
    return [
        _forward(
            {"vars_regexp": {"{http.request.uri}": {"pattern": f"^/{re.escape(name)}/"}}},
            {"strip_path_prefix": f"/{name}"},
            port,
        )
        for name, port in sorted(engines.items())
    ]


def _router_route(port: int) -> Json:
    # Caddy flushes streams as they come. With flush_interval it would not notice a client leave.
    forward = {**_to_port(port), "load_balancing": {"try_duration": _ROUTER_WAIT}}
    away = replies.unavailable("the router is down; try again")
    guarded = {"routes": [{"handle": [forward]}], "errors": {"routes": [{"handle": [away]}]}}
    return {
        "match": [{"not": [{"path": ["/_metrics/*"]}]}],
        "handle": [{"handler": "subroute", **guarded}],
    }


def _served_routes(engines: dict[str, int], router: int | None) -> list[Json]:
    return [*_engine_routes(engines), *([_router_route(router)] if router else [])]


def _is_served(route: Json) -> bool:
    first = route["handle"][0]
    return "strip_path_prefix" in first or "errors" in first


def set_served(document: Json, engines: dict[str, int], router: int | None) -> None:
    """Makes a configuration lead to these engines' proxies and this router, and to no others."""
    if outer := document["apps"]["http"]["servers"].get("outer"):
        kept = [route for route in outer["routes"] if not _is_served(route)]
        guards = sum("abort" in route["handle"][0] for route in kept)
        outer["routes"] = [*kept[:guards], *_served_routes(engines, router), *kept[guards:]]


def _only_clients(pins: list[str]) -> Json:
    return _unless({"vars": {_CLIENTS_KEY: sorted(pins)}})


def set_client_keys(document: Json, pins: list[str]) -> None:
    """Under mutual TLS, makes a configuration admit only the certificates with these keys."""
    for route in document["apps"]["http"]["servers"].get("outer", {}).get("routes", ()):
        if "abort" in route["handle"][0] and "vars" in route["match"][0]["not"][0]:
            route.update(_only_clients(pins))


def _metrics_routes(params: GatewayParams, keys: list[str]) -> list[Json]:
    # An engine's metrics come through its proxy, which wants the key too.
    keyless = {"/_metrics/node": {"request": {"delete": ["Authorization", "X-Api-Key"]}}}
    return [
        proxy.demand_key(keys, ""),
        *(
            _forward(
                {"path": [path], "method": ["GET"]},
                {"uri": "/metrics?"},
                port,
                **keyless.get(path, {}),
            )
            for path, port in sorted(params["metrics"].items())
        ),
        {
            "handle": [
                replies.refusal(404, "a URL here starts with an engine's name", "not_found", {})
            ]
        },
    ]


def _is_mutual(params: GatewayParams) -> bool:
    """Says whether clients must show a certificate. With an empty list of keys, none gets in."""
    return params.get("client_keys") is not None


def _policy(params: GatewayParams) -> Json:
    # A client that asks for an address sends no name to choose a certificate by.
    policy: Json = {} if params.get("acme") else {"certificate_selection": {"any_tag": ["node"]}}
    if _is_mutual(params):
        authority = {"provider": "inline", "trusted_ca_certs": _without_armour(params["authority"])}
        policy["client_authentication"] = {"ca": authority, "mode": "require_and_verify"}
    return policy


def _without_armour(pem: str) -> list[str]:
    return ["".join(body.split()) for body in re.findall(r"-----\n([^-]+)-----END", pem)]


def _certificates(params: GatewayParams, secrets: GatewaySecrets) -> Json:
    if not (acme := params.get("acme")):
        pair = {"certificate": params["certificate"], "key": secrets["key"], "tags": ["node"]}
        return {"certificates": {"load_pem": [pair]}}
    issuer: Json = {"module": "acme", "challenges": {"tls-alpn": {"disabled": True}}}
    written = {"ca": acme.get("url"), "email": acme.get("email")}
    issuer |= {key: value for key, value in written.items() if value}
    return {
        "certificates": {"automate": [acme["domain"]]},
        "automation": {"policies": [{"subjects": [acme["domain"]], "issuers": [issuer]}]},
    }


def _server(address: str, routes: list[Json]) -> Json:
    settings = {**proxy.SERVER, "read_header_timeout": "30s", "errors": replies.failures()}
    return {"listen": [address], **settings, "routes": routes}


def has_tls(params: GatewayParams) -> bool:
    return bool(params.get("certificate") or params.get("acme"))


def checks_keys(params: GatewayParams) -> bool:
    """Says whether it knows the clients' keys, so that a change of clients reloads it.

    A reload closes kept-alive connections, and can fail a request that is just being sent on one.
    """
    return bool(params["metrics"]) or not params.get("router")


def configuration(
    params: GatewayParams,
    secrets: GatewaySecrets,
    admitted: list[str],
    engines: dict[str, int],
    router: int | None = None,
) -> tuple[str, str]:
    """Returns the file's text, and the revision that a gateway names on its inner port with it."""
    keys = list(secrets["api_keys"].values()) if checks_keys(params) else []
    metrics = _metrics_routes(params, keys)
    servers = {"inner": _server(f"127.0.0.1:{params['inner_port']}", metrics)}
    apps: Json = {"http": {"servers": servers}}
    if params.get("port"):
        guards = [_unless({"remote_ip": {"ranges": [*admitted, *_NODE_ITSELF]}})]
        if _is_mutual(params):  # the authority also signs for agents and former clients
            guards.append(_only_clients(list(params["client_keys"].values())))
        address = f"{params.get('address', '')}:{params['port']}"
        servers["outer"] = _server(
            address, [*guards, *_served_routes(engines, router), _HEALTH, *metrics]
        )
    if has_tls(params):
        servers["outer"] |= {"tls_connection_policies": [_policy(params)], "strict_sni_host": False}
        servers["outer"]["protocols"] = ["h1", "h2"]
        apps["tls"] = _certificates(params, secrets)
    document = {"admin": proxy.NO_ADMIN, "apps": apps}
    proxy.keep_keys_out_of_the_log(document)
    revision = files.fingerprint(document)
    metrics[0]["handle"][0]["headers"][proxy.REVISION_HEADER] = [revision]
    return json.dumps(document, indent=1), revision
