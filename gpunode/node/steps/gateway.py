"""Runs the gateway, and sees that it has its certificate."""

from __future__ import annotations

import contextlib

from gpunode.common import files
from gpunode.common.params.gateway import GatewayMemory, GatewayParams, GatewaySecrets
from gpunode.common.params.step import Context, Nothing
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.access import entrances, gateway
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job
from gpunode.node.serving import caddy, proxy, served
from gpunode.node.system import accounts, network, processes, reach

GatewayJob = Job[GatewayParams, Context, GatewaySecrets, GatewayMemory]

_NAME = "gateway"
_ISSUING_SECONDS = 120


def _has_certificate(params: GatewayParams) -> bool:
    domain = params.get("acme", {}).get("domain")
    found = reach.look_at("127.0.0.1", params["port"], has_tls=True, name=domain)
    return bool(found.get("certificate"))


def check(job: GatewayJob) -> list[str]:
    drift = files.differing(job.remembered["files"]) + services.manager(job.layout).problems(_NAME)
    if not drift and proxy.running_revision(job.params["inner_port"]) != job.remembered["revision"]:
        drift.append("the gateway runs with other settings")
    if network.admitted(job.params) != job.remembered["admitted"]:
        drift.append("the way to a control plane has changed")
    return drift


def _await_certificate(job: GatewayJob, manager: services.Manager, log_start: str | None) -> None:
    domain, complaints = job.params["acme"]["domain"], list[str]()

    def is_settled() -> bool:
        job.progress(f"waiting for the certificate of {domain}")
        lines = manager.log(_NAME, log_start, 200)[0]
        complaints[:] = [line for line in lines if "could not get certificate" in line]
        return bool(complaints) or _has_certificate(job.params)

    processes.wait_until(is_settled, _ISSUING_SECONDS)
    if not _has_certificate(job.params):
        manager.pause(_NAME)  # so that it does not use up the authority's patience
        raise StepError(
            f"the authority gave no certificate for {domain}; point that name at "
            f"{job.params['points_at']}, see that port 80 there is free, and run pulumi up again",
            complaints[-1:],
        )


def _run(job: GatewayJob, params: GatewayParams, text: str, revision: str) -> None:
    service = services.Service(
        _NAME,
        [],
        folder=accounts.ensure_with_home(job, accounts.GATEWAY),
        user=accounts.GATEWAY,
        binds_low_ports=bool(params.get("acme")) or params.get("port", 1024) < 1024,
    )
    caddy.converge(job, service, params["caddy"], text, revision, params["inner_port"])


def _switch(job: GatewayJob, manager: services.Manager, text: str, revision: str) -> None:
    params, log_start = job.params, manager.log(_NAME, None, 1)[1]
    _run(job, params, text, revision)
    if params.get("acme"):
        _await_certificate(job, manager, log_start)
    elif gateway.has_tls(params) and not _has_certificate(params):
        raise StepError("the gateway shows no certificate", manager.log(_NAME, log_start, 15)[0])


def apply(job: GatewayJob) -> Nothing:
    params, manager = job.params, services.manager(job.layout)
    admitted, path = network.admitted(params), caddy.configuration_file(manager, _NAME)
    engines, router = served.ports(job.layout), served.router_port(job.layout, params)
    text, revision = gateway.configuration(params, job.secrets, admitted, engines, router)
    # The base step has already taken revoked keys out of it.
    before = job.previous_params
    is_intact = before and not files.differing(job.remembered["files"])
    previous = path.read_text() if is_intact else ""
    try:
        _switch(job, manager, text, revision)
    except StepError as error:
        if before and previous:
            job.note("going back to the previous settings")
            with contextlib.suppress(StepError):
                _run(job, before, previous, job.remembered["revision"])
                error = StepError(f"{error}. The previous settings are serving again.", error.log)
        raise error from None
    watched = [manager.script(_NAME), manager.definition(_NAME), path]
    job.memory = {"revision": revision, "admitted": admitted, "files": files.checksums(watched)}
    return {}


def remove(job: GatewayJob) -> None:
    services.manager(job.layout).remove(job, _NAME)
    entrances.follow(job)


CODE = StepCode(
    check, apply, remove, is_interruptible=True, status=check, after_saving=entrances.follow
)
