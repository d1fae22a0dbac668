"""Renting and destroying, on each simulated cloud."""

import pytest

from dynamic_providers import machine
from gpunode.clouds.errors import BadKey, CloudError
from gpunode.spec.providers import registry
from tests.clouds.lifecycle.kinds import EVERY_CLOUD
from tests.support.nodes import Node, new_process

pytestmark = EVERY_CLOUD


def test_a_clean_life_keeps_to_the_rate_limit(cloud, clock):
    node = Node(cloud.name).up()
    before, cloud.calls[:] = dict(node.machine), []
    clock.sleep(10)
    node.refresh()
    node.up()
    assert (node.machine, cloud.changes()) == (before, [])
    clock.sleep(10)
    node.destroy()
    assert (cloud.leftovers(), cloud.throttled) == ([], 0)


@pytest.mark.parametrize("delay", [0, 40, 62])
def test_a_lost_reply_leaves_one_machine_however_late_it_is_listed(cloud, delay):
    cloud.listing_delay = delay
    cloud.switch_on("create_reply_lost", 1)
    node = Node(cloud.name).up()
    assert [str(found["id"]) for found in cloud.machines()] == [node.machine["instance"]]


def test_a_double_that_shows_only_later_is_drift(cloud, clock):
    def hide_the_first(request):
        if cloud.created:
            cloud.listing_delay = 0

    cloud.listing_delay, cloud.after_call = 500, hide_the_first
    cloud.switch_on("create_reply_lost", 1)
    node = Node(cloud.name).up()
    clock.sleep(500)
    node.refresh()
    assert "is its double" in node.machine["condition"]
    kept = node.machine["instance"]
    node.up()
    assert [str(found["id"]) for found in cloud.machines()] == [kept]


def test_no_money_is_said_plainly(cloud):
    cloud.switch_on(cloud.kind.no_money)
    with pytest.raises(CloudError, match=rf"{cloud.kind.no_money_advice}\. No machine is left"):
        Node(cloud.name).up()


def test_a_failed_delete_says_what_bills(cloud):
    node = Node(cloud.name).up()
    cloud.switch_on("delete_fails")
    with pytest.raises(CloudError, match=r"HTTP 500.*is still there and bills \$[01]\.\d+ an hour"):
        node.destroy()
    assert "machine" in node.state


@pytest.mark.parametrize(("key", "said"), [("revoked", "--run-program"), ("other", "account 0*2")])
def test_a_bad_key_or_another_accounts_proves_nothing_gone(cloud, monkeypatch, key, said):
    node = Node(cloud.name).up()
    cloud.accounts["other"] = 2
    monkeypatch.setenv(registry.spec_of(cloud.name).API_KEY.variable, key)
    for operation in (node.refresh, node.destroy):
        with pytest.raises(BadKey, match=said):
            operation()
    assert "machine" in node.state and len(cloud.machines()) == 1


def test_a_machine_deleted_in_the_console_is_rented_again(cloud):
    node = Node(cloud.name).up()
    first = node.machine["instance"]
    cloud.remove(cloud.machines()[0])
    node.refresh()
    assert "machine" not in node.state
    assert node.up().machine["instance"] != first


def test_stacks_of_one_name_do_not_see_each_other(cloud):
    one, other = Node(cloud.name).up(), Node(cloud.name).up()
    assert len(cloud.machines()) == 2
    one.destroy()
    assert [str(found["id"]) for found in cloud.machines()] == [other.machine["instance"]]


def test_a_leftover_of_another_shape_is_not_adopted(cloud):
    first = Node(cloud.name).up()
    second = Node(cloud.name, stack_token=first.stack_token, **cloud.kind.other_shape).up()
    assert second.machine["instance"] != first.machine["instance"]
    assert len(cloud.machines()) == 1


def test_another_label_needs_no_other_machine(cloud):
    node = Node(cloud.name).up()
    node.rental = Node(cloud.name, labels=["team-a"]).rental
    node.up()
    [found] = cloud.machines()
    assert ("team-a" in str(found)) == cloud.kind.edits_labels and cloud.created == 1


def test_a_refresh_of_many_nodes_shares_its_lists(cloud):
    nodes = [Node(cloud.name).up() for _ in range(5)]
    new_process()
    cloud.calls.clear()
    for node in nodes:
        assert machine.LIFECYCLE.read(node.machine)["condition"] == "running"
    assert len({call.path for call in cloud.calls}) == cloud.kind.lists
    assert len(cloud.calls) <= 2 * cloud.kind.lists
