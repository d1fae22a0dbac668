"""Answers for the nodes of the saved stack and for their clouds, and counts the questions."""

import collections
from types import SimpleNamespace

from gpunode.clouds.lifecycle.power import Sighting
from gpunode.control.machines import Machines
from gpunode.remote import forwarding, pool
from gpunode.remote.errors import Unreachable

DONE = {"running": False, "failure": None, "started": 1, "drift": []}
ENGINE = {"type": "ollama", "version": "0.33.3", "restarts": 2, "hangs": 1}


class ReportingNodes:
    def __init__(self, state, monkeypatch):
        self.parked, self.moved, self.limits, self.failures = set(), {}, {}, {}
        self.asked, self.logs, self.free = collections.Counter(), {}, 50 << 30
        self._nodes = dict(state.nodes)
        monkeypatch.setattr(pool, "client", self._client)
        monkeypatch.setattr(forwarding, "problem", lambda connection, needs: None)
        monkeypatch.setattr(Machines, "near_end", lambda _, node: None)
        monkeypatch.setattr(Machines, "of", lambda _, node: self._instances(node))
        monkeypatch.setattr(
            Machines, "power", lambda _, node: SimpleNamespace(look=lambda: self._look(node))
        )

    def _instances(self, node):
        self.asked["cloud"] += 1
        return [SimpleNamespace(is_parked=node.name in self.parked)] if node.instance else []

    def _look(self, node):
        self.asked["cloud"] += 1
        if node.name in self.parked:
            return Sighting("parked", "stopped")
        return Sighting("running", "running", self.moved.get(node.name))

    def _client(self, connection, retry=True):
        self.asked["ssh"] += 1
        node = self._nodes[name := connection.owner["node"]]
        is_elsewhere = name in self.moved and self.moved[name][0] not in connection.address
        if is_elsewhere or (node.claim and name in self.parked):
            raise Unreachable("no answer")
        health = {
            "engines": dict.fromkeys(node.serve_steps, ENGINE),
            "disks": [{"path": "/models", "free_bytes": self.free, "total_bytes": 100 << 30}],
            "gpus": [{"index": 0, "free_mib": 1536, "total_mib": 24576}],
        }
        steps = {step: DONE | {"failure": self.failures.get(step)} for step in node.planned}
        return SimpleNamespace(
            is_parked=lambda: name in self.parked,
            step_states=lambda: steps,
            limits=self.limits.copy,
            health=lambda: health,
            logs=self.logs.get(name),
        )
