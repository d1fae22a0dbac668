"""Switches an engine and its proxy to new settings, tests them, and goes back if they fail."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

from gpunode.node import Json, engines, files, loopback, processes, proxy, services, tools, trial
from gpunode.node.errors import StepError
from gpunode.node.explain import first_fatal
from gpunode.node.job import TAIL_LINES, Job

INTERRUPTIBLE = False

_ROLLBACK_SECONDS = 600
_RELOAD_SECONDS = 5


class Endpoint:
    """One engine behind its proxy, as one set of parameters describes them."""

    def __init__(self, job: Job, params: Json) -> None:
        self.job = job
        self.params = params
        self.engine = engines.of(job, params)
        self.manager = services.manager(job.layout)
        self.engine_name = f"engine.{params['name']}"
        self.proxy_name = f"proxy.{params['name']}"
        self.proxy_file = self.manager.folder(self.proxy_name) / "caddy.json"
        self._log_start: str | None = None

    def switch(self, patience: float = float("inf")) -> list[Json]:
        """Run with these settings. Returns the models that need testing because of it."""
        self._log_start = self.manager.log(self.engine_name, None, 1)[1]
        # The proxy comes first, so that a revoked key stays revoked whatever the engine does.
        self._switch_proxy()
        restarted = self.manager.converge(self.job, self.engine.service(self.engine_name))
        self._wait_for_engine(patience)
        published = self.engine.publish_models()
        return self.engine.models if restarted else published

    def _switch_proxy(self) -> None:
        port, keys = self.params["port"], list(self.job.secrets["api_keys"].values())
        text, revision = proxy.configuration(
            port, self.params["engine_port"], self.params["routes"], keys
        )
        self.manager.write_private(self.proxy_file, text)
        caddy = tools.caddy(self.job, self.params["caddy"])
        service = services.Service(
            self.proxy_name, [str(caddy), "run", "--config", str(self.proxy_file)]
        )
        log_start = self.manager.log(self.proxy_name, None, 1)[1]

        def is_current() -> bool:
            return proxy.running_revision(port) == revision

        if not self.manager.converge(self.job, service) and not is_current():
            # A reload lets the answers in flight finish.
            if pid := self.manager.pid(self.proxy_name):
                os.kill(pid, signal.SIGUSR1)
            if not processes.wait_until(is_current, _RELOAD_SECONDS):
                self.manager.restart(self.job, self.proxy_name)
        pid = self.manager.pid(self.proxy_name)
        processes.wait_until(lambda: is_current() or self._has_died(self.proxy_name, pid), 60)
        if not is_current():
            lines = self.manager.log(self.proxy_name, log_start, 200)[0]
            reason = first_fatal(lines) or "see gpunode logs"
            raise StepError(f"the proxy did not start: {reason}", lines[-TAIL_LINES:])
        self.job.memory["proxy_revision"] = revision

    def _has_died(self, name: str, pid: int | None) -> bool:
        return pid is None or self.manager.pid(name) != pid

    def _wait_for_engine(self, patience: float) -> None:
        pid, started = self.manager.pid(self.engine_name), time.monotonic()
        while True:
            ready = loopback.status_of(self.params["engine_port"], self.engine.READY_PATH) == 200
            if self._has_died(self.engine_name, pid):
                raise StepError("the engine ended while starting")
            if ready:
                return
            waited = time.monotonic() - started
            if waited > patience:
                raise StepError(f"the engine was not ready after {waited:.0f} s")
            self.job.progress(f"waiting for the engine to load ({waited:.0f} s)")
            time.sleep(0.2)

    def test(self, models: list[Json]) -> Json:
        port, key = self.params["port"], next(iter(self.job.secrets["api_keys"].values()))
        trial.demands_key(port)
        listed = trial.listed_models(port, key)
        for model in self.engine.models:
            if not self.engine.is_listed(model, listed):
                raise StepError(f"the engine lists {listed}, and not {model['name']}")
        figures = {}
        for model in models:
            name = model["name"]
            self.job.note(f"testing {name}")
            ask = trial.embed if self.engine.embeds(model) else trial.chat
            figures[name] = ask(port, key, name)
            if self.params["device"] == "gpu":
                self._expect_gpu(model)
            self.job.sink("result", trial.summary(name, figures[name]))
        return figures

    def _expect_gpu(self, model: Json) -> None:
        share = self.engine.gpu_share(model, self.engine_log())
        if share == 0:
            raise StepError(
                f"{model['name']} runs on the CPU, not the GPU; check nvidia-smi and that this "
                "build has CUDA, or write device: cpu"
            )
        if share < 1 and not self.params.get("partial_offload"):
            raise StepError(
                f"only {share:.0%} of {model['name']} is on the GPU; lower context, "
                "pick a smaller model, or write partial_offload: true"
            )

    def engine_log(self) -> list[str]:
        return self.manager.log(self.engine_name, self._log_start, 5000)[0]

    def watched_files(self) -> list[Path]:
        names = (self.engine_name, self.proxy_name)
        return [
            *map(self.manager.script, names),
            *map(self.manager.definition, names),
            *self.engine.service(self.engine_name).settings,
            self.proxy_file,
        ]

    def stop(self) -> None:
        for name in (self.proxy_name, self.engine_name):
            self.manager.remove(self.job, name)


def check(job: Job) -> list[str]:
    endpoint, memory = Endpoint(job, job.params), job.remembered
    drift = [
        f"{path} is missing or was changed"
        for path, digest in memory["files"].items()
        if files.checksum_if_present(Path(path)) != digest
    ]
    for name in (endpoint.engine_name, endpoint.proxy_name):
        drift += endpoint.manager.problems(name)
    if not drift:
        if proxy.running_revision(job.params["port"]) != memory["proxy_revision"]:
            drift.append("the proxy runs with other settings")
        if loopback.status_of(job.params["engine_port"], endpoint.engine.READY_PATH) != 200:
            drift.append("the engine is not ready")
    drift += [f"the model {name} is not served" for name in endpoint.engine.unpublished_models()]
    return list(dict.fromkeys(drift))


def apply(job: Job) -> Json:
    endpoint = Endpoint(job, job.params)
    figures = job.record.get("result", {}).get("tests", {})
    # A run that was cut off may have switched without testing.
    untested = job.layout.steps / job.name / "untested"
    if (
        untested.exists()
        or not job.record
        or _serving(job.record["params"]) != _serving(job.params)
    ):
        figures = {}
    untested.touch()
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
        outcome = _roll_back(job, endpoint)
        for name in paused:
            endpoint.manager.restart(job, name)
        if paused:
            outcome = f"{outcome} What it was to replace is started again."
        raise StepError(f"{problem}. {outcome}", log) from error
    untested.unlink()
    job.memory["files"] = {str(path): files.checksum(path) for path in endpoint.watched_files()}
    endpoint.engine.prune()
    return {"tests": figures}


def _pause_leaving_engines(job: Job, manager: services.Manager) -> list[str]:
    """Pulumi deletes last, and until then they would hold the GPU, and perhaps our port."""
    others = [
        name for name in manager.names() if name.partition(".")[2] not in job.context["engines"]
    ]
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
