"""Runs a Caddy on a configuration. A change lets the answers in flight finish."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Callable
from pathlib import Path

from gpunode.common.params.tools import ToolSettings
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.install import tools
from gpunode.node.job.context import TAIL_LINES, Job
from gpunode.node.serving import proxy
from gpunode.node.serving.liveness import service as liveness
from gpunode.node.serving.liveness.watch import Probe
from gpunode.node.system import processes
from gpunode.node.system.explain import first_fatal

_RELOAD_SECONDS = 5


def configuration_file(manager: services.Manager, name: str) -> Path:
    return manager.folder(name) / proxy.FILE


def converge(
    job: Job,
    service: services.Service,
    settings: ToolSettings,
    text: str,
    revision: str,
    port: int,
    before_starting: Callable[[], None] = lambda: None,
) -> None:
    """Makes a Caddy run the configuration `text`: by a reload if possible, else by a restart.

    This adds the command to `service`. Caddy names the revision that it runs on the loopback
    `port`, and we wait until that is `revision`.
    """
    manager, name = services.manager(job.layout), service.name
    path = configuration_file(manager, name)
    manager.write_private(path, text, service.user)
    command = [str(tools.caddy(job, settings)), "run", "--config", str(path)]
    log_start = manager.log(name, None, 1)[1]

    def is_current() -> bool:
        return proxy.running_revision(port) == revision

    if (
        not manager.converge(job, dataclasses.replace(service, command=command), before_starting)
        and not is_current()
    ):
        if pid := manager.pid(name):
            os.kill(pid, signal.SIGUSR1)
        if not processes.wait_until(is_current, _RELOAD_SECONDS):
            before_starting()
            manager.restart(job, name)
    pid = manager.pid(name)
    processes.wait_until(lambda: is_current() or manager.has_died(name, pid), 60)
    if not is_current():
        lines = manager.log(name, log_start, 200)[0]
        reason = first_fatal(lines) or "see gpunode logs"
        raise StepError(
            f"the {name.partition('.')[0]} did not start: {reason}", lines[-TAIL_LINES:]
        )
    # It names no ports: a Caddy answers at once, however many clients it has.
    liveness.watch(job, name, Probe(port))
