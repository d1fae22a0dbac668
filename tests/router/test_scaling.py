"""The router before real watchdogs, each of which stands for a host of one's own."""

import contextlib
import time

import pytest

from gpunode.common.scaling import pauses, spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.node.layout import Layout
from gpunode.node.limits import parking
from gpunode.router.scaling import scaler, unit
from tests.router.rig import NODE_KEY, question
from tests.support.calendar_days import one_day_for
from tests.support.pretend_pool import scale, window
from tests.support.stacks import eventually
from tests.support.watchdogs import RealWatchdog

pytestmark = pytest.mark.slow("real watchdogs and real time")


class Pool:
    def __init__(self, rig, folder, cleanup):
        self.rig, self._folder, self._cleanup = rig, folder, cleanup
        self.scale, self.members, self.watchdogs = scale(down_after=0.3), [], {}
        self._entry = {"group": "chat", "scale": self.scale, "is_cluster": False}

    def add(self, node, models=("smol",), **member):
        """The node starts parked."""
        layout = Layout("user", self._folder / node, self._folder / "models")
        watchdog = self._cleanup.enter_context(RealWatchdog(layout, NODE_KEY))
        assert not watchdog.park()["refusal"]
        self.watchdogs[node] = watchdog
        known = {"node": node, "first_name": node, "port": watchdog.port, "budget": {}}
        self.members.append(known | {"prices": spending.FREE, "boot_seconds": 60} | member)
        return self.rig.add_engine(node, models) if models else None

    def start(self, **entry):
        self.rig.table["pools"] = [self._entry | {"members": self.members} | entry]
        eventually(lambda: all(r["state"] == "parked" for r in self.rig.replicas().values()), 20)

    @property
    def running(self):
        return {node for node, dog in self.watchdogs.items() if not parking.is_parked(dog.layout)}

    def stays(self, running):
        time.sleep(1)
        return self.running == running

    def doing(self):
        status = self.rig.http.get("/_router/status", headers=self.rig.key("_router")).json()
        return {node["node"]: node["doing"] for node in status["pools"][0]["nodes"]}


