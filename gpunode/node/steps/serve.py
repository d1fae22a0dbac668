"""Switches an engine and its proxy to new settings, tests them, and goes back if they fail."""

from __future__ import annotations

import time
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.changes import affecting_service
from gpunode.common.params.serve import (
    Figures,
    PauseResult,
    RestoreResult,
    ServeParams,
    ServeResult,
)
from gpunode.common.params.step import Nothing
from gpunode.common.protocol import RESTART, RESUMED
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.access import entrances
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import TAIL_LINES
from gpunode.node.job.records import StepFiles
from gpunode.node.limits import parking
from gpunode.node.limits.folder import Folder
from gpunode.node.serving import gate, proxy, restart, resumed, served
from gpunode.node.serving.drain import Drain
from gpunode.node.serving.endpoint import Endpoint, ServeJob
from gpunode.node.system.explain import first_fatal

_ROLLBACK_SECONDS = 1800  # a large model loads for a long time


def _endpoint(job: ServeJob, params: ServeParams) -> Endpoint:
    """Returns the endpoint, whose proxy counts use exactly if the node's watchdog needs that."""
    return Endpoint(job, {**params, "counts_use": Folder(job.layout).watches_use()})


def check(job: ServeJob) -> list[str]:
    endpoint, memory = Endpoint(job, job.params), job.remembered
    drift = files.differing(memory["files"])
    for name in endpoint.services:
        drift += endpoint.manager.problems(name)
    if not drift:
        drift += endpoint.problems()
        revision: str | None = memory.get("proxy_revision")
        if not endpoint.is_worker and proxy.running_revision(job.params["port"]) != revision:
            drift.append("the proxy runs with other settings")
    drift += [f"the model {name} is not served" for name in endpoint.engine.unpublished_models()]
    if parking.resume_mark(job.layout, job.name).exists():
        drift.append("it has not been tested since the node was resumed")
    return list(dict.fromkeys(drift))


def apply(job: ServeJob) -> ServeResult:
    gate.open_abandoned(job.layout)
    endpoint = _endpoint(job, job.params)
    previous, before = job.previous_params, job.previous_result
    figures: dict[str, Figures] = before.get("tests", {}) if before else {}
    replaced: dict[str, float] = before.get("replaced", {}) if before else {}
    # A run that was cut off may have switched without testing.
    untested = job.layout.steps / job.name / "untested"
    resume_mark = parking.resume_mark(job.layout, job.name)
    is_new = not previous or affecting_service(previous) != affecting_service(job.params)
    if is_new or untested.exists() or resume_mark.exists():
        figures = {}
    # One that merely goes on running needs nothing of what a leaving engine holds.
    takes_over = is_new or untested.exists() or not endpoint.manager.pid(endpoint.engine_name)
    untested.touch()
    resume_mark.unlink(missing_ok=True)
    with Drain(job) as drain:
        try:
            leaving = _pause_leaving_engines(job, drain) if takes_over else []
            changed = endpoint.switch(drain)
            models = endpoint.engine.models
            due = [model for model in models if model in changed or model["name"] not in figures]
            figures |= endpoint.test(due)
        except Exception as error:
            raise _failure(job, endpoint, drain, error) from error
        if endpoint.engine.other_models():
            with endpoint.engine.ledger.locked(job):
                endpoint.engine.withdraw_other_models()
    # They must not come back with a reboot, even if this `up` never gets to its deletions.
    for name in leaving:
        for service in _services_of(name, endpoint.manager):
            endpoint.manager.remove(job, service)
    untested.unlink()
    _log_mark(job).unlink(missing_ok=True)
    job.memory["files"] = files.checksums(endpoint.watched_files())
    endpoint.engine.prune()
    # The times tell `gpunode` which of the engines in the state still serve.
    now = time.time()
    return {"tests": figures, "time": now, "replaced": replaced | dict.fromkeys(leaving, now)}


def _failure(job: ServeJob, endpoint: Endpoint, drain: Drain, error: Exception) -> StepError:
    """Takes the settings that failed out of service, and returns the error to raise."""
    lines = endpoint.engine_log()
    cause = first_fatal(lines)
    problem = f"{error}: {cause}" if cause else str(error)
    log = getattr(error, "log", None) or lines[-TAIL_LINES:]
    restores_later: bool = job.context.get("restores_later", False)
    if restores_later:
        endpoint.manager.pause(endpoint.engine_name)  # the drain ends with this run
        return StepError(problem, log)
    return StepError(f"{problem}. {_roll_back(job, endpoint, drain)}", log)


def _services_of(engine: str, manager: services.Manager) -> list[str]:
    return [name for name in (f"proxy.{engine}", f"engine.{engine}") if name in manager.names()]


