"""Takes Hosts and Steps through the stored Provider as Pulumi would, on real local nodes."""

import json

import pytest
from pulumi.runtime import rpc

from dynamic_providers._pulumi import engine
from dynamic_providers._shared import handover, run_state
from dynamic_providers.stored import Provider
from gpunode.keys import ssh_keys
from gpunode.plan.fleet import engines_by_node
from gpunode.plan.steps import outlines
from gpunode.remote.ssh import sshd
from gpunode.state import properties
from tests.support.plans import plan

TOKEN = "0123456789abcdef"


@pytest.fixture
def said(monkeypatch):
    """All that Pulumi would have shown."""
    lines = []
    monkeypatch.setattr(engine, "log", lambda urn, severity, text, ephemeral: lines.append(text))
    return lines


def opened(result):
    """The outputs as Pulumi later hands them to the provider."""
    return {key: rpc.unwrap_rpc_secret(value) for key, value in result.outs.items()}


class Lab:
    """Plays Pulumi's engine for one local node. `state` has each resource's properties by title."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.state, self.provider = folder, {}, Provider()
        self._monkeypatch, self._key, self.machines = monkeypatch, ssh_keys.generate().private, []
        self.write()

    def write(self, steps=None, **keys):
        """Edits the stack file, and starts a new run."""
        self.groups = {"g": {"machine": "local", "steps": steps or {}}}
        self.config = {"gpunode:groups": self.groups} | {f"gpunode:{k}": v for k, v in keys.items()}
        self.plan = plan(self.groups, **keys).nodes[0]
        self.new_run()

    def new_run(self):
        config = {key: json.dumps(value) for key, value in self.config.items()}
        self._monkeypatch.setattr(run_state, "_current", run_state.RunState(config))

    def host(self, machine="one", node="g-0", token=TOKEN, park=None, wakes=True):
        path = self.folder / machine
        self.machines.append(path)
        login = {"address": "localhost", "local_folder": str(path)}
        steps = [step.name for step in self.plan.steps]
        return {
            "lifecycle": "host",
            "title": f"{node}: host",
            "machine": machine,
            "login": login | {"host_key": sshd.host_key(self._key).public},
            "secrets": {"private_key": self._key},
            "needs": {},
            "owner": {"project": "lab", "stack": "dev", "node": node, "token": token},
            "opened": 0,
            "park": park,
            "context": {"boot": 0, "steps": steps, "wakes": wakes},
        }

    def step(self, name):
        [step] = (step for step in self.plan.steps if step.name == f"step.{name}")
        host = self.state["g-0: host"]
        return {
            "lifecycle": "step",
            "title": f"g-0: {step.name}",
            "node": "g-0",
            **{key: getattr(step, key) for key in ("name", "kind", "revision", "params")},
            "secrets": step.secrets,
            "context": {**step.context, "group": "g"},
            **{key: host[key] for key in ("machine", "connection", "parked")},
            "condition": "in place",
        }

    def check(self, inputs, olds):
        plans = {"outlines": outlines.of_node(self.plan), "engines": engines_by_node([self.plan])}
        stored = [props["name"] for props in self.state.values() if props["lifecycle"] == "step"]
        handed = {"node": "g-0", "is_in_state": inputs["title"] in self.state}
        handed["plans"] = json.dumps(plans | {"former_name": None, "stored_steps": stored})
        return self.provider.check(olds, properties.pack(inputs) | {handover.KEY: handed}).inputs

    def up(self, inputs):
        """Returns what Pulumi does with the resource."""
        title, olds = inputs["title"], self.state.get(inputs["title"])
        news = self.check(inputs, olds or {})
        if not olds:
            self.state[title] = opened(self.provider.create(news))
            return "create"
        if not self.provider.diff(title, olds, news).changes:
            return "same"
        self.state[title] = opened(self.provider.update(title, olds, news))
        return "update"

    def replace(self, inputs):
        """As for `--replace`, Pulumi withholds the old inputs, creates, and deletes the old one."""
        title, olds = inputs["title"], self.state[inputs["title"]]
        self.state[title] = opened(self.provider.create(self.check(inputs, {})))
        self.provider.delete(title, olds)

    def refresh(self, title):
        self.state[title] = opened(self.provider.read(title, self.state[title]))
        return self.state[title]

    def delete(self, title):
        self.provider.delete(title, self.state[title])
        del self.state[title]


@pytest.fixture
def lab(tmp_path, monkeypatch, said):
    made = Lab(tmp_path, monkeypatch)
    yield made
    for folder in made.machines:
        sshd.stop(folder)
