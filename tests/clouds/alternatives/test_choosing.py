"""Which entry a node gets, when it keeps that, and what a user is told."""

import pytest

from dynamic_providers import machine
from gpunode.clouds.alternatives import claims
from gpunode.clouds.errors import CloudError
from gpunode.clouds.pricing.cost_summary import cost_summary
from gpunode.clouds.pricing.forecast import Forecast
from gpunode.common.errors import GpunodeError
from gpunode.spec.loading.problems import SpecError
from tests.simulators import hyperstack as simulated
from tests.support import shapes
from tests.support.alternatives import Group
from tests.support.market import entries
from tests.support.nodes import MACHINES

pytestmark = pytest.mark.slow("four simulators, and waits that poll")

THREE = ("hyperstack", "runpod", "vast")
NORWAY = MACHINES["hyperstack"] | {"region": "NORWAY-1"}


def created(market):
    return sum(cloud.created for cloud in market.values())


def test_the_third_entry_serves_and_is_kept_when_the_first_is_back(market):
    market.sell_out("hyperstack")
    market.refuse("runpod")
    group = Group(entries(*THREE)).up()
    assert (market.machines(), market.most) == (["vast"], 1)
    assert market.leftovers().keys() == {"vast"}

    market.restock("hyperstack")
    assert group.up().changes == []
    assert group.write(entries(*reversed(THREE))).up().changes == []
    assert group.write(MACHINES["vast"]).up().changes == []
    group.destroy()
    assert (market.leftovers(), created(market)) == ({}, 1)


@pytest.mark.parametrize("first", ["hyperstack", "lambda", "runpod", "vast"])
@pytest.mark.parametrize("cause", ["sell_out", "refuse", "fail_to_boot", "cap", "no_money"])
def test_each_cause_leads_to_the_next_entry(market, said, first, cause):
    second = "runpod" if first == "vast" else "vast"
    written = entries(first, second)
    if cause == "cap":
        written[0]["max_usd_per_hour"] = 0.01
    elif cause == "no_money":
        market[first].switch_on("quota_exceeded" if first == "lambda" else "no_money")
    else:
        getattr(market, cause)(first)
    Group(written).up()
    assert (market.machines(), market.most) == ([second], 1)
    assert market.leftovers().keys() == {second}
    assert any("machine[0] on" in line and "is passed over" in line for line in said)


def test_a_mapping_becomes_a_list_without_any_change(market):
    group = Group(MACHINES["vast"]).up()
    assert group.write(entries("vast", "runpod")).up().changes == []
    assert group.write(entries("runpod", "vast")).up().changes == []

    market["vast"].remove(*market["vast"].machines())
    assert group.up().provider() == "runpod"
    assert (market.leftovers().keys(), market.most) == ({"runpod"}, 1)


def test_when_all_fail_each_entry_has_a_line_and_nothing_is_left(market):
    market.sell_out("hyperstack")
    market["runpod"].switch_on("no_money")
    written = entries(*THREE)
    written[2]["max_usd_per_hour"] = 0.05
    with pytest.raises(GpunodeError) as failure:
        (group := Group(written)).up()
    first, second, third = failure.value.message.split("\n")
    assert first.startswith("machine[0] on Hyperstack: nothing that fits is in stock")
    assert second.startswith("machine[1] on RunPod: ") and "balance" in second
    assert third.startswith("machine[2] on Vast.ai: the cheapest offer")
    assert market.leftovers() == {}

    market.restock("hyperstack")
    assert group.up().provider() == "hyperstack"


def test_a_refused_key_is_passed_over_and_blocks_no_destroy(market, said):
    market["hyperstack"].accounts.clear()
    group = Group(entries(*THREE))
    [warning] = [text for text in group.preview().warnings if "machine[0]" in text]
    assert "is passed over: Hyperstack refuses the API key" in warning
    assert group.up().provider() == "runpod"

    market["vast"].accounts.clear()  # it was claimed, and never asked
    group.destroy()
    assert market.leftovers() == {}