@pytest.fixture
def pool(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(scaler, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(unit, "_SHORTEST_LEASE", 2)
    with contextlib.ExitStack() as cleanup:
        yield Pool(rig, tmp_path, cleanup)


def test_a_request_wakes_the_first_node_that_may_run_and_it_parks_again(rig, pool):
    pool.add("a"), pool.add("b"), pool.add("c")
    pool.start()
    pool.members[0]["obstacle"] = "it has pending steps"
    assert rig.http.post("/api/show", json={"model": "smol"}).status_code == 503
    assert rig.http.get("/api/version").status_code == 503
    assert pool.stays(set())
    assert rig.answerer() == "b"
    eventually(lambda: not pool.running, 20)
    ran = spending.totals(IntervalStore(rig.folder).read()["b"], 0, time.time())
    assert ran.running_seconds > 0


def test_a_node_that_cannot_be_woken_is_passed_over_and_the_client_is_told_why(rig, pool):
    pool.add("a"), pool.add("b")
    pool.start()
    pool.watchdogs["a"].kill()
    assert rig.answerer() == "b"
    eventually(lambda: not pool.running, 20)
    pool.watchdogs["b"].kill()
    refused = rig.ask()
    assert refused.status_code == 503 and 0 < int(refused.headers["Retry-After"]) <= 20
    assert "b/e: its watchdog does not answer; next try in" in refused.text


def test_a_spent_group_gets_429_and_the_time_when_it_may_run_again(rig, pool):
    one_day_for(60)
    now = time.time()
    start, end = spending.month_of(now)
    prices = {"running": 1, "parked": 0}
    IntervalStore(rig.folder).add(
        "a", [{"start": start - 1, "end": now, "running": True, "usd_per_hour": 1e9}]
    )
    pool.add("a", budget={"usd_per_month": 1}, prices=prices)
    pool.start()
    refused = rig.ask()
    assert refused.status_code == 429 and "its usd_per_month is spent until" in refused.text
    assert int(refused.headers["Retry-After"]) == pytest.approx(end - now, abs=600)
    assert pool.stays(set())


def test_a_node_whose_budget_ends_is_parked_and_the_next_takes_over(rig, pool):
    one_day_for(60)
    pool.add("a", budget={"hours_per_day": 2 / 3600}), pool.add("b")
    pool.start()
    pool.scale["min"] = 1
    eventually(lambda: pool.running == {"b"}, 30)
    assert "hours_per_day is spent" in pool.doing()["a"]
    rig.await_state("a", "parked")
    assert rig.answerer() == "b"


def test_an_up_holds_cold_requests_and_one_whose_key_it_revokes_wakes_nothing(rig, pool, threads):
    rig.add_client("leaver")
    pool.add("a")
    pool.start()
    pause = {"name": "up", "node": pauses.ALL_NODES, "reason": "pulumi up is running"}
    pauses.put(rig.folder, pause | {"seconds": 600})
    eventually(lambda: "pulumi up" in pool.doing()["a"], 20)
    leavers = threads.submit(rig.ask, question(), "leaver")
    assert pool.stays(set())
    del rig.table["clients"]["leaver"]
    pauses.put(rig.folder, pause | {"seconds": 0})
    assert leavers.result().status_code == 401 and pool.stays(set())

    pauses.put(rig.folder, pause | {"seconds": 1})  # as after a kill
    assert rig.answerer() == "a"


def test_a_node_that_was_parked_by_hand_is_left_alone_until_it_is_resumed(rig, pool):
    pool.add("a")
    pool.start()
    pauses.put(rig.folder, pauses.by_park("a"))
    eventually(lambda: pool.doing()["a"], 20)
    assert "until gpunode resume" in rig.ask().text and not pool.running
    pauses.put(rig.folder, pauses.by_park("a", is_lifted=True))
    eventually(lambda: not pool.doing()["a"], 20)
    assert rig.answerer() == "a"


def test_a_resumed_node_is_not_refused_for_what_its_watchdog_said_before(rig, pool, monkeypatch):
    monkeypatch.setattr(unit, "_LOOK_IF_PARKED", 3600)
    pool.add("a")
    parking.set_held(pool.watchdogs["a"].layout, True)
    pauses.put(rig.folder, pauses.by_park("a"))
    pool.start()
    parking.set_held(pool.watchdogs["a"].layout, False)
    pauses.put(rig.folder, pauses.by_park("a", is_lifted=True))
    eventually(lambda: not pool.doing()["a"], 10)
    assert rig.answerer() == "a"


def test_another_routers_lease_keeps_a_node(rig, pool):
    pool.add("a")
    pool.start()
    pool.scale["schedule"] = [window(range(7), 0, 24)]
    eventually(lambda: pool.running, 20)
    pool.watchdogs["a"].lease("other", 600)
    pool.scale["schedule"] = []
    eventually(lambda: "it is kept" in pool.doing()["a"], 20)
    assert pool.running == {"a"}
    pool.watchdogs["a"].lease("other", 0)
    eventually(lambda: not pool.running, 20)


def test_a_cluster_wakes_and_parks_whole(rig, pool):
    pool.add("head"), pool.add("worker", models=())
    pool.scale["down_after"] = 3600
    pool.start(is_cluster=True)
    assert rig.answerer() == "head"
    eventually(lambda: pool.running == {"head", "worker"}, 20)
    pool.scale["down_after"] = 0.3
    eventually(lambda: not pool.running, 20)


def test_a_woken_node_whose_engine_stays_silent_is_parked_and_the_next_answers(rig, pool):
    silent = pool.add("a", boot_seconds=1)
    pool.add("b")
    pool.start()
    silent.status = 502
    assert rig.answerer() == "b"
    eventually(lambda: "a" not in pool.running, 20)
    assert "did not answer in time" in pool.doing()["a"]
