"""RunPod's client against its simulator: offers, pods, starts, prices and keys."""

from types import SimpleNamespace

import pytest

from dynamic_providers._shared import cloud as provider
from gpunode import clouds
from gpunode.clouds.errors import BadKey, BootFailed, CloudError, InvalidRequest, NoKey
from gpunode.clouds.lifecycle.power import Power, handle_of
from gpunode.clouds.pricing.cost_summary import cost_summary
from gpunode.clouds.pricing.forecast import forecast
from gpunode.node.limits import self_stop
from gpunode.spec.loading.problems import SpecError
from gpunode.state.requirements import Requirement, Requirements
from tests.simulators.runpod import L40S, RTX_4090
from tests.support.nodes import Node, new_process
from tests.support.plans import plan

pytestmark = pytest.mark.slow("a node for each of RunPod's faults")

QUIET = SimpleNamespace(progress=print, note=print, warn=print)
PARKED = {"state": "parked"}
PERSISTENT = {"region": "US-TX-4"}  # it has no network volumes


def client():
    new_process()
    return clouds.connect("runpod", lambda name: None)


def offers(group=None, **keys):
    return client().offers(Node("runpod", group, **keys).rental)


def change(node, group=None, **keys):
    node.rental = Node("runpod", {"timeouts": {"boot": "3m"}, **(group or {})}, **keys).rental
    node.refresh()
    return node.up()


def needing(node, drivers):
    requirements = Requirements(builds=[Requirement(drivers=drivers)])
    node.rental = node.rental.model_copy(update={"requirements": requirements})
    return node


def start_by_up(node):
    address = change(node).machine["address"]
    return address.partition("@")[2]


def start_by_router(node):
    new_process()
    return "{}:{}".format(*Power(handle_of(node.machine), lambda name: None).start(QUIET).place)


STARTS = pytest.mark.parametrize("start", [start_by_up, start_by_router])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"spot": True}, "no spot pods; remove it"),
        ({"user": "ubuntu"}, "only root; remove it"),
        ({"region": "EU RO/1"}, "region.*such as EU-RO-1"),
        ({"disk_gb": 5}, "disk_gb.*10"),
    ],
)
def test_keys_that_no_pod_can_have_are_refused(keys, said):
    with pytest.raises(SpecError, match=said):
        Node("runpod", **keys)


def test_offers_go_by_price_and_then_by_stock(runpod):
    runpod.sold_out.add("US-KS-2")
    found = offers(gpu=["RTX 4090", "L40S"], gpu_count=2, region="eu-nl-1, EU-RO-1, US-KS-2")
    assert [offer.text for offer in found] == [
        f"2x {gpu} in {place}" for gpu in ("RTX 4090", "L40S") for place in ("EU-RO-1", "EU-NL-1")
    ]
    assert found[0].usd_per_hour == pytest.approx(2 * 0.69 + (30 * 0.10 + 60 * 0.07) / 730)
    assert found[0].keys == {"gpu": "RTX 4090", "gpu_count": 2}
    assert (found[0].gpus.number, found[0].gpus.capability) == (2, "8.9")


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"gpu": "L40"}, {"L40"}),
        ({"gpu": "H100"}, {"H100 PCIe", "H100 SXM"}),
        ({"gpu": None, "min_vram_gb": 90}, {"RTX PRO 6000 Server"}),  # and no card of AMD's
    ],
)
def test_a_name_means_its_own_cards(runpod, keys, names):
    assert {offer.keys["gpu"] for offer in offers(**keys)} == names


def test_a_slice_of_a_card_is_offered_only_by_its_whole_name(runpod):
    assert offers(gpu=None)[0].keys["gpu"] == "RTX A5000"
    assert not any("MIG" in offer.id for offer in offers(gpu="RTX PRO 6000"))
    assert "MIG" in offers(gpu="RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb")[0].id


@pytest.mark.parametrize(
    ("keys", "group", "said"),
    [
        ({"gpu": "RTX 4099"}, {}, "did you mean RTX 4090"),
        ({"gpu": "RTX 3070"}, {}, "has no GPU RTX 3070"),  # only the Community Cloud has it
        ({"region": "EU-RO-2"}, {}, "no region EU-RO-2; did you mean EU-RO-1"),
        (PERSISTENT, {"volume": {"size_gb": 50}}, "no volumes in US-TX-4.*EU-RO-1"),
        ({}, {"volume": {"size_gb": 5}}, "10 to 4096 GB; change volume.size_gb"),
        ({"max_usd_per_hour": 0.695}, {}, r"costs \$0\.6999 an hour"),
    ],
)
def test_a_preview_refuses_what_cannot_be_had(runpod, keys, group, said):
    with pytest.raises(InvalidRequest, match=rf"groups\.chat\.machine: .*{said}"):
        forecast([Node("runpod", group, **keys).rental], None, provider.connect)
    assert runpod.changes() == []


