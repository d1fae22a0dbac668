"""With three alternatives, each cloud call of `up` and of `destroy` is interrupted in turn.

`scripts/soak` tries every call. Without it, each case tries a seeded sample of them.
"""

import contextlib
import random

import pytest

from gpunode.clouds import http, pace
from gpunode.common.errors import GpunodeError
from tests.support.alternatives import Group
from tests.support.market import entries

pytestmark = [pytest.mark.slow("many runs against the simulators"), pytest.mark.timeout(3600)]

WAYS = ["reply lost", "500 before", "500 after", "429", "killed"]
# The first cloud refuses the create call, the second one's machines fail to boot, the third serves.
ORDERS = [
    ("hyperstack", "runpod", "vast"),
    ("runpod", "vast", "lambda"),
    ("vast", "lambda", "hyperstack"),
    ("lambda", "hyperstack", "runpod"),
]
SAMPLE = 2


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def few_polls(monkeypatch, clock):
    """Waits look only every 20 seconds. Their further looks would be the same call again."""

    def polls(seconds, longest_pause=None):
        started = clock.now()
        yield 0
        while clock.now() - started < seconds:
            clock.sleep(20)
            yield clock.now() - started

    monkeypatch.setattr(pace, "polls", polls)


@pytest.fixture
def interrupted(market, monkeypatch):
    """Runs an operation with one of its calls interrupted, and returns how many it made."""
    once, run_state = http.Api._once, {}
    by_title = {"Hyperstack": "hyperstack", "Lambda": "lambda", "RunPod": "runpod"}

    def mortal(api, *arguments):
        if run_state.get("is_dead"):  # a call that cleans up would not be made after a kill
            raise Killed
        cloud = market[by_title.get(api.TITLE, "vast")]
        run_state["calls"] = run_state.get("calls", 0) + 1
        way = run_state.get("way") if run_state["calls"] - 1 == run_state.get("number") else None
        if way and way != "killed":
            cloud.interruptions[len(cloud.calls)] = way
        try:
            return once(api, *arguments)
        finally:
            if way == "killed":
                run_state["is_dead"] = True
                raise Killed

    monkeypatch.setattr(http.Api, "_once", mortal)

    def run(operation, number, way):
        run_state.clear()
        run_state.update(number=number, way=way)
        with contextlib.suppress(GpunodeError, Killed):
            operation()
        calls = run_state.get("calls", 0)
        run_state.clear()
        return calls

    return run


def _prepared(market, order, operation, chance):
    market.reset()
    market.refuse(order[0])
    market.fail_to_boot(order[1])
    for cloud in market.values():
        cloud.listing_delay = chance.choice([0, 0, 4, 15])
    has_volume = "vast" not in order and chance.random() < 0.5
    group = Group(
        entries(*order), **{"volume": {"size_gb": 20, "keep": False}} if has_volume else {}
    )
    return group.up() if operation == "destroy" else group


@pytest.mark.parametrize("operation", ["up", "destroy"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_up_ends_with_one_machine_and_destroy_with_none(
    market, interrupted, clock, request, order, operation, way
):
    chance = random.Random(f"{order} {operation} {way}")
    calls = interrupted(getattr(_prepared(market, order, operation, chance), operation), -1, way)
    assert calls >= 8
    numbers = range(calls)
    if not request.config.getoption("soak"):
        numbers = chance.sample(numbers, SAMPLE if operation == "up" else 1)
    for number in numbers:
        group = _prepared(market, order, operation, chance)
        interrupted(getattr(group, operation), number, way)
        if operation == "up" and chance.random() < 0.7:  # else the user gives up and destroys
            if chance.random() < 0.5:  # the clouds before the last have recovered
                for cloud in market.values():
                    cloud._faults.clear()
            group.up()
            clock.sleep(60)
            [found] = market[group.provider()].machines()
            assert str(found["id"]) == group.outputs("Machine")["instance"], f"call {number}"
            assert market.leftovers().keys() == {group.provider()}, f"call {number}"
        group.destroy()
        clock.sleep(60)
        assert market.leftovers() == {}, f"call {number}"
        assert market.most <= 1, f"call {number}"
    print(f"{len(numbers)} of {calls} calls")
