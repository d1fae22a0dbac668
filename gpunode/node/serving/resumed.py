"""Tests an engine that a boot or a resume has started. It changes none of its settings."""

from __future__ import annotations

import itertools
import time

from gpunode.common.params.step import Nothing
from gpunode.common.step_errors import StepError
from gpunode.node.job.context import TAIL_LINES
from gpunode.node.limits import parking
from gpunode.node.serving import gate, proxy
from gpunode.node.serving.endpoint import Endpoint, ServeJob
from gpunode.node.system import processes
from gpunode.node.system.explain import first_fatal

_BOOT_SECONDS = 120  # SSH may answer well before the services start
_TRIES = 3  # at boot, an engine may start before its GPU or its peers are there


def _await_services(endpoint: Endpoint) -> None:
    def have_started() -> bool:
        endpoint.job.progress("waiting for its services to start")
        if not all(map(endpoint.manager.pid, endpoint.services)):
            return False
        return endpoint.is_worker or bool(proxy.running_revision(endpoint.params["port"]))

    if not processes.wait_until(have_started, _BOOT_SECONDS):
        raise StepError(f"the services of {endpoint.params['name']} do not start")


def _await_engine(endpoint: Endpoint) -> None:
    for tries in itertools.count(1):
        _await_services(endpoint)
        if endpoint.is_worker or not (failure := endpoint.failure_to_start()):
            return
        if tries == _TRIES:
            raise StepError(failure)
        time.sleep(1)


def await_answers(job: ServeJob) -> Nothing:
    """Waits until the engine has loaded, and runs the inference test on each of its models."""
    gate.open_abandoned(job.layout)
    endpoint = Endpoint(job, job.params)
    try:
        _await_engine(endpoint)
        endpoint.test(endpoint.engine.models)
    except StepError as error:
        lines = endpoint.engine_log()
        cause = first_fatal(lines[-TAIL_LINES:])
        raise StepError(f"{error}: {cause}" if cause else str(error), lines[-TAIL_LINES:]) from None
    parking.resume_mark(job.layout, job.name).unlink(missing_ok=True)
    return {}
