"""A pool's Machine on each simulated cloud, which something else parks and starts."""

import pytest

from dynamic_providers import machine
from gpunode.clouds.lifecycle.power import Power, handle_of
from gpunode.control.machines import Unreported
from tests.support.nodes import Node, new_process
from tests.support.stacks import LLAMACPP

POOL = {"scale": {}, "limits": {"enforced_by": "watch"}, "engines": {"llamacpp": LLAMACPP}}
REPORT = Unreported("chat-0")


def pooled(name, group=None, environment=None, **keys):
    node = Node(name, POOL | (group or {}), {"router": {}}, **keys)
    intent = node.rental.parking.intent_for("chat-0", environment or {})
    node.rental = node.rental.model_copy(
        update={"parking": node.rental.parking.with_intent(intent)}
    )
    return node


def edit(node, *arguments, **keys):
    node.rental = pooled(node.rental.provider, *arguments, **keys).rental
    return node.up()


def power(node):
    new_process()
    return Power(handle_of(node.machine), lambda name: None)


def seen_by_others(node):
    return [node.machine[key] for key in ("generation", "usd_per_hour", "prices", "route")]


@pytest.mark.slow("every moment in turn")
def test_no_moment_of_a_park_or_a_wake_is_a_change(cloud, clock, said):
    node = pooled(cloud.name).up()
    first, states = seen_by_others(node), set()
    for act in ("park", "start") * 2:
        found = machine.cloud.of(node.machine)
        instance = found.get(node.machine["instance"])
        found.park(instance, False) if act == "park" else found.start(instance)
        for _ in range(20):
            node.refresh()
            assert machine.LIFECYCLE.changes(node.machine, node.inputs("machine")) == []
            assert seen_by_others(node) == first
            states.add(power(node).look().state)
            clock.sleep(0.5)
    assert states == {"running", "changing", "parked"} and not any("drift" in s for s in said)
    assert node.machine["address"].endswith("@{}:{}".format(*power(node).look().place))


@pytest.mark.parametrize("refreshes", [True, False])
def test_an_edit_of_the_machine_neither_starts_nor_parks_it(cloud, refreshes):
    node = pooled(cloud.name).up()
    for act, state in ((Power.park, "parked"), (Power.start, "running")):
        act(power(node), REPORT)
        if refreshes:
            node.refresh()
        edit(node, labels=[f"now-{state}"])
        assert power(node).look().state == state and node.machine["generation"] == 0
        assert (f"now-{state}" in str(cloud.machines())) == cloud.kind.edits_labels


def test_the_stack_file_parks_it_at_its_present_address_and_does_not_wake_it(cloud, drained):
    node = pooled(cloud.name).up()
    power(node).park(REPORT)
    node.refresh()
    host, port = power(node).start(REPORT).place
    edit(node, {"state": "parked"})
    assert [address.partition("@")[2] for address in drained] == [f"{host}:{port}"]
    assert node.machine["usd_per_hour"] == node.machine["prices"]["parked"]
    assert edit(node).machine["parked"] and power(node).look().state == "parked"
    edit(node, None, {"GPUNODE_RESUME": "chat-0"})
    assert power(node).look().state == "running" and node.machine["generation"] == 1


def test_a_pool_that_began_parked_is_rented_once_it_may_run(cloud):
    node = pooled(cloud.name, {"state": "parked"}).up()
    assert edit(node, None, {"GPUNODE_RESUME": "other"}).machine["instance"] == ""
    assert not edit(node).machine["parked"] and cloud.created == 1


def test_one_that_is_only_off_is_parked_since_it_bills(hyperstack):
    node = pooled("hyperstack").up()
    hyperstack.machines()[0]["status"] = "SHUTOFF"
    node.refresh()
    assert node.up().machine["parked"] and hyperstack.machines()[0]["status"] == "HIBERNATED"
