"""Starting and parking without Pulumi, with the operator's key and with a router's."""

import itertools
import time
from types import SimpleNamespace

import pytest

from dynamic_providers._shared import cloud as provider
from gpunode.clouds.errors import BadKey, BootFailed, CloudError, Gone, NoStock
from gpunode.clouds.lifecycle.power import Power, handle_of
from tests.clouds.lifecycle.kinds import is_parked
from tests.support.nodes import Node, new_process

QUIET = SimpleNamespace(progress=print, note=print, warn=print)
BOOT_SECONDS = 3  # of each simulator


def power_of(node, **more):
    return Power(handle_of(node.machine) | more, lambda name: None)


def routers_power(cloud, node):
    client, [machine] = provider.of(node.machine), cloud.machines()
    if client.SPEC.NODE_KEY.scope == "account" or not client.SPEC.NODE_KEY.can_start:
        return power_of(node, credentials=client.account_key())
    key = client.router_key(node.machine["instance"], "", lambda path: f"{machine['_api_key']}\n")
    return power_of(node, credentials=key)


def parked(cloud, name, is_routers=False):
    node = Node(name).up()
    power = routers_power(cloud, node) if is_routers else power_of(node)
    power.park(QUIET)
    cloud.calls.clear()
    return node, power, cloud.machines()[0]


def bills(cloud):
    return not is_parked(cloud)


@pytest.mark.parametrize("is_routers", [False, True])
def test_a_wake_is_one_call_and_follows_the_address(cloud, clock, is_routers):
    node, power, machine = parked(cloud, cloud.name, is_routers)
    assert power.look().state == "parked" and not bills(cloud)
    clock.sleep(10)
    began, seen = clock.now(), power.start(QUIET)
    # Vast.ai answers about one instance only every two seconds.
    assert clock.now() - began <= BOOT_SECONDS + (2.1 if is_routers else cloud.kind.wake_lag)
    address = f"{node.machine['address'].partition('@')[0]}@{seen.place[0]}:{seen.place[1]}"
    assert address != node.machine["address"]
    cloud.log_in(address, None)
    assert power.start(QUIET) == power.look() == seen and seen.state == "running"
    assert cloud.starts == {machine["id"]: 1} and cloud.throttled == 0
    if is_routers and cloud.name != "runpod":  # there one list serves all nodes
        assert all(f"/{machine['id']}" in call.path for call in cloud.calls)


def test_a_handle_is_the_same_parked_and_running(cloud):
    node = Node(cloud.name).up()
    first, power = handle_of(node.machine), power_of(node)
    for move in (power.park, power.start):
        move(QUIET)
        node.refresh()
        assert handle_of(node.machine) == first


def test_one_that_another_router_starts_is_not_started_again(cloud):
    node, power, machine = parked(cloud, cloud.name)
    client = provider.of(node.machine)
    client.start(client.get(node.machine["instance"]))
    assert power.start(QUIET).state == "running" and cloud.starts == {machine["id"]: 1}


def test_losing_the_race_for_the_start_is_no_failure(hyperstack):
    _, power, machine = parked(hyperstack, "hyperstack")

    def overtake(request):
        if machine["status"] == "HIBERNATED":
            hyperstack.act(request, machine["id"], "hibernate-restore")

    hyperstack.after_call = overtake
    assert power.start(QUIET).state == "running"


def test_one_that_is_parking_finishes_that_first(cloud):
    node = Node(cloud.name).up()
    client = provider.of(node.machine)
    client.park(client.get(node.machine["instance"]), False)
    assert power_of(node).start(QUIET).state == "running" and cloud.starts.total() == 1


@pytest.mark.parametrize("fault", ["429", "500 before", "500 after", "lost"])
@pytest.mark.slow("every call in turn")
def test_a_wake_survives_a_fault_in_any_call(cloud, fault):
    _, power, _ = parked(cloud, cloud.name)
    for number in itertools.count():
        cloud.calls.clear()
        cloud.starts.clear()
        cloud.interruptions = {number: fault}
        assert power.start(QUIET).state == "running"
        # Vast.ai's call names a state, so repeating it starts nothing more.
        assert cloud.starts.total() == 1 or cloud.name == "vast"
        if len(cloud.calls) <= number:
            break
        cloud.interruptions = {}
        power.park(QUIET)
    assert number > 2


def test_a_wake_outlasts_a_cloud_that_is_down_for_a_while(cloud):
    _, power, _ = parked(cloud, cloud.name)
    cloud.interruptions = dict.fromkeys(range(2, 20), "500 before")
    assert power.start(QUIET).state == "running" and cloud.starts.total() == 1


