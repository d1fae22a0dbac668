"""The user's steps, run by the node's own code in this process, in the order that Pulumi would."""

import contextlib

from gpunode.common import files
from gpunode.node import steps
from gpunode.node.job import runner, runs
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.rpc import transfer
from gpunode.plan.steps import outlines
from gpunode.remote.files import uploads
from tests.support.plans import plan


class Node:
    def __init__(self, folder, monkeypatch):
        self.home, self.project = folder / "home", folder / "project"
        for made in (self.home, self.project):
            made.mkdir(parents=True)
        monkeypatch.setenv("HOME", str(self.home))
        self.layout = Layout("user", folder / "root", folder / "models")
        self.state, self.wanted, self.planned, self.warnings = {}, {}, {}, []
        self.sent = []  # the names of all that the node has asked for

    def configure(self, written):
        node = plan({"g": {"machine": "local", "steps": written}}, self.project).nodes[0]
        keys = ("name", "kind", "revision", "params", "secrets", "context")
        self.planned = outlines.of_node(node)
        self.wanted = {
            step.name.removeprefix("step."): {"node": "g-0", **{k: getattr(step, k) for k in keys}}
            for step in node.steps
            if step.kind == "custom"
        }
        return self

    def _run(self, step, action, **context):
        step = step | {"context": step["context"] | {"planned": self.planned} | context}
        stored = StepFiles(self.layout, step["name"])

        def sink(stream, text):
            self.warnings += [text] * (stream == "warning")

        outcome = runner._outcome(stored, step, action, stored.job(step, sink))
        while unsent := set(outcome.get("needs", ())):
            self.sent += unsent
            with contextlib.chdir(self.project):
                uploads.send(step, unsent, transfer, str(self.layout.inbox), lambda text: None)
            outcome = runner._outcome(stored, step, action, stored.job(step, sink))
        return outcome.get("error")

    def apply(self, name, **context):
        """Returns the error, if there is one."""
        if not (error := self._run(self.wanted[name], "apply", **context)):
            self.state[name] = self.wanted[name]
        return error

    def remove(self, name):
        assert not self._run(self.state[name], "remove")
        files.remove(StepFiles(self.layout, self.state.pop(name)["name"]).folder)

    def drift(self, name):
        step = self.state[name]
        found = runs.check(StepFiles(self.layout, step["name"]), step)
        return [text for text in found if "last run" not in text]  # none is logged here

    def up(self, written, leavers_first=False):
        """A resume removes first."""
        leavers = [name for name in self.state if name not in written]
        self.configure(written)
        for name in leavers if leavers_first else ():
            self.remove(name)
        for name in self.wanted:
            assert not (error := self.apply(name)), error
        for name in () if leavers_first else leavers:
            self.remove(name)

    def destroy(self):
        self.up({})
        self.warnings += steps.release(self.layout, "g-0")
        assert not self.layout.root.exists()

    def lines(self, name="log"):
        return (self.home / name).read_text().split()
