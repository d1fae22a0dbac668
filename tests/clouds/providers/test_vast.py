import re
import time
from types import SimpleNamespace

import pytest

from dynamic_providers._shared import cloud as provider
from gpunode.clouds import containers
from gpunode.clouds.errors import BadKey, CloudError, InvalidRequest, NoStock
from gpunode.clouds.pricing.forecast import forecast
from gpunode.control import state
from gpunode.control.machines import Machines
from gpunode.node.services import boot
from gpunode.plan.models import UNKNOWN_GB
from tests.support.nodes import Node, new_process

DAY = 86_400


def node(group=None, **keys):
    return Node("vast", group, **keys)


def warnings(made):
    new_process()
    return "\n".join(forecast([made.rental], made.stack_token, provider.connect).warnings)


def offered(rental):
    return [int(offer.id) for offer in provider.connect("vast").offers(rental)]


@pytest.mark.parametrize("server_filters", [True, False])
@pytest.mark.parametrize(
    ("keys", "misfit"),
    [
        ({"gpu": "rtx_4090"}, {"gpu_name": "RTX 4080"}),
        ({}, {"num_gpus": 2}),
        ({"gpu": None, "min_vram_gb": 24}, {"gpu_ram": 16376}),
        ({"disk_gb": 300}, {"disk_space": 200}),
        ({"min_download_mbps": 800}, {"inet_down": 700}),
        ({"min_upload_mbps": 500}, {"inet_up": 100}),
        ({"min_reliability": 0.99}, {"reliability": 0.985}),
        ({}, {"verification": "deverified"}),
        ({"countries": "us, ca"}, {"geolocation": None}),
        ({}, {"driver_version": "535.86.05"}),
        ({}, {"duration": 3600}),
        ({}, {"geolocation": "Sichuan, CN"}),
        ({"gpu": "4090"}, {"gpu_name": "RTX 4090D"}),
    ],
)
def test_each_filter_holds_whether_or_not_the_server_keeps_it(vast, keys, misfit, server_filters):
    vast.add_offer(0.01, **misfit)
    if not server_filters:
        vast.switch_on("search_ignores_filters")
    assert offered(node({"engines": "ollama"}, **keys).rental) == list(range(1, 11))
    [search] = (call for call in vast.calls if "bundles" in call.path)
    assert search.body["limit"] <= 20


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("H100", ["H100 NVL", "H100 PCIE", "H100 SXM"]),
        ("a100", ["A100 PCIE", "A100 SXM4"]),
        ("RTX PRO 6000", ["RTX PRO 6000 S", "RTX PRO 6000 WS"]),
        ("H100 PCIe, H100-SXM5", ["H100 PCIE", "H100 SXM"]),
        ("RTX 6000 Ada", ["RTX 6000Ada"]),
        ("NVIDIA GeForce RTX 4080 SUPER", ["RTX 4080S"]),
        ("RTX PRO", ["RTX PRO 6000 S", "RTX PRO 6000 WS"]),
        ("NVIDIA H100 80GB HBM3, A800", ["H100 SXM"]),
        ("rtx3090", ["RTX 3090"]),
        ("T4, L4, A10, A6000", ["A10", "L4", "RTX A6000", "Tesla T4"]),
    ],
)
def test_families_and_spellings_become_vasts_own_names(vast, written, names):
    added = [vast.add_offer(1, gpu_name=name)["id"] for name in names]
    made = node(gpu=written).up()
    assert offered(made.rental) == added and vast.created == 1
    search = next(call for call in vast.calls if "bundles" in call.path)
    assert search.body["gpu_name"] == {"in": names}
    if written != "RTX PRO":
        vast.switch_on("gpu_names_gone")
        new_process()
        assert offered(made.rental) == added


def test_a_size_tells_apart_the_cards_of_one_name(vast):
    small, large = (vast.add_offer(1, gpu_name="A100 SXM4", gpu_ram=gb * 1024) for gb in (40, 80))
    for written, meant in {"A100 40GB": [small], "A100 80GB": [large]}.items():
        assert offered(node(gpu=written).rental) == [row["id"] for row in meant]
    both = provider.connect("vast").offers(node(gpu="A100").rental)
    assert [offer.keys for offer in both] == [{"gpu": "A100 SXM 40GB"}, {"gpu": "A100 SXM 80GB"}]
    with pytest.raises(NoStock, match="has no GPU GH200"):
        offered(node(gpu="GH200").rental)


def test_the_keys_of_a_card_with_added_memory_ask_for_that(vast):
    row = vast.add_offer(1, gpu_name="RTX 3090", gpu_ram=49152, num_gpus=2)
    [offer] = provider.connect("vast").offers(node(gpu="RTX 3090", gpu_count=2).rental)
    vast.add_offer(0.5, gpu_name="RTX 3090", num_gpus=2)
    assert offered(node(**offer.keys).rental) == [row["id"]]


