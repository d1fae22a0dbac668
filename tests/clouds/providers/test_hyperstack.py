import pytest

from dynamic_providers._shared import cloud as provider
from gpunode.clouds.errors import CloudError, InvalidRequest, NoStock
from tests.simulators.hyperstack import _FLAVORS, _IMAGES
from tests.support.nodes import Node

R535, R570, R595, PLAIN = _IMAGES
VOLUME = {"volume": {"size_gb": 200}}
THROWAWAY = {"volume": {"size_gb": 10, "keep": False}}


def node(group=None, **keys):
    return Node("hyperstack", group, **keys)


def rules(vm, direction="ingress"):
    return [
        rule["remote_ip_prefix"] for rule in vm["security_rules"] if rule["direction"] == direction
    ]


def test_the_create_call_has_the_rules_and_the_label(hyperstack):
    made = node(VOLUME).up()
    [vm] = hyperstack.machines()
    assert not any("sg-rules" in call for call in hyperstack.changes())
    assert (rules(vm), vm["port_randomization"]) == (["203.0.113.7/32"], False)
    assert "node-chat-0" in vm["labels"]
    assert made.machine["usd_per_hour"] == pytest.approx(
        1 + 0.00672043 + 200 * 0.000096774, abs=1e-6
    )


@pytest.mark.parametrize(
    ("fault", "times", "made"),
    [
        ("late_address", 1, 1),
        ("labels_missing", 100, 1),
        ("organization_hidden", 100, 1),
        ("read_times_out", 2, 1),
        ("throttled_for_a_minute", 1, 1),
        ("attach_refused", 3, 1),
        ("volume_delete_refused", 3, 1),
        ("host_key_not_planted", 1, 1),
        ("build_error", 1, 2),
        ("key_refused", 1, 2),
    ],
)
def test_a_passing_fault_is_survived(hyperstack, fault, times, made):
    hyperstack.switch_on(fault, times)
    survivor = node(THROWAWAY).up()
    assert (len(hyperstack.machines()), hyperstack.created) == (1, made)
    survivor.destroy()
    assert hyperstack.leftovers() == []


@pytest.mark.parametrize(
    ("fault", "said", "made"),
    [
        ("key_refused", "refuses our key", 2),
        ("build_error", r"ERROR \(No valid host was found\)", 2),
        ("stock_shown_but_refused", "Not Enough Stock of L40", 0),
        ("no_money_as_402", "add credit", 0),
        ("false_under_200", "add credit", 0),
    ],
)
def test_a_lasting_fault_is_named_and_leaves_no_machine(hyperstack, fault, said, made):
    hyperstack.switch_on(fault)
    with pytest.raises(CloudError, match=f"{said}.*No machine is left"):
        node(VOLUME).up()
    assert (hyperstack.machines(), hyperstack.volumes, hyperstack.created) == ([], {}, made)


@pytest.mark.slow("hundreds of polls")
def test_a_build_that_outlasts_the_wait_is_named_and_then_adopted(hyperstack, clock):
    hyperstack.switch_on("slow_build", 1)
    slow = node()
    with pytest.raises(CloudError, match=r"is still there and bills \$1\.00 an hour"):
        slow.up()
    clock.sleep(3000)
    slow.allow_from, hyperstack.operator = ["198.51.100.1/32"], "198.51.100.1"
    slow.up()
    assert (hyperstack.created, rules(hyperstack.machines()[0])) == (1, ["198.51.100.1/32"])


@pytest.mark.slow("hundreds of polls")
def test_what_never_goes_stays_in_the_state(hyperstack):
    hyperstack.switch_on("endless_volume_delete")
    with pytest.raises(CloudError, match="is not gone yet"):
        (first := node(THROWAWAY).up()).destroy()
    hyperstack.switch_on("endless_build")
    for operation in ((second := node()).up, second.destroy):
        with pytest.raises(CloudError, match="cannot be deleted yet"):
            operation()
    assert (list(first.state), list(second.state)) == (["volume"], ["claim"])


def test_a_modes_port_is_open_from_the_start_and_closed_with_the_mode(hyperstack):
    def ports():
        found = hyperstack.machines()[0]["security_rules"]
        return {(r["protocol"], r["port_range_min"]) for r in found if r["direction"] == "ingress"}

    made = node({"access": "wireguard"}).up()
    assert ports() == {("tcp", 22), ("udp", 51820)}
    assert not any("sg-rules" in call for call in hyperstack.changes())
    made.rental = node().rental
    made.up()
    assert ports() == {("tcp", 22)}


def test_a_machine_behind_the_wrong_rule_is_deleted_and_not_made_again(hyperstack):
    hyperstack.operator = "198.51.100.1"
    with pytest.raises(CloudError, match=r"allow_from has your address.*No machine is left"):
        node().up()
    assert (hyperstack.created, hyperstack.machines()) == (1, [])


