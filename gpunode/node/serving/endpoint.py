"""Starts one engine behind its proxy, and tests both."""

from __future__ import annotations

import json
import time
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.models import Model
from gpunode.common.params.serve import (
    ClusterRank,
    Figures,
    ServeContext,
    ServeMemory,
    ServeParams,
    ServeResult,
    is_worker,
)
from gpunode.common.params.step import Secrets
from gpunode.common.step_errors import StepError
from gpunode.node import engines, services
from gpunode.node.access import local_firewall
from gpunode.node.install import installations
from gpunode.node.job.context import Job
from gpunode.node.serving import caddy, gate, inference_test, loopback, proxy
from gpunode.node.serving.drain import Drain
from gpunode.node.serving.liveness import service as liveness
from gpunode.node.serving.liveness.watch import Patience, Probe, Watch, probe_file
from gpunode.node.system import nvidia_smi

_PATIENCE = Patience(stopped=0, idle=30)  # less than the monitor's, since someone waits
_LOOK_SECONDS = 3

ServeJob = Job[ServeParams, ServeContext, Secrets, ServeMemory, ServeResult]


class Endpoint:
    """Manages one engine and its proxy, as one set of parameters describes them."""

    def __init__(self, job: ServeJob, params: ServeParams) -> None:
        self.job = job
        self.params = params
        self.engine = engines.of(job, params)
        self.manager = services.manager(job.layout)
        self.engine_name = f"engine.{params['name']}"
        self.proxy_name = f"proxy.{params['name']}"
        self.proxy_file = caddy.configuration_file(self.manager, self.proxy_name)
        self.log_start: str | None = None
        # A cluster's further nodes have no proxy, and are ready only together with their head.
        self.is_worker = is_worker(params)
        self.services = [self.engine_name, *([] if self.is_worker else [self.proxy_name])]

    def switch(self, drain: Drain, patience: float = float("inf")) -> list[Model]:
        """Makes both run with these settings, and returns the models that now need testing.

        It drains the engine only once it has to disturb something that running answers need.
        """
        name = self.params["name"]
        self.log_start = self.manager.log(self.engine_name, None, 1)[1]
        if self.is_worker:
            if self.proxy_name in self.manager.names():
                drain.wait(name)
                self.manager.remove(self.job, self.proxy_name)
            local_firewall.refresh(self.job)
            self._converge_engine(drain)
            return []
        # The proxy comes first, so that a revoked key stays revoked whatever the engine does.
        self._switch_proxy(drain)
        with self.engine.starting():
            restarted = self._start_engine(drain, patience)
        if self.engine.unpublished_models() or self.engine.other_models():
            drain.wait(name)
        published = self.engine.publish_models()
        return self.engine.models if restarted else published

    def _own_key(self) -> str:
        return gate.key_in(files.read_json(self.proxy_file)) or gate.new_key()

    def _switch_proxy(self, drain: Drain) -> None:
        name, port = self.params["name"], self.params["port"]
        drain.prepare(name)
        text, revision = proxy.configuration(
            port,
            self.engine.address,
            self.params["routes"],
            list(self.job.secrets["api_keys"].values()),
            self.params.get("counts_use", False),
            self.engine.key(),
            service=self.proxy_name,
            own_key=self._own_key(),
            origins=self.params.get("cors", []),
            described=self.engine.undescribed_models(),
        )
        before = proxy.way_to_the_engine(files.read_json(self.proxy_file))
        if before and before != proxy.way_to_the_engine(json.loads(text)):
            drain.wait(name)  # while the proxy still knows of the answers at the old address
        service, settings = services.Service(self.proxy_name, []), self.params["caddy"]
        try:
            caddy.converge(
                self.job, service, settings, text, revision, port, lambda: drain.wait(name)
            )
        finally:
            local_firewall.refresh(self.job)
        self.job.memory["proxy_revision"] = revision

    def _probe(self, address: loopback.Address | None = None) -> Probe:
        container = f"gpunode-{self.engine_name}" if self.engine.runs_in_docker() else None
        cluster: ClusterRank | None = self.params.get("cluster")
        return Probe(
            None if self.is_worker else address or self.engine.address,
            self.engine.READY_PATH,
            200,
            [self.params["engine_port"]],
            container,
            awaits_peers=cluster is not None,
        )

    def _watch(self) -> Watch:
        pid = self.manager.pid(self.engine_name) or 0
        return Watch(self.manager, self.engine_name, pid, self._probe(), _PATIENCE)

    def _converge_engine(self, drain: Drain) -> bool:
        """Makes the engine's service run as planned, and says whether that (re)started it."""
        service = self.engine.service(self.engine_name)
        service.uses_gpu = self.params["device"] == "gpu"
        started = self.manager.converge(self.job, service, lambda: drain.wait(self.params["name"]))
        liveness.watch(self.job, self.engine_name, self._probe())
        if started:
            return True
        if not (reason := (watch := self._watch()).look()) and (reason := self._off_the_gpu()):
            drain.wait(self.params["name"])  # unlike a hung one, it finishes its answers
        if reason:
            self._restart(drain, watch, reason)
        return bool(reason)

    def _off_the_gpu(self) -> str | None:
        """Returns a reason to restart an engine that runs on the CPU by accident.

        An engine that found no GPU at its start answers all the same, only slowly.
        """
        if self.params["device"] != "gpu" or self.is_worker or not self._probe().is_answered():
            return None
        has_left = self.engine.has_left_the_gpu(self.engine_name)
        return "the engine runs on the CPU, not the GPU" if has_left else None

    def _gpu_problem(self) -> str | None:
        if self.params["device"] != "gpu":
            return None
        error = nvidia_smi.query(self.job.context["nvidia_smi"])["gpu_error"]
        return f"nvidia-smi fails: {error}" if error else self._off_the_gpu()

    def _restart(self, drain: Drain, watch: Watch, reason: str) -> None:
        drain.refuse(self.params["name"])
        self.job.note(f"restarting {self.engine_name}: {reason}")
        watch.kill()
        self.manager.restart(self.job, self.engine_name)

    def _start_engine(self, drain: Drain, patience: float) -> bool:
        """Waits until the engine is ready, and says whether it was started for that."""
        started = self._converge_engine(drain)
        if not started and (failure := self._wait_for_engine(watch := self._watch(), patience)):
            self._restart(drain, watch, failure)
            started = True
        if started and (failure := self._wait_for_engine(self._watch(), patience)):
            if not self._is_installed_again():
                raise StepError(failure)
            self.log_start = self.manager.log(self.engine_name, None, 1)[1]
            self.manager.restart(self.job, self.engine_name)
            if failure := self._wait_for_engine(self._watch(), patience):
                raise StepError(failure)
        return started

    def failure_to_start(self) -> str | None:
        """Waits for an engine that something else has started. Returns why, if it ends or hangs."""
        return self._wait_for_engine(self._watch(), float("inf"))

    def await_engine(self) -> None:
        """Waits until an engine that has just been started is ready, and raises if it fails."""
        if failure := self.failure_to_start():
            raise StepError(failure)

    def _is_installed_again(self) -> bool:
        """Installs the program again if it does not even run, and says whether it did."""
        before = installations.installed_at(self.engine.installation)
        self.engine.ensure_installed(in_doubt=True)
        return installations.installed_at(self.engine.installation) != before

    def _wait_for_engine(self, watch: Watch, patience: float) -> str | None:
        """Waits until the engine is ready. If it ends or hangs first, this returns why."""
        started = looked = time.monotonic()
        while True:
            hung = None
            if time.monotonic() - looked > _LOOK_SECONDS:
                hung, looked = watch.look(), time.monotonic()
            if ready := not hung and watch.probe.is_answered():
                hung = watch.look()  # which notes that it has loaded
            if self.manager.has_died(self.engine_name, watch.pid or None):
                return "the engine ended while starting"
            if hung:
                return f"the engine hangs: {hung}"
            if ready:
                return None
            waited = time.monotonic() - started
            if waited > patience:
                raise StepError(f"the engine was not ready after {waited:.0f} s")
            self.job.progress(f"waiting for the engine to load ({waited:.0f} s)")
            time.sleep(min(0.05 + waited / 50, 0.2))  # a small model loads at once

    def problems(self) -> list[str]:
        """Returns what is wrong with the engine and its monitor, given that they run."""
        # As it was started: whether it would get a socket may have changed since.
        stored = files.read_json(probe_file(self.manager, self.engine_name))
        probe = Probe(**stored) if stored else self._probe(self.params["engine_port"])
        found = liveness.problems(self.manager) if stored else []
        if self._watch().is_stopped():
            found.append("the engine is not ready: a signal has stopped one of its processes")
        elif probe.address and not probe.is_answered():
            found.append("the engine is not ready")
        elif problem := self._gpu_problem():
            found.append(problem)
        return found

    def test(self, models: list[Model]) -> dict[str, Figures]:
        """Checks the proxy and the list of models, and runs the inference test on `models`."""
        if self.is_worker:
            return {}
        port, key = self.params["port"], self._own_key()
        inference_test.demands_key(port)
        listed = inference_test.listed_models(port, key)
        for model in self.engine.models:
            if not self.engine.is_listed(model, listed):
                raise StepError(f"the engine lists {listed}, and not {model['name']}")
        tool_parser: str | None = self.params.get("tool_parser")
        figures = {}
        for model in models:
            name = model["name"]
            self.job.note(f"testing {name}")
            task = self.engine.task(model)
            figures[name] = inference_test.run(port, key, model, task, bool(tool_parser))
            if self.params["device"] == "gpu":
                self._expect_gpu(model)
            self.job.sink("result", inference_test.summary(name, figures[name]))
        return figures

    def _expect_gpu(self, model: Model) -> None:
        share = self.engine.gpu_share(model, self.engine_log())
        if share == 0:
            raise StepError(
                f"{model['name']} runs on the CPU, not the GPU; check nvidia-smi and that this "
                "build has CUDA, or write device: cpu"
            )
        if share < 1 and not self.params["partial_offload"]:
            raise StepError(
                f"only {share:.0%} of {model['name']} is on the GPU; lower context, "
                "pick a smaller model, or write partial_offload: true"
            )

    def engine_log(self) -> list[str]:
        lines, key = self.manager.log(self.engine_name, self.log_start, 5000)[0], self.engine.key()
        return [line.replace(key, "[secret]") for line in lines] if key else lines

    def watched_files(self) -> list[Path]:
        return [
            *map(self.manager.script, self.services),
            *map(self.manager.definition, self.services),
            *self.engine.service(self.engine_name).settings,
            *([] if self.is_worker else [self.proxy_file]),
        ]

    def stop(self) -> None:
        for name in (self.proxy_name, self.engine_name):
            self.manager.remove(self.job, name)
        local_firewall.refresh(self.job)
        liveness.remove_if_unused(self.job)
