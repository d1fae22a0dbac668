"""What `status --watch` follows, and how seldom it asks, on a pretend clock."""

import pytest

from gpunode.control import present
from gpunode.control.nodes.live import Live
from tests.support.reporting_nodes import ReportingNodes


class Watching:
    def __init__(self, project, names):
        self.now = 0
        self.live = Live(project, names, lambda: self.now)

    def after(self, seconds):
        """Returns each node's word, having looked once a second."""
        for _ in range(seconds):
            self.now += 1
            self.live.look()
            self.live.settle()
        return {name: found.status for name, found in self.live.look().nodes.items()}


@pytest.fixture
def nodes(state, project, monkeypatch):
    project.stack_flags = ["--stack", "saved"]
    monkeypatch.setattr(project, "stamp", lambda: len(project.stored))
    return ReportingNodes(state, monkeypatch)


def test_it_follows_a_node_that_parks_and_wakes_elsewhere_and_spares_its_cloud(project, nodes):
    watching = Watching(project, ["vast"])
    assert watching.after(60) == {"vast-0": "ready"} and nodes.asked == {"cloud": 1, "ssh": 12}
    nodes.parked.add("vast-0")
    assert watching.after(5) == {"vast-0": "parked"}
    nodes.asked.clear()
    assert watching.after(120) == {"vast-0": "parked"} and nodes.asked == {"cloud": 4}
    nodes.parked.clear()
    nodes.moved["vast-0"] = ("203.0.113.9", 22)
    assert watching.after(30) == {"vast-0": "ready"}


def test_it_sees_a_resume_at_once_and_a_node_that_leaves(project, state, nodes):
    nodes.parked.add("vast-0")
    watching = Watching(project, ["vast", "own"])
    assert watching.after(1) == {"own": "ready", "vast-0": "parked"}
    nodes.parked.clear()
    present.note_move(state, state.nodes["vast-0"])
    assert watching.after(1)["vast-0"] == "ready"
    project.stored = [found for found in project.stored if "::vast-0" not in found["urn"]]
    assert watching.after(7) == {"own": "ready"}