@pytest.mark.parametrize(
    ("keys", "sold_out", "flavor"),
    [
        ({"gpu": "l40"}, [], "n3-L40x1"),
        ({"gpu": "H100"}, [], "n3-H100x1"),
        ({"gpu": "H100"}, ["n3-H100x1"], "n3-H100-SXM5x1"),
        ({"gpu": "H100", "gpu_count": 2}, [], "n3-H100x2"),
        ({"gpu": "H100", "spot": True}, [], "n3-H100x1-spot"),
        ({"gpu": "RTX A6000"}, [], "n3-RTX-A6000x1"),
        ({"gpu": "NVIDIA H100 80GB HBM3"}, [], "n3-H100-SXM5x1"),
        ({"gpu": "SXM5"}, [], "n3-H100-SXM5x1"),
    ],
)
def test_gpu_picks_the_cheapest_flavor_in_stock(hyperstack, keys, sold_out, flavor):
    hyperstack.sold_out.update(sold_out)
    node(flavor=None, **keys).up()
    assert hyperstack.machines()[0]["flavor"]["name"] == flavor


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"flavor": "n3-L40"}, "did you mean n3-L40x1"),
        ({"region": "canada-2"}, "did you mean CANADA-1"),
        ({"flavor": None, "gpu": "L4"}, "has no GPU L4"),
        ({"image": "Ubuntu Server 24.04 LTS"}, "has no image"),
        ({"environment": "default-canada"}, "did you mean default-CANADA-1"),
    ],
)
def test_an_unknown_name_gets_the_nearest(hyperstack, keys, said):
    with pytest.raises(CloudError, match=said):
        node(**keys).up()
    assert hyperstack.changes() == []


@pytest.mark.parametrize(
    ("flavor", "images", "flavors", "chosen"),
    [
        ("n3-L40x1", {}, {}, R570),
        ("n3-B300-SXM6x8", {}, {}, R595),
        ("n3-L40x1", {R595: (None, [])}, {}, R595),
        ("n3-L40x1", {R595: ("soft", [])}, {}, R570),
        ("n3-L40x1", {R595: (None, [])}, {"n3-L40x1": ("hard", [PLAIN, R535])}, PLAIN),
        ("n3-L40x1", {}, {"n3-L40x1": ("hard", [R535, R595])}, R535),
    ],
)
def test_the_image_is_the_newest_that_both_lists_allow(hyperstack, flavor, images, flavors, chosen):
    hyperstack.restricted_images |= images
    hyperstack.restricted_flavors |= flavors
    node(flavor=flavor).up()
    assert hyperstack.machines()[0]["image"]["name"] == chosen


@pytest.mark.parametrize("written", [R595, R595.replace("13.2", "13.3")])
def test_a_restricted_image_is_refused_and_never_suggested(hyperstack, written):
    with pytest.raises(CloudError, match=written) as refused:
        node(image=written).up()
    advice = str(refused.value).partition(";")[2]
    assert R570 in advice and "R595" not in advice and hyperstack.changes() == []


def test_a_written_image_narrows_the_flavors(hyperstack):
    hyperstack.restricted_images[R595] = ("hard", ["n3-H100-SXM5x1"])
    node(flavor=None, gpu="H100", image=R595).up()
    assert hyperstack.machines()[0]["flavor"]["name"] == "n3-H100-SXM5x1"


@pytest.mark.parametrize(
    ("keys", "is_real"),
    [
        ({"gpu": "L40S"}, True),
        ({"gpu": "A100 40GB"}, True),
        ({"gpu": "L40", "gpu_count": 8}, True),
        ({"gpu": "L4O"}, False),
        ({"gpu": "L40", "region": "MARS-1"}, False),
    ],
)
def test_only_a_real_card_that_is_not_sold_counts_as_no_stock(hyperstack, keys, is_real):
    with pytest.raises(InvalidRequest) as caught:
        provider.connect("hyperstack").offers(node(flavor=None, **keys).rental)
    assert isinstance(caught.value, NoStock) == is_real


def test_each_offers_keys_find_it_again(hyperstack, monkeypatch):
    monkeypatch.setitem(_FLAVORS, "n3-L40x1-new", ("L40-new", 1))
    hyperstack.prices["L40-new"] = 0.9
    client = provider.connect("hyperstack")
    for name in _FLAVORS:
        [offer] = client.offers(node(flavor=name).rental)
        again = client.offers(node(**{"flavor": None, **offer.keys}).rental)
        assert offer in again and offer.gpus
    assert client.offers(node(flavor=None, gpu="L40").rental)[0].id == "n3-L40x1-new"


