"""Runs Prometheus' node exporter on loopback. A node serves without it, so failures only warn."""

from __future__ import annotations

from pathlib import Path

from gpunode.common import files
from gpunode.common.params.metrics import MetricsParams, MetricsResult
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node import services
from gpunode.node.install import installations, tools
from gpunode.node.install.releases import Release, for_architecture
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job
from gpunode.node.serving import loopback
from gpunode.node.system import accounts, machine, processes
from gpunode.node.system.explain import trial_run

MetricsJob = Job[MetricsParams]

_NAME = "node-exporter"


def _answers(job: MetricsJob) -> bool:
    try:
        with loopback.request(job.params["port"], "/metrics", timeout=20) as response:
            return b"node_exporter_build_info" in response.read()
    except loopback.NoAnswer:
        return False


def _folder(job: MetricsJob) -> Path:
    return job.layout.tools / f"{_NAME}-{files.fingerprint(job.params['exporter'])}"


def _install(job: MetricsJob) -> Path:
    settings = job.params["exporter"]
    version, binary = settings["version"], _folder(job) / "node_exporter"
    name = f"node_exporter-{version}.linux-{for_architecture('amd64', 'arm64')}.tar.gz"
    release = Release(job, "prometheus/node_exporter", f"v{version}", settings)
    tools.unpack_release(job, release.asset(name, "sha256sums.txt"), binary.parent, strip=1)
    return binary


def check(job: MetricsJob) -> list[str]:
    manager = services.manager(job.layout)
    if _NAME in manager.names():
        return manager.problems(_NAME)
    return [] if _answers(job) else ["no node exporter runs"]


def _start(job: MetricsJob, manager: services.Manager) -> None:
    port = job.params["port"]
    if not manager.pid(_NAME) and machine.is_taken(port):
        raise StepError(f"another program has its port {port}")
    binary = installations.ensure(
        job, _folder(job), lambda: _install(job), lambda main: trial_run(job, [main, "--version"])
    )
    home = accounts.ensure_with_home(job, accounts.GATEWAY)
    command = [str(binary), f"--web.listen-address=127.0.0.1:{port}"]
    manager.converge(job, services.Service(_NAME, command, folder=home, user=accounts.GATEWAY))
    if not processes.wait_until(lambda: _answers(job), 30):
        raise StepError("it does not answer; see gpunode logs")


def apply(job: MetricsJob) -> MetricsResult:
    manager = services.manager(job.layout)
    if not manager.pid(_NAME) and _answers(job):
        job.note("a node exporter runs already, and is kept")
        remove(job)
        return {"exporter": "kept"}
    try:
        _start(job, manager)
    except Stopped:
        raise
    except StepError as error:
        remove(job)
        job.warn(f"the node exporter could not be set up: {error}; the next up tries again")
        return {"exporter": "missing"}
    return {"exporter": "installed"}


def remove(job: MetricsJob) -> None:
    if _NAME in (manager := services.manager(job.layout)).names():
        manager.remove(job, _NAME)


CODE = StepCode(check, apply, remove, is_interruptible=True)
