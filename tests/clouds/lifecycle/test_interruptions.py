"""Each call of `up` and of `destroy` is interrupted in turn, in each way."""

import contextlib
import random

import pytest

from gpunode.clouds import http
from gpunode.common.errors import GpunodeError
from tests.clouds.lifecycle.kinds import KINDS
from tests.support.nodes import Node

WAYS = ["reply lost", "500 before", "500 after", "429", "killed"]
CASES = {
    f"{name}-{number}": (name, *case)
    for name, kind in KINDS.items()
    for number, case in enumerate(kind.cases)
}

pytestmark = pytest.mark.slow("a new node for each call")


class Killed(BaseException):
    pass


@pytest.fixture
def interrupted(cloud, monkeypatch):
    """Runs an operation with one of its calls interrupted. Says whether it got that far."""
    once, kill_after = http.Api._once, []

    def mortal(*arguments):
        try:
            return once(*arguments)
        finally:
            if len(cloud.calls) - 1 in kill_after:
                raise Killed

    monkeypatch.setattr(http.Api, "_once", mortal)

    def run(operation, number, way):
        number += len(cloud.calls)
        if way == "killed":
            kill_after.append(number)
        else:
            cloud.interruptions[number] = way
        with contextlib.suppress(GpunodeError, Killed):
            operation()
        kill_after.clear()
        cloud.interruptions.clear()
        return len(cloud.calls) > number

    return run


@pytest.mark.parametrize("operation", ["up", "destroy"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("cloud", "group", "keys"), CASES.values(), ids=CASES, indirect=["cloud"])
def test_up_ends_with_one_machine_and_destroy_with_none(
    cloud, group, keys, interrupted, clock, operation, way
):
    chance, number = random.Random(f"{cloud.name} {operation} {way}"), 0
    while True:
        cloud.reset()
        cloud.listing_delay = chance.choice([0, 0, 4, 15])
        for fault in (fault for fault in cloud.kind.unsure if chance.random() < 0.5):
            cloud.switch_on(fault)
        node = Node(cloud.name, group, **keys)
        if operation == "destroy":
            node.up()
        if not interrupted(getattr(node, operation), number, way):
            break
        if operation == "up" and chance.random() < 0.7:  # else the user gives up and destroys
            node.refresh()
            node.up()
            clock.sleep(60)
            assert [str(machine["id"]) for machine in cloud.machines()] == [
                node.machine["instance"]
            ]
            assert len(getattr(cloud, "volumes", ())) <= 1
        node.destroy()
        assert cloud.leftovers() == [], f"call {number}"
        number += 1
    assert number >= 8
    print(f"{number} cases")