@pytest.mark.parametrize("fault", [None, "no_cuda_versions"])
def test_a_host_has_the_cuda_version_of_the_engines_driver(runpod, fault):
    if fault:
        runpod.switch_on(fault)
    needing(Node("runpod"), {"others": 570}).up()
    assert runpod.machines()[0]["cudaVersion"] == "12.8"
    runpod.cuda_versions["13.0"] = False
    with pytest.raises(CloudError, match="in stock"):
        needing(Node("runpod"), {"others": 580}).up()


def test_a_newer_card_needs_a_newer_cuda_version(runpod):
    runpod.cuda_versions |= {"12.8": False, "13.0": False}
    node = needing(Node("runpod", gpu=["RTX PRO 6000", "L40S"]), {"others": 525})
    assert {offer.keys["gpu"] for offer in client().offers(node.rental)} == {"L40S"}


def test_a_pod_publishes_only_ssh_and_the_state_has_none_of_its_environment(runpod):
    node = Node("runpod", labels=["team-a"]).up()
    [pod] = runpod.machines()
    assert (pod["ports"], pod["cloud"], "team-a" in pod["name"]) == (["22/tcp"], "SECURE", True)
    known = f"{node.state} {client().get(pod['id']).details!r}"
    assert [value for value in pod["env"].values() if len(value) > 20 and value in known] == []


@pytest.mark.parametrize(
    "fault",
    [
        *("no_stock", "machine_lacks_resources", "no_stock_in_new_words", "pool_closed"),
        *("no_room_for_volumes", "no_port", "ssh_silent", "key_refused", "ends_in_error"),
        *("old_driver", "start_without_gpu"),
    ],
)
def test_a_refused_or_useless_pod_is_followed_by_one_elsewhere(runpod, fault):
    runpod.switch_on(fault, 1)
    needing(Node("runpod"), {"others": 570}).up()
    [pod], [volume] = runpod.machines(), runpod.volumes.values()
    assert pod["dataCenterId"] == volume["dataCenter"] == "US-KS-2"


@pytest.mark.parametrize(
    "fault",
    [
        *("late_port", "running_while_pulling", "no_data_centers", "no_paging", "empty_runtime"),
        *("slashes_dropped", "graphql_gone", "graphql_errors", "graphql_knows_nobody"),
        *("ssh_needs_its_flag", "pull_bills", "deleted_pod_lingers"),
    ],
)
def test_a_quirk_costs_no_second_pod(runpod, fault):
    runpod.switch_on(fault)
    Node("runpod").up().destroy()
    assert (runpod.created, runpod.leftovers()) == (1, [])


def test_a_data_center_with_a_bad_host_is_tried_again_if_there_is_no_other(runpod):
    runpod.bad_hosts.add("EU-RO-1")
    with pytest.raises(CloudError, match=r"no machine came up.*No machine is left"):
        Node("runpod", region="EU-RO-1").up()
    assert (runpod.created, runpod.leftovers()) == (3, [])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no_stock", "no longer any instances"),
        ("no_stock_for_large_disks", "no longer any instances"),
        ("no_money", "add credit"),
        ("spend_limit", "ask RunPod to raise it"),
        ("no_such_image", "image was not found"),
        ("cloudflare", r"barred \(HTTP 403\): error code: 1010"),
    ],
)
def test_a_refusal_is_named_and_leaves_nothing(runpod, fault, said):
    runpod.switch_on(fault)
    with pytest.raises(CloudError, match=said):
        Node("runpod", container_disk_gb=100).up()
    assert runpod.leftovers() == []


def test_short_pages_are_followed_to_the_end(runpod):
    nodes = [Node("runpod").up() for _ in range(3)]
    runpod.switch_on("short_pages")
    assert {found.id for found in client().instances()} == {n.machine["instance"] for n in nodes}
    assert len(client().disks()) == 3


def test_a_spent_minute_is_waited_for_without_a_refused_call(runpod, clock):
    def spend_the_rest(request):
        runpod.after_call = lambda request: None
        runpod.spend_quota()

    runpod.after_call, found, began = spend_the_rest, client(), clock.now()
    assert found.instances() == found.disks() == []
    assert runpod.throttled == 0 and 50 < clock.now() - began < 65


def test_a_spent_day_is_an_error_and_no_hang(runpod, clock):
    runpod.spend_quota("day")
    began = clock.now()
    with pytest.raises(CloudError, match="keeps limiting"):
        client().instances()
    assert clock.now() - began < 300


