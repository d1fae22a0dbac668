"""What the provider's process makes of the properties that it sees, on the saved stack."""

import threading
import time
from types import SimpleNamespace

import pytest

from dynamic_providers._shared import pausing as in_a_run
from gpunode.common.scaling import pauses
from gpunode.control import pausing
from gpunode.control.state import State
from gpunode.node.layout import Layout
from gpunode.node.system import accounts
from gpunode.remote import pool
from gpunode.remote.errors import Unreachable
from tests.support.saved_stack import SavedProject
from tests.support.stacks import eventually

SCALES = {"lifecycle": "router", "scales": {"chat": {}}}


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return State(SavedProject(tmp_path))


@pytest.fixture
def run():
    yield (made := in_a_run.Pausing())
    made.end()


def paused(state):
    return set(pauses.in_force(state.usage_folder()))


def router_step(node):
    return node.base_step | {"kind": "router", "params": {"pools": [{}]}}


def test_a_pause_lasts_from_the_first_change_to_the_end(state, run):
    run.learn(SCALES)
    run.learn(host := state.nodes["own"].host)
    assert not state.usage_folder().exists()
    run.before(host)
    assert paused(state) == {pauses.ALL_NODES}
    run.end()
    assert not paused(state)


def test_a_stack_without_a_pool_gets_no_pause(state, run):
    for props in (state.nodes["vast-0"].claim, state.nodes["vast-0"].host):
        run.before(props)
        run.after(props, None)
    assert not state.usage_folder().exists()


def test_a_pause_is_renewed_and_runs_out_without_that(state, monkeypatch):
    monkeypatch.setattr(pausing, "SECONDS", 0.01)
    puts, folder = [], state.usage_folder()
    pause = {"name": "n", "node": "a", "reason": "", "seconds": 30}
    renewal = pausing.Renewal(lambda given: puts.append(pausing.in_folder(folder)(given)), [pause])
    eventually(lambda: len(puts) > 2)
    renewal.end(60, lifts=False)
    assert paused(state) == {"a"}
    later = time.time() + 31
    monkeypatch.setattr(pauses, "time", SimpleNamespace(time=lambda: later))
    assert not paused(state)


def test_the_routers_node_is_told_until_its_router_is_deleted(state, run, monkeypatch):
    told = []
    monkeypatch.setattr(pool, "client", lambda way, retry: SimpleNamespace(pause=told.extend))
    run.before(step := router_step(state.nodes["own"]))
    assert [(pause["node"], pause["seconds"]) for pause in told] == [("*", 30)]
    run.after(step, None)
    run.before(state.nodes["own"].host)
    run.end()
    assert len(told) == 1


def test_a_dead_routers_node_holds_nothing_up(state, run, monkeypatch):
    def hang(way, retry):
        is_over.wait()
        raise Unreachable("no answer")

    is_over = threading.Event()
    monkeypatch.setattr(pool, "client", hang)
    monkeypatch.setattr(in_a_run, "_SETTING_SECONDS", 0)
    run.learn(router_step(state.nodes["own"]))
    run.before(claim := state.nodes["vast-0"].claim)
    run.after(claim, None)
    eventually(lambda: paused(state))
    run.end()
    is_over.set()


@pytest.mark.parametrize("name", ["vast-0", "own", "local-0"])
def test_the_pause_of_gpunode_park_goes_with_its_node(state, run, name):
    node, put = state.nodes[name], pausing.in_folder(state.usage_folder())
    put([pausing.by_hand(name, is_pooled=False), pausing.by_hand("other", is_pooled=True)])
    run.after(node.host, node.host | {"parked": True})
    assert name in paused(state)
    run.after(node.host, node.host)
    assert paused(state) == {"other"}

    put([pausing.by_hand(name, is_pooled=True)])
    run.after(node.host, node.host)
    assert name in paused(state)
    run.before(node.claim or node.host)
    run.after(node.claim or node.host, None)
    assert paused(state) == {"other"}


def test_a_real_node_gets_the_pause_and_loses_it_at_the_end(state, lab, run):
    lab.up(lab.host())
    host = lab.state["g-0: host"]
    home = accounts.home(Layout.from_json(host["connection"]["layout"]), accounts.ROUTER)
    home.mkdir(parents=True)
    run.learn(host)
    run.before(router_step(state.nodes["own"]) | {"node": "g-0"})
    eventually(lambda: pauses.ALL_NODES in pauses.in_force(home))
    run.end()
    eventually(lambda: not pauses.in_force(home), 20)