@pytest.mark.parametrize("is_routers", [False, True])
def test_a_taken_gpu_leaves_no_start_queued(cloud, clock, is_routers):
    _, power, machine = parked(cloud, cloud.name, is_routers)
    cloud.take_gpu(machine)
    with pytest.raises(NoStock, match="GPU is taken"):
        power.start(QUIET)
    cloud.free_gpu(machine)
    clock.sleep(60)
    assert not bills(cloud) and power.start(QUIET).state == "running"


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("vast", {"start_never_scheduled": 1}),
        ("vast", {"start_queued": 1, "stop_fails": 1}),
        ("hyperstack", {"restore_falls_back": 1}),
        ("runpod", {"start_without_gpu": 1}),
        ("runpod", {"start_omits_gpu": 1}),
    ],
)
def test_a_start_that_is_accepted_and_gets_no_gpu_is_given_up_soon(request, clock, name, faults):
    cloud = request.getfixturevalue(name)
    _, power, _ = parked(cloud, name)
    for fault, times in faults.items():
        cloud.switch_on(fault, times)
    began = clock.now()
    with pytest.raises(NoStock, match="taken"):
        power.start(QUIET)
    assert not bills(cloud) and clock.now() - began < 45


def test_a_start_that_cannot_be_cancelled_says_that_it_may_bill(vast):
    _, power, _ = parked(vast, "vast")
    vast.switch_on("start_never_scheduled")
    vast.switch_on("stop_fails")
    with pytest.raises(NoStock, match=r"It may bill, .*; run gpunode park"):
        power.start(QUIET)


def test_one_that_gets_no_address_in_time_is_parked_again(hyperstack):
    node, _, _ = parked(hyperstack, "hyperstack")
    hyperstack.switch_on("late_address")
    with pytest.raises(BootFailed, match="without an address"):
        power_of(node, boot_seconds=20).start(QUIET)
    assert not bills(hyperstack)


@pytest.mark.parametrize("fault", ["late_address", "address_not_restored"])
def test_hyperstacks_public_address_comes_back(hyperstack, fault):
    _, power, machine = parked(hyperstack, "hyperstack")
    hyperstack.switch_on(fault)
    assert power.start(QUIET).place == (machine["floating_ip"], 22)


def test_vasts_direct_port_is_waited_for_but_not_for_ever(vast):
    node, power, machine = parked(vast, "vast")
    vast.switch_on("late_ports")
    assert power.start(QUIET).place[1] == int(machine["ports"]["22/tcp"][0]["HostPort"])
    own = routers_power(vast, node)
    assert own.look().place[1] == machine["ssh_port"]
    vast.switch_on("ports_by_id")
    assert own.look() == power.look()
    power.park(QUIET)
    machine["_faults"].add("no_ports")
    assert power.start(QUIET).place[1] == machine["ssh_port"]


def test_a_container_that_has_crashed_is_started(vast):
    node = Node("vast").up()
    vast.machines()[0]["actual_status"] = "exited"
    assert power_of(node).look().state == "changing"
    assert power_of(node).start(QUIET).state == "running"


def test_an_expired_rental_is_named(vast):
    _, power, machine = parked(vast, "vast")
    vast.expire(machine)
    with pytest.raises(NoStock, match="its rental expired on"):
        power.start(QUIET)


def test_an_own_key_that_may_not_start_names_the_way_out(vast):
    _, power, _ = parked(vast, "vast", is_routers=True)
    vast.switch_on("own_key_cannot_start")
    with pytest.raises(BadKey, match=r"with vast in router\.account_keys"):
        power.start(QUIET)


def test_a_machine_is_gone_only_in_its_own_account(cloud):
    node, power, machine = parked(cloud, cloud.name)
    cloud.accounts["key"] = 2
    new_process()
    for attempt in (Power.look, lambda p: p.start(QUIET), lambda p: p.park(QUIET)):
        with pytest.raises(BadKey, match="use that account's key"):
            attempt(power_of(node))
    cloud.accounts["key"] = 1
    cloud.remove(machine)
    assert power.look().state == "gone"
    with pytest.raises(Gone, match="pulumi up makes another"):
        power.start(QUIET)
    assert cloud.created == 1


@pytest.mark.slow("hundreds of polls")
def test_several_nodes_are_followed_within_the_rate_limit(cloud, clock):
    nodes = [Node(cloud.name).up() for _ in range(4)]
    powers, cloud.throttled = [*map(power_of, nodes)], 0
    cloud.calls.clear()
    clock.sleep(10)
    began = clock.now()
    for power in powers * 30:
        assert power.look().state == "running"
    # Hyperstack allows an address 500 calls a minute, which two routers may have to share.
    assert cloud.throttled == 0 and len(cloud.calls) / (clock.now() - began) < 250 / 60


def test_the_clouds_own_figures_cover_machines_that_are_gone(cloud, clock):
    node = Node(cloud.name).up()
    client, price = provider.of(node.machine), node.machine["usd_per_hour"]
    clock.sleep(10 * 3600)
    number = node.machine["instance"]
    node.destroy()
    cloud.charged = dict.fromkeys(range(1, 150), 0.5)
    found = client.charges(time.time() - 86400, time.time())
    assert found.pop(number) == pytest.approx(10 * price, rel=0.01)
    assert found == {str(other): 0.5 for other in cloud.charged}


def test_a_cloud_that_cannot_park_says_so(toy):
    with pytest.raises(CloudError, match="cannot park or start"):
        power_of(Node("toy").up())
