"""What a watchdog answers routers. It runs in the test's process, whose ticks are the test's."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpunode.common import files
from gpunode.common.scaling import leases, spending
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.limits import desk, parking, router_key, self_stop, server, use, watchdog
from gpunode.node.limits.clock import Moment
from gpunode.node.limits.folder import Folder
from gpunode.node.serving.liveness.watch import probe_file
from gpunode.node.system import locks
from tests.support.ports import free_port
from tests.support.stacks import eventually
from tests.support.watchdogs import ROUTER_KEY, Caller

NOON = 1_800_014_400.0  # 2027-01-15 12:00 UTC
HOUR = 3600


class Dog(Caller):
    """A watchdog on a pretend clock. Its leases run out by the real one."""

    def __init__(self, folder, monkeypatch):
        super().__init__(0)
        self.layout = Layout("user", folder, folder / "models")
        self.folder, self.calls, self.now = Folder(self.layout), [], Moment("a", 0, NOON)
        self.settings = {"life": "1", "is_rented": True, "enforced_by": "node", "then": "park"}
        self.settings |= {"idle": 600, "is_scaled": True}
        router_key.keep(self.layout, ROUTER_KEY)
        monkeypatch.setattr(Moment, "now", lambda: self.now)
        monkeypatch.setattr(self_stop, "call", lambda key, name: self.calls.append(name))
        monkeypatch.setattr(use, "_has_a_login", lambda: False)  # the tester's own
        monkeypatch.setattr("os.sync", lambda: None)

    def start(self, **settings):
        self.port = free_port()
        self.settings |= {"router_port": self.port, **settings}
        self.process = watchdog.Watchdog(self.folder, self.settings)
        self.tick(0)
        return self

    def boot(self, off, age=0):
        self.now = Moment(f"{self.now.boot}+", age, self.now.time + off + age)
        self.calls.clear()
        return self.start()

    def tick(self, seconds, jump=0):
        self.now = Moment(self.now.boot, self.now.age + seconds, self.now.time + seconds + jump)
        self.process.tick()
        return self.left

    @property
    def left(self):
        return self.folder.read_clock()["left"]

    def totals(self):
        return spending.totals(self.folder.ledger.read() + self.unsaved, 0, 1e11)

    @property
    def unsaved(self):
        return self.folder.read_clock()["unsaved"]


@pytest.fixture
def dog(tmp_path, monkeypatch):
    return Dog(tmp_path, monkeypatch)


def test_only_the_routers_present_key_and_a_sound_body_are_taken(dog):
    ask = {"holder": "a", "seconds": 1, "intervals": []}
    assert dog.start().post(leases.LEASE, json=ask).status_code == 200
    assert Caller(dog.port, "another").post(leases.LEASE, json=ask).status_code == 401
    assert dog.post("/other", json=ask).status_code == 404
    one = spending.interval(1, 2, True, spending.FREE)
    for bad in (
        [],
        ask | {"holder": 1},
        ask | {"seconds": "1"},
        ask | {"intervals": [{}]},
        ask | {"intervals": [one | {"usd_per_hour": -1}]},
    ):
        assert dog.post(leases.LEASE, json=bad).status_code == 400
    endless = b'{"holder": "a", "seconds": NaN, "intervals": []}'
    assert dog.post(leases.LEASE, content=endless).status_code == 400
    with socket.create_connection(("127.0.0.1", dog.port), 60) as client:
        client.sendall(b"POST /lease HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n")
        assert client.recv(12).endswith(b"413")
    router_key.keep(dog.layout, None)
    assert dog.post(leases.LEASE, json=ask).status_code == 401


def test_stalled_clients_and_faults_do_not_keep_it_from_parking(dog, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS", 0.5)
    monkeypatch.setattr(server, "_MOST_CLIENTS", 3)
    dog.start()
    before = set(threading.enumerate())
    stalled = [socket.create_connection(("127.0.0.1", dog.port), 60) for _ in range(4)]
    assert dog.tick(100) == {"idle": 500}
    for client in stalled:
        with client:
            assert client.recv(1) == b""
    for thread in set(threading.enumerate()) - before:  # a client's place is free once that ends
        thread.join(30)
    monkeypatch.setattr(desk.Desk, "_lease", lambda self, ask: 1 / 0)
    ask = {"holder": "a", "seconds": 1, "intervals": []}
    assert dog.post(leases.LEASE, json=ask).status_code == 500
    dog.tick(500)
    assert dog.calls == ["act"]


def test_a_port_that_is_taken_is_reported_and_tried_again(dog):
    with socket.create_server(("127.0.0.1", 0)) as other:
        dog.start(router_port=(port := other.getsockname()[1]))
        assert f"cannot listen for the router on port {port}" in dog.folder.read_clock()["failure"]
    eventually(lambda: dog.tick(0) and dog.folder.read_clock()["listens"], 30)
    assert not Caller(port).lease()["is_leaving"]


def test_a_lease_is_use_for_idle_alone_until_it_runs_out(dog):
    dog.start(max_uptime=5000).lease()
    assert dog.tick(4000) == {"idle": 600, "max_uptime": 1000}
    dog.lease(seconds=0.01)
    eventually(lambda: dog.tick(1)["idle"] < 600, 30)
    dog.lease()
    dog.tick(1000)
    assert dog.calls == ["act"] and dog.lease()["is_leaving"]
    assert "parking itself" in dog.resume()["refusal"]


def test_a_node_that_cannot_park_itself_goes_on_granting_leases(dog, monkeypatch):
    def refuse(key, name):
        raise self_stop.KeyRefused("no")

    monkeypatch.setattr(self_stop, "call", refuse)
    assert dog.start().tick(600) == {"idle": 0}
    assert not dog.lease()["is_leaving"] and dog.tick(1) == {"idle": 600}


def test_without_scale_it_only_reports(dog):
    dog.start(is_scaled=False)
    assert not dog.lease()["refusal"] and dog.tick(100) == {"idle": 500}
    assert dog.park()["refusal"] == dog.resume()["refusal"] == "its group has no scale"
    assert dog.lease()["intervals"] == [spending.interval(NOON, NOON + 100, True, spending.FREE)]


def test_parking_waits_for_other_routers_steps_and_logins(dog, monkeypatch):
    dog.start().lease("a")
    dog.lease("b")
    assert dog.park("a")["refusal"] == "another router holds a lease on it"
    with locks.try_lock(StepFiles(dog.layout, "serve.e").lock):
        assert dog.park("b")["refusal"] == "it is in use by a step"
    with monkeypatch.context() as patch:
        patch.setattr(use, "_has_a_login", lambda: True)
        assert dog.park("b")["refusal"] == "it is in use by a login"
    assert not dog.folder.parking.exists()
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(dog.park, "ababab"))
    assert [one["refusal"] for one in answers].count("") == 1 and dog.folder.parking.exists()


def test_a_rented_node_stays_drained_for_its_router_but_not_for_ever(dog, monkeypatch):
    assert dog.start().park("a")["is_leaving"] and dog.lease("b")["is_leaving"]
    assert dog.tick(100) == {"idle": 500}  # so that lease was not granted
    assert dog.resume("b")["refusal"] == "another router is parking it"
    assert not dog.resume("a")["is_leaving"] and not dog.folder.parking.exists()

    assert not dog.park("a")["refusal"]
    monkeypatch.setattr(desk, "DRAINED_SECONDS", 0)
    dog.tick(1)
    assert not dog.lease("b", 0)["is_leaving"]
    dog.tick(600)
    assert dog.calls == ["act"]


def test_a_held_host_is_not_resumed_until_the_operator_does_it(dog):
    assert dog.start(is_rented=False).park()["is_parked"]
    assert dog.park()["refusal"] == "it is parked already"
    for lift in (parking.wake, lambda layout: parking.resume(layout, [])):
        parking.set_held(dog.layout, True)
        refused = dog.resume()
        assert "by hand" in refused["refusal"] and refused["is_held"] and refused["is_parked"]
        lift(dog.layout)
        assert not dog.lease()["is_held"] and not parking.is_parked(dog.layout)
        assert dog.park()["is_parked"]


def test_a_pools_grace_ends_when_its_engines_answer(dog):
    manager = dog.start().process._manager
    files.write_json(probe_file(manager, "engine.e"), {"address": free_port()})
    assert dog.boot(off=HOUR).tick(100) == {"idle": 800}
    files.write_json(probe_file(manager, "engine.e"), {"address": dog.port})  # it answers 501
    assert dog.tick(1) == {"idle": 600}
    dog.settings["is_scaled"] = False
    assert dog.boot(off=HOUR).tick(100) == {"idle": 800}


def test_a_pools_worker_is_not_idle_while_its_head_boots_and_loads(tmp_path, monkeypatch):
    head, worker = (Dog(tmp_path / name, monkeypatch) for name in ("head", "worker"))
    monkeypatch.setattr(Moment, "now", lambda: worker.now)
    files.write_json(head.layout.services / "engine.e/probe.json", {"address": 1})
    files.write_json(worker.layout.services / "engine.e/probe.json", {"address": None})
    head.start()
    worker.start()
    port, addresses = free_port(), ["127.0.0.1", "127.0.0.2"]
    head.settings["peers"] = {"address": addresses[0], "others": addresses[1:], "port": port}
    worker.settings["peers"] = {"address": addresses[1], "others": addresses[:1], "port": port}
    assert worker.boot(off=HOUR).tick(100) == {"idle": 800}
    head.start()
    eventually(lambda: worker.tick(0)["idle"] == 600, 30)
    head.process._peers.used -= 500
    head.process.tick()  # its engine still does not answer
    assert worker.tick(500)["idle"] > 400


PRICES = {"running": 2, "parked": 0.1}
DAILY = {"idle": 1e9, "budget": {"hours_per_day": 3}, "prices": PRICES}


def test_a_day_is_counted_through_reboots_power_cuts_and_parks(dog):
    dog.start(**DAILY).tick(HOUR)
    dog.tick(200)  # which is only in the clock's file
    assert dog.boot(off=60, age=40).left["hours_per_day"] == 2 * HOUR - 300
    assert not dog.park()["refusal"]
    assert dog.boot(off=600, age=100).left["hours_per_day"] == 2 * HOUR - 400
    assert dog.totals() == pytest.approx((HOUR + 400, 600, 2 * (1 + 400 / HOUR) + 0.1 / 6))
    dog.tick(2 * HOUR - 500)
    assert not dog.calls
    dog.tick(50)
    eventually(lambda: dog.tick(0) and dog.calls, 30)  # once it has drained
    assert dog.resume()["refusal"] == "its hours_per_day is spent until 2027-01-16 00:00 UTC"
    assert dog.boot(off=12 * HOUR).left["hours_per_day"] == 3 * HOUR


def test_a_month_counts_what_others_tell_and_what_is_assumed(dog):
    def ran(days_ago, hours):
        start = NOON - days_ago * spending.DAY
        return spending.interval(start, start + hours * HOUR, True, prices)

    prices = {"running": 2, "parked": 0}
    dog.start(idle=1e9, budget={"usd_per_month": 100}, prices=prices, assumed=[ran(9, 10)])
    assert dog.left["usd_per_month"] == 40 * HOUR
    told = dog.lease(intervals=[ran(20, 24), ran(5, 10), ran(-1, 10)])["intervals"]
    assert told == [ran(5, 10)] and dog.tick(0)["usd_per_month"] == 30 * HOUR
    dog.folder.ledger.add([ran(3, 10)])
    assert dog.tick(HOUR)["usd_per_month"] == 19 * HOUR
    assert ran(5, 10) in dog.folder.ledger.read() and ran(9, 10) not in dog.folder.ledger.read()


@pytest.mark.parametrize("jump", [-40 * 24 * HOUR, -HOUR, 20 * HOUR, 400 * 24 * HOUR])
def test_setting_the_clock_gives_no_hours_back_and_takes_none(dog, jump):
    dog.start(**DAILY).tick(HOUR)
    dog.tick(0, jump)
    assert dog.tick(HOUR)["hours_per_day"] == HOUR
    dog.tick(0, -jump)
    assert dog.tick(HOUR / 2)["hours_per_day"] == HOUR / 2
    assert dog.totals().parked_seconds == 0


def test_a_budget_that_outlasts_its_day_never_parks(dog):
    dog.now = Moment("a", 0, NOON - 12 * HOUR)
    dog.start(idle=1e9, budget={"hours_per_day": 24}).tick(24 * HOUR - 30)
    assert not dog.lease()["is_leaving"] and dog.tick(60)["hours_per_day"] == 24 * HOUR - 30


def test_a_machine_that_starts_spent_waits_only_for_an_up(dog):
    dog.start(**DAILY).tick(3 * HOUR)
    assert dog.calls
    assert dog.boot(off=HOUR).lease()["is_leaving"] and dog.tick(170)["hours_per_day"] == 10
    dog.tick(10)
    assert dog.calls

    dog.boot(off=HOUR)
    with locks.try_lock(StepFiles(dog.layout, "limits").lock):
        dog.tick(500)
        assert not dog.calls
        dog.tick(100)  # an `up` that hangs does not keep it billing
        assert dog.calls

    dog.boot(off=HOUR).start(budget={"hours_per_day": 5}).tick(1000)
    assert not dog.calls and not dog.lease()["is_leaving"]


def test_an_owned_host_counts_only_while_its_services_run(dog):
    dog.start(**DAILY, is_rented=False).tick(HOUR)
    dog.park()
    dog.tick(0)
    assert dog.tick(5 * HOUR)["hours_per_day"] == 2 * HOUR
    assert not dog.resume()["is_parked"]
    dog.tick(0)
    dog.tick(2 * HOUR)
    refused = dog.resume()
    assert refused["is_parked"] and "hours_per_day is spent" in refused["refusal"]
    dog.tick(0)
    dog.tick(4 * HOUR)
    assert not dog.resume()["refusal"]


def test_a_new_machine_finds_the_intervals_on_its_volume(tmp_path, monkeypatch):
    def machine(name, token):
        layout = Layout("user", tmp_path / name, tmp_path / "volume")
        files.write_json(layout.owner_file, {"token": token})
        step = {"node": "n", "kind": "volume", "revision": 1, "params": {}, "context": {}}
        StepFiles(layout, "volume").save(step, fingerprint="")
        return Folder(layout)

    now = time.time()
    ran = [spending.interval(now - 9, now - 1, True, PRICES)]
    (first := machine("first", "ours")).intervals(ran)
    first.ledger.copy_soon().join()
    assert not (tmp_path / "volume").exists()  # it is not mounted, and would hide the file
    monkeypatch.setattr("os.path.ismount", lambda path: True)
    first.ledger.copy_soon().join()
    for name, token, found in (("second", "ours", ran), ("third", "another stack's", [])):
        (folder := machine(name, token)).ledger.copy_soon().join()
        assert folder.intervals([]) == found