def test_a_key_pair_that_a_try_left_in_another_region_is_replaced(hyperstack):
    first = node()
    hyperstack.switch_on("stock_shown_but_refused")
    with pytest.raises(CloudError, match="Not Enough Stock"):
        first.up()
    assert len(hyperstack.keypairs) == 1
    hyperstack.switch_off("stock_shown_but_refused")
    node(region="NORWAY-1", stack_token=first.stack_token).up()
    [pair], [vm] = hyperstack.keypairs.values(), hyperstack.machines()
    assert pair["environment"]["region"] == vm["environment"]["region"] == "NORWAY-1"


def test_a_volume_is_in_reach_only_in_its_region_and_environment(hyperstack):
    node(VOLUME).up()
    client = provider.connect("hyperstack")
    [disk] = client.disks()
    places = [{}, {"region": "NORWAY-1"}, {"environment": "default-CANADA-1"}]
    found = [client.is_in_reach(disk, node(VOLUME, **place).rental) for place in places]
    assert found == [True, False, False]


def test_a_deleted_volume_that_stays_listed_is_gone(hyperstack):
    hyperstack.switch_on("deleted_volume_lingers")
    node(THROWAWAY).up().destroy()
    assert provider.connect("hyperstack").disks() == []
    node(THROWAWAY).up()
    assert [volume["status"] for volume in hyperstack.volumes.values()] == ["deleteed", "in-use"]


def test_an_existing_environment_is_never_deleted(hyperstack):
    hyperstack.add_environment("ours", "CANADA-1")
    node(THROWAWAY, environment="ours").up().destroy()
    assert hyperstack.leftovers() == ["ours"]


def test_without_a_public_address_the_fixed_one_is_used(hyperstack):
    made = Node("hyperstack", stack={"allow_from": ["10.0.0.0/8"]}, public_ip=False).up()
    [vm] = hyperstack.machines()
    assert (made.machine["address"], vm["floating_ip"]) == (f"ubuntu@{vm['fixed_ip']}:22", "")


def test_a_volume_is_kept_with_its_price_and_adopted(hyperstack, said):
    first = node(VOLUME).up()
    with pytest.raises(CloudError, match="is attached to the machine"):
        node(VOLUME).up()
    first.destroy()
    assert "(200 GB) is kept, and bills $0.0194 an hour, $14.13 a month" in said[-1]
    [volume] = hyperstack.volumes.values()
    second = node(VOLUME).up()
    assert list(hyperstack.volumes.values()) == [volume] and volume["status"] == "in-use"

    second.destroy()
    hyperstack.volumes[9] = volume | {"id": 9}
    with pytest.raises(CloudError, match=f"the volumes {volume['id']}, 9 are all called"):
        node(VOLUME).up()


def test_rules_are_added_before_the_stale_go_and_egress_stays(hyperstack, said):
    made = node().up()
    [vm] = hyperstack.machines()
    vm["security_rules"][-1] |= {"protocol": "TCP", "remote_ip_prefix": "203.0.113.7"}
    made.refresh()
    assert made.state["firewall"]["condition"] == "in place"

    by_hand = {"direction": "ingress", "protocol": "tcp", "remote_ip_prefix": "0.0.0.0/0"}
    vm["security_rules"] += [by_hand | {"id": 77}, by_hand | {"protocol": "udp"}]
    made.allow_from, hyperstack.calls[:] = ["198.51.100.1/32"], []
    made.refresh()
    assert "the rule udp/1-65535 from 0.0.0.0/0 has no id" in "".join(said)
    made.up()
    assert [call.split()[0] for call in hyperstack.changes()] == ["POST", "DELETE", "DELETE"]
    assert (rules(vm), len(rules(vm, "egress"))) == (["0.0.0.0/0", "198.51.100.1/32"], 2)


@pytest.mark.parametrize("status", ["SHUTOFF", "HIBERNATED"])
def test_a_stopped_machine_is_started_and_its_new_address_followed(hyperstack, status):
    made = node().up()
    [vm] = hyperstack.machines()
    vm.update(status=status, floating_ip=None)
    made.refresh()
    made.up()
    assert (made.machine["address"], made.machine["generation"]) == (
        f"ubuntu@{vm['floating_ip']}:22",
        1,
    )


@pytest.mark.parametrize("status", ["HIBERNATED", "ERROR"])
def test_a_machine_that_has_served_is_not_given_up_unasked(hyperstack, status):
    made = node().up()
    hyperstack.machines()[0]["status"] = status
    hyperstack.switch_on("restore_without_stock")
    made.refresh()
    with pytest.raises(CloudError, match="pulumi up --replace"):
        made.up()
    assert [vm["status"] for vm in hyperstack.machines()] == [status]


def test_all_pages_are_read(hyperstack):
    for _ in range(5):
        node().up()
    hyperstack.switch_on("small_pages")
    assert len(provider.connect("hyperstack").instances()) == 5
