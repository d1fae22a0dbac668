"""Installs an engine and its proxy beside whatever runs. `serve` switches to them."""

from __future__ import annotations

from gpunode.common.params.engine import EngineParams, EngineResult
from gpunode.common.params.models import without_models
from gpunode.common.params.step import Context, Nothing, Secrets
from gpunode.node import engines, services
from gpunode.node.install import installations, tools
from gpunode.node.job.alongside import alongside
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job

EngineJob = Job[EngineParams, Context, Secrets, Nothing, EngineResult]


def _engine(job: EngineJob) -> engines.Engine:
    return engines.to_prepare(job, without_models(job.params))


def check(job: EngineJob) -> list[str]:
    engine = _engine(job)
    folders = {
        job.params["type"]: engine.installation,
        "Caddy": tools.caddy_folder(job.layout, job.params["caddy"]),
    }
    if job.layout.kind != "systemd":
        folders["supervisor"] = tools.package_folder(job.layout, tools.SUPERVISOR)
    mains = {name: installations.installed(folder) for name, folder in folders.items()}
    missing = [name for name, main in mains.items() if not main]
    if (main := mains[job.params["type"]]) and not engine.is_whole(main):
        missing.append(job.params["type"])
    return [f"{name} is missing or was changed" for name in missing]


def apply(job: EngineJob) -> EngineResult:
    def install_helpers(own: Job) -> None:
        tools.caddy(own, job.params["caddy"])
        services.manager(job.layout).prepare(own)

    engine = _engine(job)
    with alongside(job, install_helpers):
        binary = engine.ensure_installed(in_doubt=True)
        engine.expect_supported(binary)
    return {"binary": str(binary)}


def remove(job: EngineJob) -> None:
    _engine(job).uninstall_all()


CODE = StepCode(check, apply, remove, is_interruptible=True)