@pytest.mark.parametrize("how", ["key_sees_no_pods", "bad_key_as_403", "wrong address"])
def test_not_every_404_proves_a_pod_gone(runpod, monkeypatch, how):
    node = Node("runpod").up()
    if how == "wrong address":
        monkeypatch.setenv("RUNPOD_API_URL", f"{runpod.url}/v3")
    else:
        runpod.switch_on(how)
        monkeypatch.setenv("RUNPOD_API_KEY", "key" if how == "key_sees_no_pods" else "revoked")
    with pytest.raises(CloudError, match=r"HTTP 404|may not"):
        client().get(node.machine["instance"])
    with pytest.raises(CloudError if how == "wrong address" else BadKey):
        node.refresh()


@pytest.mark.parametrize("saved", ['apikey = "key"', '[default]\napi_key = "key"', "= =", None])
def test_the_key_of_runpods_own_clients_is_used(runpod, monkeypatch, tmp_path, saved):
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    if saved:
        (tmp_path / ".runpod").mkdir()
        (tmp_path / ".runpod/config.toml").write_text(saved)
    if "key" in (saved or ""):
        assert client().account().startswith("1/")
    else:
        with pytest.raises(NoKey, match="set RUNPOD_API_KEY or gpunode:runpod_api_key"):
            client()


def test_without_graphql_a_new_key_must_see_what_we_made(runpod, monkeypatch):
    node = Node("runpod").up()
    runpod.switch_on("graphql_gone")
    runpod.accounts |= {"rotated": 1, "other": 2}
    monkeypatch.setenv("RUNPOD_API_KEY", "other")
    for operation in (node.refresh, node.destroy):
        with pytest.raises(BadKey, match="sees none of that key's pods"):
            operation()
    monkeypatch.setenv("RUNPOD_API_KEY", "rotated")
    node.destroy()
    assert runpod.leftovers() == []


def test_without_graphql_another_keys_pods_prove_nothing(runpod, monkeypatch):
    """That is how another account looks in which gpunode is used too."""
    runpod.switch_on("graphql_gone")
    node = Node("runpod").up()
    runpod.remove(*runpod.machines())
    runpod.accounts["second"] = 1
    monkeypatch.setenv("RUNPOD_API_KEY", "second")
    Node("runpod").up()
    with pytest.raises(BadKey, match="sees none of that key's pods"):
        node.refresh()


def test_without_graphql_a_pod_is_gone_for_its_own_key_or_at_the_users_word(runpod, monkeypatch):
    runpod.switch_on("graphql_gone")
    nodes = [Node("runpod", **PERSISTENT).up() for _ in range(2)]
    runpod.end_balance()
    nodes[0].refresh()
    runpod.accounts["rotated"] = 1
    monkeypatch.setenv("RUNPOD_API_KEY", "rotated")
    with pytest.raises(BadKey, match="set GPUNODE_RUNPOD_SAME_ACCOUNT=1"):
        nodes[1].refresh()
    monkeypatch.setenv("GPUNODE_RUNPOD_SAME_ACCOUNT", "1")
    nodes[1].refresh()
    assert ["machine" in node.state for node in nodes] == [False, False]


def test_without_graphql_a_preview_has_a_price_and_no_balance(runpod):
    runpod.switch_on("graphql_gone")
    nodes = plan({"chat": {"machine": {"provider": "runpod", "gpu": "L40S"}}}).nodes
    result = forecast([nodes[0].rental], None, provider.connect)
    assert result.prices["chat-0"] > 0.86 and cost_summary(nodes, result) == []


@pytest.mark.parametrize("includes_disks", [False, True])
@pytest.mark.parametrize(
    ("keys", "running", "parked"), [({}, 3 + 4.2, 4.2), (PERSISTENT, 3 + 6, 12)]
)
def test_a_pod_costs_what_its_offer_said(runpod, includes_disks, keys, running, parked):
    if includes_disks:
        runpod.switch_on("cost_includes_disks")
    prices = {"running": 0.69 + running / 730, "parked": parked / 730}  # the disks' are a month's
    [offer, *_] = offers(**keys)
    assert [offer.usd_per_hour, offer.parked_usd_per_hour] == pytest.approx([*prices.values()])
    node = Node("runpod", max_usd_per_hour=prices["running"], **keys).up()
    assert node.machine["prices"] == pytest.approx(prices, abs=1e-6)


def test_a_pod_that_costs_more_than_its_offer_and_the_cap_is_deleted(runpod):
    def raise_the_price(request):
        runpod.prices[RTX_4090] += 0.5 * (
            request.path == "/v2/network-volumes" and bool(request.body)
        )

    runpod.after_call = raise_the_price
    with pytest.raises(CloudError, match="max_usd_per_hour"):
        Node("runpod", max_usd_per_hour=0.8).up()
    assert runpod.created and runpod.leftovers() == []