def test_an_unknown_gpu_gets_the_nearest_names(vast):
    for written, said in {"RTX 4009": "did you mean .*RTX 4090", "Voodoo": "one of: A10, "}.items():
        with pytest.raises(
            InvalidRequest, match=f"machine: Vast.ai has no GPU {written}; .*{said}"
        ):
            forecast([node(gpu=written).rental], None, provider.connect)
    vast.switch_on("gpu_names_gone")
    assert node(gpu="rtx_4090").up().machine["instance"]


@pytest.mark.parametrize(("sold_as", "reported"), [(48, 46068), (24, 23034), (16, 15360)])
def test_a_card_counts_with_the_memory_that_it_is_sold_with(vast, sold_as, reported):
    card = vast.add_offer(0.01, gpu_ram=reported)
    assert offered(node(gpu=None, min_vram_gb=sold_as).rental)[0] == card["id"]
    assert card["id"] not in offered(node(gpu=None, min_vram_gb=sold_as + 1).rental)


@pytest.mark.parametrize(
    ("keys", "mirror", "is_taken"),
    [
        ({}, {}, False),
        ({"countries": "CN, US"}, {}, True),
        ({}, {"hf": "http://127.0.0.1:1"}, True),
        ({}, {"proxy": "http://127.0.0.1:1"}, True),
        ({}, {"downloads": "http://127.0.0.1:1"}, False),  # the model still comes from the Hub
    ],
)
def test_china_takes_its_name_or_a_mirror(vast, keys, mirror, is_taken):
    cheapest = vast.add_offer(0.01, geolocation="Sichuan, CN")
    engines = {"engines": {"llamacpp": {"model": "a/b"}}}
    rental = node(engines, stack={"mirror": mirror}, **keys).rental
    assert (cheapest["id"] in offered(rental)) == is_taken


def test_an_offer_with_a_week_left_is_preferred_to_any_number_of_cheaper_ones(vast):
    for _ in range(20):
        vast.add_offer(0.2, duration=3 * DAY)
    assert warnings(node()) == ""
    node().up()
    assert vast.machines()[0]["machine_id"] == 81
    thrifty = node(max_usd_per_hour=0.3)
    assert re.search(r"best offer, but its rental ends in (3d|2d23h), on 20", warnings(thrifty))


def test_a_rentals_end_is_named_in_preview_in_status_and_when_parking(vast, said):
    made = node().up()
    known = state.Node("n", "", claim=made.state["claim"], machine=made.machine)
    machines = Machines(SimpleNamespace(project=SimpleNamespace(config=dict)))
    assert (warnings(made), machines.near_end(known)) == ("", None)

    running, made.rental = made.rental, node({"state": "parked"}).rental
    assert "may be deleted 48 hours later" in warnings(made)
    made.up()
    assert "its rental ends in 57d" in said[-1]

    made.rental = running
    vast.machines()[0]["end_date"] = time.time() + 2.5 * DAY
    new_process()
    for text in (warnings(made), machines.near_end(known)):
        assert "its rental ends in 2d1" in text


def test_an_expired_machine_is_named_and_kept_unless_it_may_be_replaced(vast):
    made = node().up()
    vast.expire(instance := vast.machines()[0])
    made.refresh()
    with pytest.raises(CloudError, match=r"its rental expired on .* copy its data .* --replace"):
        made.up()
    assert vast.machines() == [instance]
    made.rental = node(if_taken="replace").rental
    made.up()
    assert [found["id"] for found in vast.machines()] == [instance["id"] + 1]


@pytest.mark.parametrize("fault", ["build_error", "meant_to_stop"])
def test_a_boot_that_cannot_succeed_is_not_waited_for(vast, clock, fault):
    vast.switch_on(fault, 1)
    started = clock.now()
    node().up()
    assert vast.created == 2 and clock.now() - started < 120


@pytest.mark.parametrize(
    ("fault", "said"),
    [("hosts_account", "key of a client's account"), ("new_account", "verify its email address")],
)
def test_an_account_that_may_not_rent_is_told_why(vast, fault, said):
    vast.switch_on(fault)
    with pytest.raises(CloudError, match=f"{said}.*No machine is left"):
        node().up()


def test_the_ranking_counts_the_disk_and_the_download(vast, downloads):
    dear_disk, dear_traffic = (
        vast.add_offer(0.35, storage_cost=3),
        vast.add_offer(0.3, inet_down_cost=20),
    )
    downloads.add_repository("a/b", {"m-Q4_K_M.gguf": bytes(50_000_000), "m-F16.gguf": b"other"})
    engines = {"engines": {"llamacpp": {"model": "a/b"}}}
    rental = node(engines, stack={"environment": downloads.environment}).rental
    assert rental.download_gb == 0.05
    assert offered(rental)[-1] == dear_disk["id"]
    assert offered(rental)[0] == 1
    assert offered(node().rental)[0] == dear_traffic["id"]


def test_a_model_of_unknown_size_is_assumed_large():
    unanswered = node({"engines": {"ollama": {"model": "smol"}}}, stack={"environment": {}})
    assert unanswered.rental.download_gb == UNKNOWN_GB


