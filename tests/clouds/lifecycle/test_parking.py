"""Parking and resuming on each simulated cloud that can."""

import pytest

from dynamic_providers._shared import cloud as provider
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.clouds.pricing.cost_summary import cost_summary
from gpunode.clouds.pricing.forecast import forecast
from gpunode.common.step_errors import StepError
from gpunode.node.limits import self_stop
from tests.clouds.lifecycle.kinds import is_parked, status
from tests.support.nodes import MACHINES, Node, new_process
from tests.support.plans import plan

PARKED = {"state": "parked"}
MANUAL = {"limits": {"resume": "manual"}}


def change(node, group=None, stack=None, **machine):
    node.rental = Node(node.rental.provider, group, stack, **machine).rental
    node.refresh()
    return node.up()


def park_itself(cloud, node, monkeypatch, tmp_path, then="park", keeps_address=False):
    monkeypatch.setattr(self_stop, "SAVED_KEY", tmp_path / "key")
    self_stop.SAVED_KEY.write_text(cloud.machines()[0].get("_api_key", ""))
    key = provider.of(node.machine).node_key(node.machine["instance"], "", then, keeps_address)
    self_stop.call(key, "probe")
    self_stop.call(key, "act")
    return key


@pytest.fixture
def parks(cloud, clock, monkeypatch, tmp_path):
    def parks(node, **options):
        key = park_itself(cloud, node, monkeypatch, tmp_path, **options)
        clock.sleep(10)
        return key

    return parks


def test_parked_and_back(cloud):
    node = Node(cloud.name).up()
    first = dict(node.machine)
    change(node, PARKED)
    assert is_parked(cloud) and node.machine["usd_per_hour"] == cloud.kind.prices[1]
    cloud.calls.clear()
    change(node, PARKED)
    assert cloud.changes() == [] and is_parked(cloud)
    change(node)
    assert not is_parked(cloud) and not node.machine["parked"]
    assert (node.machine["instance"], node.machine["generation"]) == (first["instance"], 1)
    assert node.machine["usd_per_hour"] == cloud.kind.prices[0]
    change(node, PARKED).destroy()
    assert cloud.leftovers() == []


def test_a_state_from_before_parking_needs_no_change(cloud):
    node = Node(cloud.name).up()
    for key in ("parked", "park", "waits"):
        del node.machine[key]
    del node.machine["context"]["wakes"], node.machine["context"]["rental"]["parking"]
    node.refresh()
    assert not {"parked", "park"} & node.up().machine.keys()
    assert change(node, PARKED).machine["parked"] and cloud.created == 1


def test_nothing_is_rented_for_a_parked_node(cloud):
    node = Node(cloud.name, PARKED).up()
    change(change(node), PARKED)
    cloud.remove(cloud.machines()[0])
    assert change(node, PARKED).machine["parked"] and cloud.created == 1
    node.destroy()
    assert cloud.leftovers() == []


def test_a_parked_node_that_was_started_in_the_console_is_parked_again(cloud, clock):
    node = change(Node(cloud.name).up(), PARKED)
    found = provider.of(node.machine)
    found.start(found.get(node.machine["instance"]))
    clock.sleep(10)
    assert not is_parked(cloud) and change(node, PARKED).machine["parked"] and is_parked(cloud)


@pytest.mark.parametrize("refreshes", [True, False])
def test_only_gpunode_resume_wakes_a_manual_node(cloud, parks, refreshes):
    parks(node := Node(cloud.name, MANUAL).up())
    if refreshes:
        node.refresh()
    node.rental = Node(cloud.name, MANUAL, labels=["new"]).rental
    assert node.up().machine["parked"] and is_parked(cloud)
    change(node, MANUAL, {"environment": {"GPUNODE_RESUME": "chat-0"}})
    assert not is_parked(cloud) and node.machine["generation"] == 1


def test_a_manual_node_that_destroyed_itself_is_not_rented_again_by_up(cloud, parks):
    limits = {"idle": "1h", "then": "destroy", "resume": "manual", "enforced_by": "node"}
    parks(node := Node(cloud.name, {"limits": limits}).up(), then="destroy")
    change(node, {"limits": limits})
    assert cloud.machines() == [] and node.machine["parked"]
    change(node, {"limits": limits}, {"environment": {"GPUNODE_RESUME": "chat-0"}})
    assert len(cloud.machines()) == 1


def test_a_preview_prices_parking_and_resuming(cloud, parks):
    def preview(group, **stack):
        new_process()
        nodes = plan({"chat": {"machine": MACHINES[cloud.name], **group}}, **stack).nodes
        result = forecast([nodes[0].rental], node.stack_token, provider.connect)
        return result.prices["chat-0"], "\n".join(cost_summary(nodes, result))

    node, (running, parked) = Node(cloud.name).up(), cloud.kind.prices
    assert cloud.kind.balance_lasts in preview({})[1]
    assert preview(PARKED)[0] == parked
    parks(node)
    price, said = preview({})
    assert price == running and "billing resumes at $" in said
    price, said = preview(MANUAL)
    assert price == parked and "gpunode resume wakes it" in said
    with pytest.raises(InvalidRequest, match="the stack would cost"):
        preview({}, max_usd_per_hour=0.1)


