from types import SimpleNamespace

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import pauses
from gpunode.control import parking
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.state import State
from gpunode.remote import pool
from gpunode.remote.errors import Unreachable
from tests.support.profiles import add_router


@pytest.fixture
def calls(monkeypatch):
    """What the nodes are asked, in order. vast-0 does not answer."""
    made = []

    def client(connection, retry=True):
        if (node := connection.owner["node"]) == "vast-0":
            raise Unreachable("no answer")
        names = ("drain", "set_held", "pause")
        return SimpleNamespace(**{n: lambda _, n=n: made.append(f"{node} {n}") for n in names})

    monkeypatch.setattr(pool, "client", client)
    monkeypatch.setattr(budgets, "witness", lambda state, nodes: None)
    monkeypatch.setattr(Machines, "park", lambda self, node: made.append(f"{node.name} park"))
    return made


def park(project, *names):
    state = State(project)
    parking.park(Machines(state), parking.with_clusters(state, names), lambda node, text: None)
    return state


def test_a_cluster_is_drained_and_then_parked_as_a_whole(project, calls):
    project.outputs("Step", "own/serve.ollama")["workers"] = {"hyperstack-0": {}}
    park(project, "hyperstack")
    assert sorted(calls[:2]) == ["hyperstack-0 drain", "own drain"]
    assert sorted(calls[2:]) == ["hyperstack-0 park", "own park"]


def test_a_pools_routers_are_paused_before_its_node_is_touched(project, calls):
    add_router(project, node="own")
    project.outputs("GpuNode", "hyperstack-0")["parking"]["is_scaled"] = True
    state = park(project, "hyperstack")
    assert calls == ["own pause", *(f"hyperstack-0 {c}" for c in ("set_held", "drain", "park"))]
    assert list(pauses.in_force(state.usage_folder())) == ["hyperstack-0"]


def test_a_silent_node_is_parked_although_the_routers_node_is_silent_too(project, calls):
    add_router(project, node="vast-0")
    project.outputs("GpuNode", "vast-0")["parking"]["is_scaled"] = True
    park(project, "vast")
    assert calls == ["vast-0 park"]


def test_one_nodes_failure_keeps_no_other_running(project, calls, monkeypatch):
    def fail_on_own(self, node):
        if node.name == "own":
            raise GpunodeError("no answer")
        calls.append(f"{node.name} park")

    monkeypatch.setattr(Machines, "park", fail_on_own)
    with pytest.raises(GpunodeError, match=r"^own is not parked: no answer$"):
        park(project, "own", "vast-0")
    assert "vast-0 park" in calls
