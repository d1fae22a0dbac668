"""A router parks and wakes a node with a real watchdog, supervisor and proxy."""

import subprocess
import time

import pytest

from gpunode.common.scaling import spending
from gpunode.node import services
from gpunode.node.limits import parking, watchdog
from gpunode.node.serving import gate, loopback
from gpunode.node.system import processes
from tests.node.serving.test_drain import HeldAnswer, in_the_background, is_drained, vllm
from tests.support.calendar_days import one_day_for
from tests.support.job_node import JobNode
from tests.support.stacks import eventually
from tests.support.watchdogs import RealWatchdog

pytestmark = pytest.mark.slow("Caddy and an engine")


def test_a_node_is_drained_parked_and_woken(tmp_path, downloads):
    downloads.add_makers()
    with JobNode(tmp_path, downloads) as node, RealWatchdog(node.layout) as dog:
        node.configure(vllm(node, downloads)).up()
        for stage in (
            _a_resume_calls_a_drain_off,
            _a_park_lets_answers_finish,
            _two_routers_start_it_once,
            _a_request_that_comes_as_idle_is_reached_is_answered,
            _it_wakes_without_a_running_supervisor,
            _a_machine_that_was_parked_drained_boots_and_serves,
            _a_spent_budget_drains_it_first,
        ):
            stage(node, dog)


def _serves(node):
    return eventually(lambda: node.ask() == 200, 60)


def _a_resume_calls_a_drain_off(node, dog):
    held, park = HeldAnswer(node), in_the_background(dog.park)
    eventually(lambda: is_drained(node))
    assert dog.lease("b")["is_leaving"] and "already" in dog.park("b")["refusal"]
    assert not dog.resume("b")["refusal"] and node.ask() == 200
    assert park.result()["refusal"] == "a router has resumed it meanwhile" and held.ends_well()
    dog.lease("b", 0)


def _a_park_lets_answers_finish(node, dog):
    held, park = HeldAnswer(node), in_the_background(dog.park)
    eventually(lambda: is_drained(node))
    assert node.ask() == 503 and held.ends_well()
    assert (park.result()["is_parked"], park.result()["is_leaving"]) == (True, False)
    assert node.ask() is None and not list(gate.markers(node.layout))


def _two_routers_start_it_once(node, dog):
    both = [in_the_background(lambda holder=holder: dog.resume(holder)) for holder in "ab"]
    assert [(one.result()["refusal"], one.result()["is_parked"]) for one in both] == [
        ("", False)
    ] * 2
    _serves(node)
    assert dog.folder.log.read_text().count("a router resumes it") == 1
    assert node.drift("serve") == []
    dog.lease("b", 0)


def _a_request_that_comes_as_idle_is_reached_is_answered(node, dog):
    """A running watchdog would count it as use, so a second one is made to act at once."""
    settings = {"life": "test", **dog.params, "router_port": None}
    second, held = watchdog.Watchdog(dog.folder, settings), HeldAnswer(node)
    acted = in_the_background(lambda: second._act("idle"))
    eventually(lambda: is_drained(node) or acted.done())
    assert node.ask() == 503 and held.ends_well()
    acted.result()
    assert parking.is_parked(node.layout) and not list(gate.markers(node.layout))
    assert not dog.resume()["refusal"]
    _serves(node)


def _it_wakes_without_a_running_supervisor(node, dog):
    assert dog.park()["is_parked"]
    processes.kill_marked(node.layout, "supervisord")
    assert not dog.resume()["refusal"]
    _serves(node)
    pid = services.manager(node.layout).pid("engine.e")
    dog.params["is_rented"] = True
    dog.start()  # which must not take the services along that the former watchdog started
    assert services.manager(node.layout).pid("engine.e") == pid and node.ask() == 200


def _a_machine_that_was_parked_drained_boots_and_serves(node, dog):
    assert dog.park()["is_leaving"] and is_drained(node)
    [marker] = gate.markers(node.layout)
    processes.kill_marked(node.layout)
    marker.touch()  # a power cut leaves it
    for script in (dog.folder.script, node.layout.services / "start.sh"):
        mark = {processes.MARK: processes.mark(node.layout, "supervisord")}
        subprocess.run(["/bin/sh", script], env=mark, check=True)
    _serves(node)
    eventually(lambda: loopback.status_of(dog.port, "/"))
    assert not dog.lease()["is_leaving"] and node.drift("serve") == []


def _a_spent_budget_drains_it_first(node, dog):
    one_day_for(120)
    prices, hours = {"running": 1, "parked": 0}, 1000
    dog.params |= {"is_rented": False, "budget": {"usd_per_month": hours}}
    dog.start(prices=prices)
    held, now = HeldAnswer(node), time.time()
    dear = {"running": (hours - 55 / spending.HOUR) * spending.HOUR, "parked": 0}
    dog.lease(intervals=[spending.interval(now - 7, now - 6, True, dear)])  # so 55 s are left
    eventually(lambda: is_drained(node))
    assert held.ends_well()
    eventually(lambda: parking.is_parked(node.layout))
    assert "usd_per_month is spent" in dog.resume()["refusal"]
    assert "usd_per_month is spent" in dog.folder.report()["spent"]