def test_the_create_call_has_the_label_and_the_key_and_no_secret(vast):
    made = node().up()
    [instance] = vast.machines()
    assert instance["label"].startswith("gpunode/gpunode/test/chat-0/")
    assert instance["_keys"][0] in instance["onstart"] and "PRIVATE" not in str(instance)
    assert (made.machine["route"], made.machine["usd_per_hour"]) == ("direct", 0.4125)


def test_onstart_has_the_line_that_a_node_looks_for(tmp_path):
    assert (
        boot._command(type(tmp_path)("/opt/gpunode/services/start.sh")) == containers.START_SERVICES
    )


@pytest.mark.parametrize(
    ("faults", "route"),
    [
        (["attach_has_no_effect"], "direct"),
        (["onstart_has_no_effect"], "direct"),
        (["proxy_refuses"], "direct"),
        (["search_omits_offers"], "direct"),
        (["no_ports"], "proxy"),
        (["direct_unreachable"], "proxy"),
        (["no_ports", "jupyter_runtype"], "proxy"),
    ],
)
def test_a_quirk_costs_no_second_machine(vast, faults, route):
    for fault in faults:
        vast.switch_on(fault)
    assert (node().up().machine["route"], vast.created) == (route, 1)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("offer_gone", "no_such_ask"),
        ("offer_taken", "no_such_ask"),
        ("failed_create_rents", "Vast.ai:"),
        ("port_clash", "port is already allocated"),
        ("oci_error", "OCI runtime create failed"),
        ("truncated_pull", "unexpected EOF"),
        ("endless_pull", "still loading (a1b2c3: Downloading)"),
        ("goes_offline", "offline"),
        ("outbid_during_boot", "exited"),
        ("key_refused", "refuses our key"),
        ("ssh_silent", "SSH did not answer"),
        ("less_disk", "15 GB of disk"),
        ("other_gpu", "1x RTX 3060"),
    ],
)
def test_a_taken_offer_or_a_dud_gives_way_to_the_next_machine(vast, said, fault, shown):
    vast.after_call = lambda request: most.append(len(vast.instances))
    most = []
    vast.switch_on(fault, 1)
    node().up()
    assert [instance["machine_id"] for instance in vast.machines()] == [82]
    assert max(most) == 1 and shown in "\n".join(said)


def test_a_bad_machines_other_offers_are_passed_over(vast):
    vast.offers[2]["machine_id"] = vast.offers[1]["machine_id"]
    vast.switch_on("oci_error", 1)
    node().up()
    assert vast.machines()[0]["machine_id"] == 83


@pytest.mark.parametrize(
    ("fault", "said", "made"),
    [
        ("oci_error", "no machine came up .*OCI runtime", 4),
        ("offer_gone", "8 offers were taken", 0),
        ("search_quota_spent", "00:00 UTC", 0),
    ],
)
def test_the_tries_are_bounded(vast, fault, said, made):
    vast.switch_on(fault)
    with pytest.raises(CloudError, match=f"{said}.*No machine is left"):
        node().up()
    assert (vast.machines(), vast.created) == ([], made)
    assert sum("bundles" in call.path for call in vast.calls) <= 4 + made


@pytest.mark.parametrize(
    ("fault", "error"), [("list_gone", CloudError), ("session_expired", BadKey)]
)
def test_a_refused_list_is_no_empty_list(vast, fault, error):
    made = node().up()
    vast.switch_on(fault)
    for operation in (made.refresh, node().up):
        with pytest.raises(error):
            operation()
    assert "machine" in made.state and vast.created == 1


def test_a_changed_address_is_followed(vast):
    made = node().up()
    vast.publish(instance := vast.machines()[0])
    made.refresh()
    assert made.machine["address"] == f"root@127.0.0.1:{instance['ports']['22/tcp'][0]['HostPort']}"


def test_a_stopped_machine_is_started(vast):
    made = node().up()
    vast.stop(vast.machines()[0])
    made.refresh()
    assert (made.up().machine["generation"], vast.created) == (1, 1)
    vast.log_in(made.machine["address"], None)


def test_a_queued_start_is_cancelled_and_the_disk_kept(vast):
    made = node().up()
    vast.stop(instance := vast.machines()[0])
    vast.switch_on("start_queued")
    made.refresh()
    with pytest.raises(CloudError, match=r"cannot run now.*bills \$0\.0125 an hour"):
        made.up()
    assert instance["intended_status"] == "stopped"


def test_an_outbid_spot_machine_is_rented_again(vast):
    made = node(spot=True, disposable=True).up()
    [first] = vast.machines()
    assert first["is_bid"] and first["dph_base"] < 0.25
    vast.stop(first)
    vast.switch_on("start_queued")
    made.refresh()
    made.up()
    assert [instance["id"] for instance in vast.machines()] == [first["id"] + 1]


def test_all_pages_are_read_and_one_instance_in_either_form(vast):
    node().up()
    [instance] = vast.machines()
    vast.instances |= {number: instance | {"id": number} for number in range(5000, 5060)}
    assert len(provider.connect("vast").instances()) == 61
    vast.switch_on("one_item_list")
    assert provider.connect("vast").get("5000").state == "running"
