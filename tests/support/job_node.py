"""A plain user's node in a folder, whose steps run in the test's process, without Pulumi or SSH."""

import sys

from gpunode.node import steps
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.rpc import own_code
from gpunode.node.serving import loopback
from gpunode.node.system import processes
from gpunode.remote import bundle
from tests.support import gpus
from tests.support.plans import plan
from tests.support.ports import free_port

KEY = "a-clients-key"


class JobNode:
    def __init__(self, folder, downloads):
        self.layout = Layout("user", folder / "node", folder / "models")
        self.folder, self._downloads, self.notes = folder, downloads, []
        self.port = free_port()
        self.engine_port = free_port()
        self.layout.engine_home.mkdir(parents=True, mode=0o700)
        own_code.archive = bundle.archive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        processes.kill_marked(self.layout)

    def stand_in(self, kind, **keys):
        """The settings of an engine that is the stand-in for vLLM or SGLang."""
        program = self.folder / kind
        program.write_text(gpus.STAND_IN.read_text().replace("/usr/bin/python3", sys.executable, 1))
        program.chmod(0o755)
        model = gpus.add_model(self._downloads, "test/model")
        return {"type": kind, "install": {"path": str(program)}, "model": model, **keys}

    def configure(self, engine, name="e", **group):
        engines = {name: {"device": "cpu", "engine_port": self.engine_port, **engine}}
        group = {"machine": "local", "engines": engines, "access": {"port": self.port}, **group}
        planned = plan({"g": group}, environment=self._downloads.environment).nodes[0]
        self._steps = {step.kind: step for step in planned.steps if step.name.endswith(f".{name}")}
        return self

    def _step(self, kind):
        step = self._steps[kind]
        request = {key: getattr(step, key) for key in ("kind", "revision", "params", "context")}
        return StepFiles(self.layout, step.name), request | {
            "node": "g-0",
            "secrets": {"api_keys": {"default": KEY}},
        }

    def job(self, kind):
        stored, request = self._step(kind)
        stored.folder.mkdir(parents=True, exist_ok=True)
        return stored.job(request, lambda stream, text: self.notes.append(text))

    def drift(self, kind):
        return steps.code_of(kind).check(self.job(kind))

    def up(self, *kinds):
        for kind in kinds or ("engine", "models", "serve"):
            (stored, request), job = self._step(kind), self.job(kind)
            result = steps.code_of(kind).apply(job)
            stored.save(request, fingerprint="", result=result, memory=job.memory)
        return self

    def ask(self, content="Hello", port=None, key=KEY):
        """The status of a chat request, by default through the proxy."""
        body = {"model": "smol", "messages": [{"role": "user", "content": content}]}
        path, body = "/v1/chat/completions", body | {"max_tokens": 1}
        try:
            with loopback.request(port or self.port, path, body, key=key, timeout=60) as response:
                return response.status
        except loopback.NoAnswer:
            return None