def test_no_other_entry_is_tried_while_a_create_call_is_unsettled(market):
    cloud, group = market["hyperstack"], Group(entries(*THREE))
    accounts = dict(cloud.accounts)
    cloud.switch_on("create_reply_lost", 1)
    cloud.after_call = lambda request: cloud.created and cloud.accounts.clear()
    cloud.listing_delay = 30
    for _ in range(2):
        with pytest.raises(GpunodeError, match="Hyperstack may have a machine of this node's"):
            group.up()
    with pytest.raises(GpunodeError, match="A machine may be left billing"):
        group.destroy()
    assert market.machines() == ["hyperstack"]

    cloud.after_call, cloud.accounts = market.count, accounts
    group.write(entries(*reversed(THREE))).up()
    assert (market.machines(), created(market)) == (["hyperstack"], 1)


def test_a_machine_of_a_killed_up_goes_with_its_entry(market):
    cloud, group = market["hyperstack"], Group(entries(*THREE))
    accounts = dict(cloud.accounts)
    cloud.after_call = lambda request: cloud.created and cloud.accounts.clear()
    with pytest.raises(GpunodeError):
        group.up()
    cloud.after_call, cloud.accounts = market.count, accounts
    group.write(MACHINES["vast"]).up()
    assert (market.leftovers().keys(), market.most) == ({"vast"}, 1)


def test_removing_the_entry_of_a_running_node_needs_permission(market):
    group = Group(entries(*THREE)).up()
    with pytest.raises(SpecError, match="has no entry for the machine of chat-0") as refusal:
        group.write([*entries("runpod", disposable=True), MACHINES["vast"]]).up()
    assert "{provider: hyperstack, region: CANADA-1, flavor: n3-L40x1}" in refusal.value.message

    market.sell_out("runpod", "vast")
    with pytest.raises(GpunodeError, match="The old machine is kept"):
        group.write(entries("runpod", "vast", disposable=True)).up()
    assert market.machines() == ["hyperstack"]

    market.restock("vast")
    assert group.up().provider() == "vast"
    assert (market.leftovers().keys(), market.most) == ({"vast"}, 1)


def test_a_node_moves_between_regions_of_one_account(market):
    group = Group([MACHINES["hyperstack"], NORWAY]).up()
    market["hyperstack"].remove(*market["hyperstack"].machines())
    group.write([NORWAY, MACHINES["hyperstack"]]).up()
    [vm] = market["hyperstack"].machines()
    assert "replace Claim" in group.changes
    assert (str(vm["id"]), created(market)) == (group.outputs("Machine")["instance"], 2)
    group.destroy()
    assert market.leftovers() == {}


def test_a_parked_node_stays_with_its_entry(market):
    market.sell_out("hyperstack")
    group = Group(entries("hyperstack", "vast")).up()
    market.restock("hyperstack")
    group.write(entries("hyperstack", "vast"), state="parked").up()
    group.write(entries("hyperstack", "vast")).up()
    assert (market.machines(), created(market)) == (["vast"], 1)


def test_a_node_that_starts_parked_chooses_when_it_is_woken(market):
    group = Group(entries("hyperstack", "vast"), state="parked").up()
    assert created(market) == 0
    market.refuse("hyperstack")
    assert group.write(entries("hyperstack", "vast")).up().provider() == "vast"


def test_a_node_that_waits_for_a_resume_is_not_rented_by_an_up(market):
    limits = {"idle": "1h", "then": "destroy", "resume": "manual", "enforced_by": "watch"}
    group = Group(entries("hyperstack", "vast"), limits=limits).up()
    market["hyperstack"].remove(*market["hyperstack"].machines())
    assert (group.up().up().changes, market.machines()) == ([], [])

    market.sell_out("hyperstack")
    group.stack = {"environment": {"GPUNODE_RESUME": "chat-0"}}
    assert group.up().provider() == "vast"


@pytest.mark.parametrize("first", ["hyperstack", "lambda", "runpod"])
def test_a_volume_ties_a_node_to_its_cloud(market, first):
    written = entries(first, "runpod" if first == "hyperstack" else "hyperstack")
    group = Group(written, volume={"size_gb": 20}).up()
    market[first].remove(*market[first].machines())
    market.sell_out(first)
    for _ in range(2):  # the second time, only the kept volume is left of the stack
        with pytest.raises(GpunodeError, match=r"machine\[1\] on \w+: the volume \S+ ties the"):
            group.up()
        group.destroy()
        group = Group(written, volume={"size_gb": 20})
    market.restock(first)
    assert group.write(written[::-1], volume={"size_gb": 20}).up().provider() == first
    assert len(market[first].volumes) == 1