@pytest.mark.parametrize("fault", ["start_queued", "start_never_scheduled"])
def test_a_failed_resume_cancels_the_start_and_loses_nothing(vast, fault):
    node = change(Node("vast").up(), PARKED)
    vast.switch_on(fault)
    with pytest.raises(CloudError, match=r"or if_taken: replace.*bills \$0\.0125 an hour"):
        change(node)
    assert is_parked(vast) and vast.created == 1
    vast.switch_off(fault)
    assert change(node).machine["instance"] == str(vast.machines()[0]["id"])


@pytest.mark.parametrize("cloud", ["hyperstack", "vast"], indirect=True)
def test_if_taken_replaces_only_when_another_can_be_had(cloud, said):
    keys = {"if_taken": "replace"}
    node = change(Node(cloud.name, **keys).up(), PARKED, **keys)
    first, is_vast = node.machine["instance"], cloud.name == "vast"
    cloud.switch_on("start_queued" if is_vast else "restore_without_stock")
    if is_vast:
        cloud.switch_on("key_refused")
    else:
        cloud.sold_out.add("n3-L40x1")
    with pytest.raises(CloudError, match=f"The machine {first} is still there"):
        change(node, **keys)
    assert is_parked(cloud)
    if is_vast:
        cloud.switch_off("key_refused")
    else:
        cloud.sold_out.clear()
    assert change(node, **keys).machine["instance"] != first and not is_parked(cloud)
    assert any("its own disk is lost" in line for line in said)


def test_if_taken_fail_keeps_even_a_spot_machine(vast):
    keys = {"spot": True, "if_taken": "fail"}
    node = change(Node("vast", **keys).up(), PARKED, **keys)
    vast.switch_on("start_queued")
    with pytest.raises(CloudError, match="cannot run now"):
        change(node, **keys)
    assert vast.created == 1


def test_a_machine_that_is_only_off_is_not_parked(hyperstack):
    node = Node("hyperstack").up()
    hyperstack.machines()[0]["status"] = "SHUTOFF"
    node.refresh()
    assert not node.machine["parked"] and node.machine["usd_per_hour"] > 1
    change(node, PARKED)
    assert status(hyperstack) == "HIBERNATED"


@pytest.mark.parametrize("cloud", ["hyperstack"], indirect=True)
@pytest.mark.parametrize("by_itself", [False, True])
def test_an_address_that_clients_know_is_retained(cloud, parks, by_itself):
    node = Node("hyperstack").up()
    address = node.machine["address"]
    if by_itself:
        parks(node, keeps_address=True)
    else:
        wish = node.rental.parking.model_copy(update={"is_wanted": True, "keeps_address": True})
        node.rental = node.rental.model_copy(update={"parking": wish})
        assert node.up().machine["usd_per_hour"] == 0.016398
    assert change(node).machine["address"] == address


@pytest.mark.parametrize("keys", [{"flavor": "n3-L40x1"}, {"flavor": "n3-H100x1", "spot": True}])
def test_a_flavor_that_cannot_hibernate_is_refused(hyperstack, keys):
    hyperstack.without_hibernation.add("n3-L40x1")
    limits = {"idle": "1h", "enforced_by": "watch"}
    parking = Node("hyperstack", {"limits": limits}, **keys).rental
    with pytest.raises(InvalidRequest, match=r"groups\.chat\.machine: n3-\S+ cannot hibernate"):
        forecast([parking], None, provider.connect)
    node = Node("hyperstack", {"limits": limits | {"then": "destroy"}}, **keys).up()
    with pytest.raises(InvalidRequest, match="cannot hibernate"):
        forecast([parking], node.stack_token, provider.connect)
    with pytest.raises(CloudError, match="cannot hibernate, so it bills"):
        change(node, PARKED, **keys)


@pytest.mark.parametrize("cloud", ["vast"], indirect=True)
def test_a_node_gets_no_key_to_vasts_account(cloud, parks):
    node, other = Node("vast").up(), Node("vast").up()
    key = parks(node)
    assert "headers" not in key
    key["act"]["url"] = key["act"]["url"].replace(*(n.machine["instance"] for n in (node, other)))
    with pytest.raises(self_stop.KeyRefused):
        self_stop.call(key, "act")


def test_a_refusal_under_200_is_a_failure(vast, clock, monkeypatch, tmp_path):
    node = Node("vast").up()
    vast.switch_on("stop_fails")
    with pytest.raises(StepError, match="HTTP 200: The host does not respond"):
        park_itself(vast, node, monkeypatch, tmp_path)
