"""Keeps the ways into a node right at every point of an `up`, since it may end at any of them.

Who is let in follows the stack file from the start. Where they are led follows what is served.
"""

from __future__ import annotations

import functools

from gpunode.common import Json
from gpunode.node import services
from gpunode.node.access import gateway, tunnel_keys
from gpunode.node.access.base_job import BaseJob
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.router import running, table
from gpunode.node.serving import live_config, served

_RELOAD_SECONDS = 10


def _admit_to_router(job: BaseJob, keys: dict[str, str]) -> None:
    has_changed = table.admit_only(job, keys, job.params.get("router_clients"))
    router = served.router(job.layout)
    # One that does not run reads the file when it starts.
    if has_changed and router and services.manager(job.layout).pid(table.NAME):
        running.await_table(job.layout, router["port"], _RELOAD_SECONDS)


def admit(job: BaseJob) -> None:
    """Gives the router, the proxies and the gateway today's keys.

    That includes those of them that have left the stack file, and still run.
    """
    keys = job.secrets.get("api_keys", {})
    if not (everyones := keys | job.secrets.get("router_keys", {})):
        return
    _admit_to_router(job, everyones)
    admit_only = functools.partial(live_config.admit_only, list(keys.values()))
    recorded = served.gateway(job.layout)
    pins = recorded.get("client_keys", {}) if recorded else {}

    def in_gateway(document: Json) -> None:
        if keys and (not recorded or gateway.checks_keys(recorded)):
            admit_only(document)
        gateway.set_client_keys(document, [pins[name] for name in pins if name in everyones])

    if keys:
        live_config.edit_proxies(job, admit_only)
    live_config.edit_gateway(job, in_gateway)


def follow(job: Job) -> None:
    """Leads the gateway and the tunnel keys to the engines and the router that are served now."""

    def lead(document: Json) -> None:
        router = served.router_port(job.layout, served.gateway(job.layout))
        gateway.set_served(document, served.ports(job.layout), router)

    live_config.edit_gateway(job, lead)
    if (base := StepFiles(job.layout, "base")).read():
        base_job = base.job(base.recorded_request(), job.sink)
        if tunnel_keys.are_in_place(base_job):
            tunnel_keys.apply(base_job)
