"""Restarts an engine as it is, behind a closed gate, for `gpunode restart`.

It is a run of the engine's `serve` step. So it goes on without the operator, and takes turns with
that step's other runs.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpunode.common import files, protocol
from gpunode.common.params.serve import ClusterRank
from gpunode.common.params.step import Nothing
from gpunode.common.protocol import RESTART
from gpunode.common.step_errors import StepError
from gpunode.node.job.context import TAIL_LINES
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import loopback
from gpunode.node.serving.drain import Drain
from gpunode.node.serving.endpoint import Endpoint, ServeJob
from gpunode.node.system import processes
from gpunode.node.system.explain import first_fatal

WORKERS_SECONDS = 120  # after that, a head starts without word of its workers
_PROXY_SECONDS = 30


def _go_ahead(layout: Layout, step: str) -> Path:
    return layout.steps / step / "workers-restarted"


def start_head(layout: Layout, step: str) -> None:
    _go_ahead(layout, step).touch()


def _await_switches(job: ServeJob) -> None:
    """Waits while an `up` switches another engine, which may be taking this one's place."""
    others = [s for s in StepFiles.all(job.layout) if s.read().get("kind") == "serve"]
    for other in others:
        while (run := other.run_under_way()) and run["action"] != RESTART:
            job.progress(f"waiting for {other.name}")
            time.sleep(0.5)


def _as_it_was_tested(job: ServeJob) -> Endpoint:
    """Returns the endpoint, unless its service would start with settings that never passed."""
    if job.previous_params:
        endpoint = Endpoint(job, job.previous_params)
        manager, name = endpoint.manager, endpoint.engine_name
        own = {str(manager.script(name)), str(manager.definition(name))}
        known = {path: digest for path, digest in job.remembered["files"].items() if path in own}
        is_mid_switch = StepFiles(job.layout, job.name).last_change().get("action") == "pause"
        if not (is_mid_switch or files.differing(known)):
            return endpoint
    raise StepError("a change of it is under way or unfinished; run pulumi up to its end")


def _expect_running(layout: Layout) -> None:
    if layout.parked_file.exists():
        raise StepError("the node has been parked meanwhile")


def _await_workers(job: ServeJob) -> None:
    """Keeps a head stopped until its workers have restarted, since those would join and leave."""
    go_ahead = _go_ahead(job.layout, job.name)
    go_ahead.unlink(missing_ok=True)
    job.note(protocol.HEAD_IS_STOPPED)
    if not processes.wait_until(go_ahead.exists, WORKERS_SECONDS):
        job.warn("no word came from the other nodes, so the head starts without it")
    go_ahead.unlink(missing_ok=True)


def _stop_and_start(job: ServeJob, endpoint: Endpoint) -> None:
    manager, name = endpoint.manager, endpoint.engine_name
    cluster: ClusterRank | None = endpoint.params.get("cluster")
    job.note(f"restarting {name}")
    try:
        manager.pause(name)
        if cluster and cluster["size"] > 1 and not endpoint.is_worker:
            _await_workers(job)
    finally:  # also if the run is stopped, which must not leave the engine down
        _expect_running(job.layout)
        endpoint.log_start = manager.log(name, None, 1)[1]
        manager.restart(job, name)
        if (started := manager.folder(name) / "started").exists():
            os.utime(started)  # restarts are counted from here


def _revive_proxy(job: ServeJob, endpoint: Endpoint) -> None:
    if not endpoint.manager.pid(endpoint.proxy_name):
        job.note(f"starting {endpoint.proxy_name}")
        endpoint.manager.restart(job, endpoint.proxy_name)
    port = endpoint.params["port"]
    processes.wait_until(lambda: loopback.status_of(port, "/healthz"), _PROXY_SECONDS)


def run(job: ServeJob) -> Nothing:
    _await_switches(job)
    endpoint = _as_it_was_tested(job)
    if endpoint.is_worker:  # it has no proxy, and is tested through its head
        _stop_and_start(job, endpoint)
        return {}
    with Drain(job) as drain:
        drain.wait(endpoint.params["name"])
        _expect_running(job.layout)
        try:
            with endpoint.engine.starting():
                _stop_and_start(job, endpoint)
                endpoint.await_engine()
            _revive_proxy(job, endpoint)
            endpoint.test(endpoint.engine.models)
        except StepError as error:
            lines = endpoint.engine_log()
            problem = f"{error}: {cause}" if (cause := first_fatal(lines)) else str(error)
            raise StepError(problem, error.log or lines[-TAIL_LINES:]) from None
    return {}