@STARTS
@pytest.mark.parametrize("fault", ["late_port", "stale_port", "running_while_pulling"])
def test_a_start_ends_at_the_port_that_answers(runpod, start, fault):
    node = change(Node("runpod").up(), PARKED)
    runpod.switch_on(fault, 1)
    runpod.log_in(start(node), None)
    assert runpod.starts.total() == 1


@STARTS
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("start_refused", "not enough free GPUs"),
        ("start_without_gpu", "started it without one"),
        ("start_omits_gpu", "started it without one"),
        ("start_hides_lost_gpu", "without SSH"),
    ],
)
def test_a_start_with_no_gpu_fails_and_is_parked_again(runpod, start, fault, said):
    node = change(Node("runpod").up(), PARKED)
    runpod.switch_on(fault, 1)
    with pytest.raises(CloudError, match=said):
        start(node)
    assert [pod["status"] for pod in runpod.machines()] == ["EXITED"]
    runpod.log_in(start(node), None)
    assert runpod.created == 1


@STARTS
def test_a_pod_that_stops_itself_for_lack_of_a_gpu_is_not_started_again(runpod, start):
    def stop_itself(request):
        if pod["status"] == "RUNNING":
            runpod.stop(pod)

    node = change(Node("runpod").up(), PARKED)
    [pod], runpod.after_call = runpod.machines(), stop_itself
    runpod.switch_on("start_hides_lost_gpu")
    with pytest.raises(CloudError, match="its GPU may be taken") as raised:
        start(node)
    assert runpod.starts.total() == 1 and not isinstance(raised.value, BootFailed)


def test_a_pod_in_error_bills_until_it_is_started_and_stopped(runpod):
    node = Node("runpod").up()
    [pod] = runpod.machines()
    runpod.stop(pod, "ERROR")
    node.refresh()
    assert not node.machine["parked"] and node.machine["usd_per_hour"] > 0.69
    runpod.take_gpu(pod)
    with pytest.raises(CloudError, match=r"in ERROR.*bills until it is destroyed"):
        change(node, PARKED)
    runpod.free_gpu(pod)
    assert change(node, PARKED).machine["parked"] and pod["status"] == "EXITED"


def test_a_locked_pod_says_why_it_cannot_park(runpod):
    node = Node("runpod").up()
    runpod.machines()[0]["locked"] = True
    with pytest.raises(CloudError, match="locked in RunPod's console"):
        change(node, PARKED)


@pytest.mark.parametrize(("keys", "is_kept"), [({}, True), (PERSISTENT, False), (PERSISTENT, True)])
def test_after_the_balance_has_ended_up_asks_for_credit(runpod, keys, is_kept):
    node = Node("runpod", **keys).up()
    runpod.switch_on("zero_balance_only_stops", bool(keys) and is_kept)
    runpod.end_balance()
    with pytest.raises(CloudError, match="add credit"):
        change(node, **keys)
    runpod.balance = 10
    change(node, **keys)
    assert runpod.created == (1 if is_kept else 2)


@pytest.mark.parametrize(("then", "left"), [("park", ["EXITED"]), ("destroy", [])])
@pytest.mark.parametrize("fault", ["own_key_cannot_stop", "graphql_gone"])
def test_a_pods_own_key_ends_its_billing_and_no_others(
    runpod, monkeypatch, tmp_path, fault, then, left
):
    node, other = Node("runpod").up(), Node("runpod", gpu=L40S).up()
    monkeypatch.setattr(self_stop, "SAVED_KEY", tmp_path / "key")
    self_stop.SAVED_KEY.write_text(runpod.machines()[0]["_api_key"])
    runpod.switch_on(fault)
    own, others = (client().node_key(n.machine["instance"], "", then, False) for n in (node, other))
    assert "headers" not in own
    with pytest.raises(self_stop.StepError):
        self_stop.call(others, "act")
    self_stop.call(own, "probe")
    self_stop.call(own, "act")
    assert [pod["status"] for pod in runpod.machines()] == [*left, "RUNNING"]


def test_a_router_on_a_node_is_refused_without_the_accounts_key():
    pool = {"machine": {"provider": "runpod", "gpu": "L40S"}, "scale": {}}
    pool["engines"] = {"ollama": {"models": ["qwen3:4b"]}}
    groups = {"chat": pool, "front": {"machine": {"provider": "ssh", "hosts": ["10.0.0.1"]}}}
    with pytest.raises(SpecError, match=r"account_keys.*runpod"):
        plan(groups, router={"runs_on": "front"})
