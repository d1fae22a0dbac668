"""Writes Prometheus' configuration for a stack. It names the files of a client's profile."""

import json
from collections.abc import Collection, Iterable

from gpunode.common import Json
from gpunode.plan.nodes import Exposure, NodePlan

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "client.crt", "client.key"


def client_of(clients: Collection[str]) -> str:
    """Returns the client with whose API key Prometheus scrapes."""
    return next((name for name in ("prometheus", "default") if name in clients), min(clients))


def _job(name: str, exposure: Exposure, scheme: str, key: str) -> Json:
    tls = {} if scheme == "http" or exposure.has_domain else {"ca_file": AUTHORITY_FILE}
    if exposure.mutual_tls:
        tls |= {"cert_file": CERTIFICATE_FILE, "key_file": KEY_FILE}
    return {
        "job_name": name,
        "scheme": scheme,
        "authorization": {"credentials": key},
        **({"tls_config": tls} if tls else {}),
        "static_configs": [],
    }


def _router_job(exposure: Exposure, origin: str, key: str) -> Json:
    scheme, _, target = origin.partition("://")
    # No group's job can have this name.
    job = _job("gpunode_router", exposure, scheme, key)
    return job | {"static_configs": [{"targets": [target], "labels": {"instance": "router"}}]}


def configuration(
    origins: Iterable[tuple[NodePlan, str]], key: str, router: tuple[Exposure, str] | None = None
) -> str:
    """Returns the file's text. It is JSON, which Prometheus reads as YAML."""
    jobs: dict[str, Json] = {}
    for node, origin in origins:
        scheme, _, target = origin.partition("://")
        job = jobs.setdefault(node.group, _job(f"gpunode-{node.group}", node.exposure, scheme, key))
        for engine, path in node.exposure.metrics.items():
            labels = {"__metrics_path__": path, "instance": node.name, "group": node.group}
            labels |= {"engine": engine} if engine else {}
            job["static_configs"].append({"targets": [target], "labels": labels})
    more = [_router_job(*router, key)] if router else []
    return json.dumps({"scrape_configs": [*jobs.values(), *more]}, indent=2) + "\n"