def _leaving_engines(job: ServeJob) -> list[str]:
    """Returns the engines that have services on the node, but have left the stack file."""
    names = [name.partition(".") for name in services.manager(job.layout).names()]
    present = {engine for kind, _, engine in names if kind in ("engine", "proxy")}
    return sorted(present - set(job.context["engines"]))


def _pause_leaving_engines(job: ServeJob, drain: Drain) -> list[str]:
    """Stops the engines that left the stack file, and returns their names.

    Pulumi deletes last, and until then they would hold the GPU, and perhaps our port.
    """
    manager, leaving = services.manager(job.layout), _leaving_engines(job)
    for name in leaving:
        drain.refuse(name)
    for name in leaving:
        drain.wait(name)
        for service in _services_of(name, manager):
            job.note(f"stopping {service}, which left the stack file")
            manager.pause(service)
    return leaving


def _serve_as_recorded(job: ServeJob, drain: Drain) -> None:
    """Serves the last settings that passed, with today's keys so that revoked ones stay out."""
    assert job.previous_params
    previous = _endpoint(job, job.previous_params)
    previous.switch(drain, _ROLLBACK_SECONDS)
    job.memory["files"] = files.checksums(previous.watched_files())
    StepFiles(job.layout, job.name).amend_memory(job.memory)
    previous.engine.withdraw_other_models()
    previous.test([])


def _roll_back(job: ServeJob, failed: Endpoint, drain: Drain) -> str:
    """Goes back to what served before, and returns sentences that say how that went."""
    if job.previous_params:
        job.note("going back to the previous settings")
        try:
            _serve_as_recorded(job, drain)
            said = ["The previous settings are serving again."]
        except Exception as error:
            said = [f"The previous settings do not work either: {error}."]
    else:
        failed.stop()
        said = ["It is stopped."]
    for name in _leaving_engines(job):
        stored = StepFiles(job.layout, f"serve.{name}")
        if not (params := served.engine(job.layout, name)):
            continue
        former = ServeJob(
            job.layout,
            stored.name,
            params,
            job.secrets,
            job.context,
            stored.last_success(),
            job.sink,
        )
        try:
            with job.exclusively(stored.name):  # several new engines may fail at once
                _serve_as_recorded(former, drain)
            said.append(f"What it was to replace is started again: {name}.")
        except Exception as error:
            said.append(f"{name}, which it was to replace, does not work either: {error}.")
    return " ".join(said)


def remove(job: ServeJob) -> None:
    with Drain(job) as drain:
        drain.wait(job.params["name"])
        Endpoint(job, job.params).stop()
    entrances.follow(job)


# The phases in which `gpunode.remote.cluster` switches all nodes together. None changes the record.


def prepare(job: ServeJob) -> Nothing:
    """Raises for any problem that can be found without stopping anything."""
    endpoint = Endpoint(job, job.params)
    endpoint.engine.service(endpoint.engine_name)
    return {}


def _log_mark(job: ServeJob) -> Path:
    return job.layout.steps / job.name / "joined.json"


def pause(job: ServeJob) -> PauseResult:
    """Drains and stops the engine. A head also does so for the engines that it replaces.

    If it has failed since it joined its cluster, this returns the cause.
    """
    endpoint, mark = Endpoint(job, job.params), files.read_json(_log_mark(job))
    _log_mark(job).unlink(missing_ok=True)
    endpoint.log_start = mark.get("log_start")
    cause = first_fatal(endpoint.engine_log()) if mark else None
    with Drain(job) as drain:
        drain.wait(job.params["name"])
        endpoint.manager.pause(endpoint.engine_name)
        if not endpoint.is_worker:  # one that leaves the cluster may have engines of its own now
            _pause_leaving_engines(job, drain)
    return {"cause": cause}


def join(job: ServeJob) -> Nothing:
    """Starts a worker, which then waits for its head."""
    endpoint = _endpoint(job, job.params)
    with Drain(job) as drain:
        _pause_leaving_engines(job, drain)
        endpoint.switch(drain)
    files.write_json(_log_mark(job), {"log_start": endpoint.log_start})
    return {}


def restore(job: ServeJob) -> RestoreResult:
    with Drain(job) as drain:
        return {"outcome": _roll_back(job, Endpoint(job, job.params), drain)}


CODE = StepCode(
    check,
    apply,
    remove,
    status=check,
    phases={
        "prepare": prepare,
        "pause": pause,
        "join": join,
        "restore": restore,
        RESTART: restart.run,
        RESUMED: resumed.await_answers,
    },
    after_saving=entrances.follow,
)