def test_the_disk_that_outlives_a_pod_ties_its_node_too(market):
    cloud, group = market["runpod"], Group(entries("runpod", "vast")).up()
    [volume] = cloud.volumes
    cloud.remove(*cloud.machines())
    market.sell_out("runpod")
    group.used.clear()  # as after an `up` with `state: parked`
    with pytest.raises(GpunodeError, match="Its disk ties the node to RunPod"):
        group.up()
    for written in (entries("vast", "hyperstack"), MACHINES["vast"]):
        with pytest.raises(SpecError, match="disposable: true"):
            group.write(written).up()
    assert (list(cloud.volumes), market.machines()) == ([volume], [])

    group.write(entries("runpod", "vast", disposable=True)).up()
    assert market.leftovers().keys() == {"vast"}


def test_the_stacks_cap_leads_to_a_cheaper_entry(market):
    market["runpod"].accounts.clear()  # a cloud that cannot be asked has nothing to count
    group = Group(entries(*THREE), {"max_usd_per_hour": 1.6}, count=2)
    assert [node.provider for node in group.preview().nodes] == ["hyperstack", "vast"]
    group.up()
    assert market.machines() == ["hyperstack", "vast"]


def test_a_cluster_shares_one_entry(market):
    cloud = market["hyperstack"]
    engines = {"vllm": {"model": "test/smol"}}
    group = Group([MACHINES["hyperstack"], NORWAY], count=2, cluster=True, engines=engines)

    def sell_the_last_one(request):
        market.count()
        if cloud.created == 1 and not cloud.strikes("build_error") and not hasattr(cloud, "done"):
            cloud.done = True
            cloud.switch_on("stock_shown_but_refused", 1)

    cloud.after_call = sell_the_last_one
    group.up()
    places = [group.outputs("Machine", node)["place"] for node in ("chat-0", "chat-1")]
    assert places == [{"region": "NORWAY-1"}] * 2
    assert (len(cloud.machines()), cloud.created, market.most) == (2, 3, 2)
    assert group.up().changes == []


def test_a_preview_names_the_choice_its_price_and_the_dearest_case(market):
    market.sell_out("hyperstack")
    written = [MACHINES["hyperstack"] | {"max_usd_per_hour": 1.1}, *entries("vast", "lambda")]
    planned = Group(written, count=2).preview()
    passed, likely, dearest = planned.choices["chat"]
    assert passed.startswith("machine[0] on Hyperstack is passed over: nothing that fits")
    assert likely.startswith("the likely choice is machine[1] on Vast.ai: ")
    price = float(likely.rpartition("$")[2].split()[0])
    assert dearest == "the dearest case for a new node is machine[2] on Lambda, for $1.29 an hour"
    assert planned.surcharges["chat"] == pytest.approx(2 * (1.29 - price), abs=1e-3)
    assert created(market) == 0


def test_a_typo_in_a_later_entry_fails_the_preview_and_a_card_not_sold_does_not(market):
    with pytest.raises(SpecError, match=r"chat.machine\[1\]: RunPod has no GPU H1000; did you"):
        Group([MACHINES["vast"], {"provider": "runpod", "gpu": "H1000"}]).preview()
    assert Group([{"provider": "lambda", "gpu": "RTX 4090"}, MACHINES["vast"]]).up().provider() == (
        "vast"
    )


@pytest.mark.parametrize("first", ["hyperstack", "lambda", "runpod", "vast"])
def test_a_number_of_gpus_that_a_cloud_does_not_sell_leads_to_the_next_entry(market, first):
    second = "runpod" if first == "vast" else "vast"
    written = entries(first, second)
    if written[0].pop("flavor", None):
        written[0]["gpu"] = "L40"
    written[0]["gpu_count"] = 14
    assert Group(written).up().provider() == second


