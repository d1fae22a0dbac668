"""Switches an engine and its proxy to new settings, tests them, and goes back if they fail."""

from __future__ import annotations

from pathlib import Path

from gpunode.node import Json, files, loopback, parking, proxy, services
from gpunode.node.endpoint import Endpoint
from gpunode.node.errors import StepError
from gpunode.node.explain import first_fatal
from gpunode.node.job import TAIL_LINES, Job

INTERRUPTIBLE = False

_ROLLBACK_SECONDS = 1800  # a large model loads for a long time


def check(job: Job) -> list[str]:
    endpoint, memory = Endpoint(job, job.params), job.remembered
    drift = files.differing(memory["files"])
    for name in endpoint.services:
        drift += endpoint.manager.problems(name)
    if not drift and not endpoint.is_worker:
        if proxy.running_revision(job.params["port"]) != memory["proxy_revision"]:
            drift.append("the proxy runs with other settings")
        if loopback.status_of(job.params["engine_port"], endpoint.engine.READY_PATH) != 200:
            drift.append("the engine is not ready")
    drift += [f"the model {name} is not served" for name in endpoint.engine.unpublished_models()]
    if parking.resume_mark(job.layout, job.name).exists():
        drift.append("it has not been tested since the node was resumed")
    return list(dict.fromkeys(drift))


def apply(job: Job) -> Json:
    endpoint = Endpoint(job, job.params)
    figures = job.record.get("result", {}).get("tests", {})
    # A run that was cut off may have switched without testing.
    untested = job.layout.steps / job.name / "untested"
    resumed = parking.resume_mark(job.layout, job.name)
    if (
        untested.exists()
        or resumed.exists()
        or not job.record
        or _serving(job.record["params"]) != _serving(job.params)
    ):
        figures = {}
    untested.touch()
    resumed.unlink(missing_ok=True)
    paused = _pause_leaving_engines(job, endpoint.manager)
    try:
        changed = endpoint.switch()
        models = endpoint.engine.models
        figures |= endpoint.test([m for m in models if m in changed or m["name"] not in figures])
    except Exception as error:
        lines = endpoint.engine_log()
        cause = first_fatal(lines)
        problem = f"{error}: {cause}" if cause else str(error)
        log = getattr(error, "log", None) or lines[-TAIL_LINES:]
        if job.context.get("restores_later"):
            raise StepError(problem, log) from error
        outcome = _roll_back(job, endpoint)
        for name in paused:
            endpoint.manager.restart(job, name)
        if paused:
            outcome = f"{outcome} What it was to replace is started again."
        raise StepError(f"{problem}. {outcome}", log) from error
    untested.unlink()
    _log_mark(job).unlink(missing_ok=True)
    job.memory["files"] = files.checksums(endpoint.watched_files())
    endpoint.engine.prune()
    return {"tests": figures}


def _pause_leaving_engines(job: Job, manager: services.Manager) -> list[str]:
    """Pulumi deletes last, and until then they would hold the GPU, and perhaps our port."""
    serving = [name for name in manager.names() if name.startswith(("engine.", "proxy."))]
    others = [name for name in serving if name.partition(".")[2] not in job.context["engines"]]
    leaving = list(filter(manager.pid, others))
    for name in leaving:
        job.note(f"stopping {name}, which left the stack file")
        manager.pause(name)
    return leaving


def _serving(params: Json) -> Json:
    return {key: value for key, value in params.items() if key != "clients"}


def _roll_back(job: Job, failed: Endpoint) -> str:
    if not job.record:
        failed.stop()
        return "It is stopped."
    job.note("going back to the previous settings")
    try:
        previous = Endpoint(job, job.record["params"])
        previous.switch(_ROLLBACK_SECONDS)
        previous.engine.withdraw_other_models()
        previous.test([])
    except Exception as error:
        return f"The previous settings do not work either: {error}."
    return "The previous settings are serving again."


def remove(job: Job) -> None:
    Endpoint(job, job.params).stop()


# The phases in which `gpunode.remote.cluster` switches all nodes together. None changes the record.


def prepare(job: Job) -> Json:
    """Fails on what can be known without stopping anything."""
    endpoint = Endpoint(job, job.params)
    endpoint.engine.service(endpoint.engine_name)
    return {}


def _log_mark(job: Job) -> Path:
    return job.layout.steps / job.name / "joined.json"


def pause(job: Job) -> Json:
    """Returns the `cause`, if the engine has failed since it joined."""
    endpoint, mark = Endpoint(job, job.params), files.read_json(_log_mark(job))
    _log_mark(job).unlink(missing_ok=True)
    endpoint.log_start = mark.get("log_start")
    cause = first_fatal(endpoint.engine_log()) if mark else None
    endpoint.manager.pause(endpoint.engine_name)
    return {"cause": cause}


def join(job: Job) -> Json:
    endpoint = Endpoint(job, job.params)
    _pause_leaving_engines(job, endpoint.manager)
    endpoint.switch()
    files.write_json(_log_mark(job), {"log_start": endpoint.log_start})
    return {}


def restore(job: Job) -> Json:
    return {"outcome": _roll_back(job, Endpoint(job, job.params))}