@pytest.mark.parametrize("is_sold_out", [False, True])
def test_an_entry_that_the_model_does_not_fit_fails_the_preview(market, downloads, is_sold_out):
    roomy = {"provider": "hyperstack", "region": "CANADA-1", "flavor": "n3-H100x1"}
    stack = {"environment": shapes.publish(downloads).environment}
    keys = {"engines": {"vllm": {"model": list(shapes.MODELS)[2]}}, "volume": {"size_gb": 200}}
    if is_sold_out:
        market.sell_out("runpod")
    with pytest.raises(SpecError, match=r"chat.machine\[1\]: 1x RTX 4090 .*will not do") as refusal:
        Group([roomy, MACHINES["runpod"]], stack, **keys).preview()
    assert len(refusal.value.problems) == 1


def test_a_preview_names_an_account_key_that_only_a_later_entry_needs(market):
    limits = {"idle": "1h", "enforced_by": "node"}
    nodes = Group(entries("vast", "hyperstack"), limits=limits).preview().nodes
    [said] = cost_summary(nodes, Forecast())
    assert said.endswith(
        "under another entry, a node holds the key to your whole Hyperstack account"
    )


@pytest.mark.parametrize("gpu", [None, ["RTX 4090", "H100"]])
def test_an_entry_of_which_only_small_gpus_are_left_counts_as_sold_out(market, downloads, gpu):
    cloud = market["runpod"]
    stack = {"environment": shapes.publish(downloads).environment}
    keys = {"engines": {"vllm": {"model": list(shapes.MODELS)[2]}}, "volume": {"size_gb": 200}}
    roomy = {"provider": "hyperstack", "region": "CANADA-1", "flavor": "n3-H100x1"}
    group = Group([{"provider": "runpod", "gpu": gpu, "gpu_count": 1}, roomy], stack, **keys)
    assert group.preview().nodes[0].provider == "runpod"
    cloud.sold_out |= {name for name in cloud.prices if "4090" not in name}
    assert "none in stock will do" in group.preview().choices["chat"][0]
    assert group.up().provider() == "hyperstack"


def test_a_node_runs_on_although_its_cloud_no_longer_lists_its_flavor(market, monkeypatch):
    group = Group(entries("hyperstack", "vast")).up()
    others = {name: its for name, its in simulated._FLAVORS.items() if name != "n3-L40x1"}
    monkeypatch.setattr(simulated, "_FLAVORS", others)
    assert group.up().changes == []
    with pytest.raises(SpecError, match=r"machine\[0\]: .*n3-L40x1"):
        Group(entries("hyperstack", "vast")).preview()


@pytest.fixture
def first_watchdog_fails(monkeypatch):
    """So the first entry fails only after its machine has got the volume."""
    guard, failures = machine._guard, [CloudError("limits: the cloud refuses the node's key")]

    def fail_once(*arguments, **options):
        if failures:
            raise failures.pop()
        guard(*arguments, **options)

    monkeypatch.setattr(machine, "_guard", fail_once)


@pytest.mark.parametrize("first", ["hyperstack", "lambda", "runpod"])
def test_a_failed_entry_leaves_no_empty_volume(market, first_watchdog_fails, first):
    second = "runpod" if first == "hyperstack" else "hyperstack"
    group = Group(entries(first, second), volume={"size_gb": 20, "keep": True}).up()
    assert (market[first].created, group.provider()) == (1, second)
    assert market.leftovers().keys() == {second}


@pytest.mark.parametrize("first", ["hyperstack", "lambda", "runpod"])
def test_a_failed_entry_leaves_an_older_volume_that_a_list_had_hidden(
    market, monkeypatch, request, first
):
    second = "runpod" if first == "hyperstack" else "hyperstack"
    Group(entries(first, second), volume={"size_gb": 20}).up().destroy()
    [volume] = market[first].volumes
    request.getfixturevalue("first_watchdog_fails")
    new_claim = claims.new_claim
    monkeypatch.setattr(
        claims, "new_claim", lambda *given: new_claim(*given) | {"owns_volume": True}
    )
    assert Group(entries(first, second), volume={"size_gb": 20}).up().provider() == second
    assert list(market[first].volumes) == [volume]
