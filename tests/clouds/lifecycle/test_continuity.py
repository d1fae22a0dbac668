"""An edited stack file against the machine that runs."""

import pytest

from dynamic_providers import machine
from dynamic_providers._shared import cloud as provider
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.clouds.lifecycle.continuity import continued
from gpunode.clouds.pricing.forecast import forecast
from gpunode.spec.loading.problems import SpecError
from gpunode.state.past import Past, PastNode
from tests.support.nodes import MACHINES, Node, new_process
from tests.support.plans import plan
from tests.support.stacks import LLAMACPP

DEFAULT_IMAGE = "Ubuntu Server 24.04 LTS R570 CUDA 12.8 with Docker"
VOLUME = {"volume": {"size_gb": 1, "keep": False}}


def past_of(node, has_run_steps=True):
    instance, account = node.machine["instance"], node.machine["account"]
    used = {instance} if has_run_steps else set()
    old = PastNode("chat-0", "chat", "chat-0", node.rental, account, instance, used=used)
    return Past(nodes={"chat-0": old})


def planned(groups, past, **stack):
    new_process()
    return continued(plan(groups, past=past, **stack), provider.connect).nodes


def edited(node, keys, group=None, past=None, **stack):
    """Whether the machine would be replaced."""
    written = MACHINES[node.rental.provider] | keys
    groups = {"chat": {"machine": written, **(group or {})}}
    node.rental = planned(groups, past or past_of(node), **stack)[0].rental
    return bool(machine.LIFECYCLE.replacements(node.machine, node.inputs("machine")))


@pytest.mark.parametrize(
    ("cloud", "first", "then"),
    [
        ("vast", {}, {"gpu": "rtx_4090"}),
        ("vast", {}, {"gpu": "NVIDIA RTX 4090"}),
        ("vast", {}, {"gpu": ["RTX 4090", "RTX 3060"]}),
        ("vast", {"gpu": ["RTX 4090", "H200"]}, {}),
        ("vast", {}, {"gpu": None, "min_vram_gb": 20}),
        ("vast", {}, {"image": "ubuntu:24.04"}),
        ("vast", {"image": "docker.io/library/ubuntu:24.04"}, {}),
        ("vast", {}, {"user": "root", "disk_gb": 50}),
        ("hyperstack", {}, {"flavor": "N3-l40x1"}),
        ("hyperstack", {}, {"flavor": None, "gpu": "L40"}),
        ("hyperstack", {"flavor": None, "gpu": "H100"}, {"flavor": "n3-H100x1"}),
        ("hyperstack", {}, {"image": DEFAULT_IMAGE}),
        ("hyperstack", {"image": DEFAULT_IMAGE}, {}),
        ("runpod", {}, {"gpu": ["NVIDIA GeForce RTX 4090", "L40S"], "region": "eu-ro-1"}),
        ("runpod", {}, {"gpu": None, "min_vram_gb": 20, "image": "ubuntu:24.04"}),
        ("runpod", {}, {"disk_gb": 50, "container_disk_gb": 20}),
    ],
    indirect=["cloud"],
)
def test_an_edit_that_the_machine_satisfies_keeps_it(cloud, first, then):
    node = Node(cloud.name, **first).up()
    price = node.machine["usd_per_hour"]
    for _ in range(2):
        assert not edited(node, then)
        node.up()
    assert cloud.created == 1
    assert forecast([node.rental], node.stack_token, provider.connect).prices == {"chat-0": price}


@pytest.mark.parametrize(
    ("cloud", "keys", "group", "named"),
    [
        ("vast", {"gpu": "RTX 3060"}, {}, "gpu"),
        ("vast", {"image": "debian:12"}, {}, "image"),
        ("vast", {"disk_gb": 100}, {}, "disk_gb"),
        ("vast", {"spot": True}, {}, "spot"),
        ("vast", {"gpu": None, **MACHINES["hyperstack"]}, {}, "provider"),
        ("hyperstack", {"flavor": "n3-H100x1"}, {}, "flavor"),
        ("hyperstack", {"region": "NORWAY-1"}, {}, "region"),
        ("hyperstack", {"image": "Ubuntu Server 24.04 LTS (Noble Numbat)"}, {}, "image"),
        ("hyperstack", {}, VOLUME, "volume"),
    ],
    indirect=["cloud"],
)
def test_another_disk_needs_permission_while_there_is_data(cloud, keys, group, named):
    node = Node(cloud.name).up()
    past, blank, before = past_of(node), past_of(node, has_run_steps=False), node.rental
    with pytest.raises(SpecError, match=rf"chat\.machine: another {named} .* disposable: true"):
        edited(node, keys, group, past)
    for permission, known in (({"disposable": True}, past), ({}, blank)):
        node.rental = before
        assert edited(node, keys | permission, group, known)
    cloud.remove(cloud.machines()[0])
    node.rental = before
    assert edited(node, keys, group, past)


def test_a_machine_from_other_defaults_is_kept(hyperstack):
    restricted, hyperstack.restricted_images = hyperstack.restricted_images, {}
    node = Node("hyperstack").up()
    hyperstack.restricted_images = restricted
    image = hyperstack.machines()[0]["image"]["name"]
    assert image != DEFAULT_IMAGE
    for keys in ({}, {"flavor": None, "gpu": "L40"}, {"image": image}):
        assert not edited(node, keys)
        node.up()
    assert hyperstack.created == 1


def test_a_machine_in_a_country_that_is_now_left_out_is_kept(vast):
    node = Node("vast").up()
    vast.machines()[0]["geolocation"] = "Sichuan, CN"
    for keys in ({}, {"gpu": None, "min_vram_gb": 24}):
        assert not edited(node, keys)
        node.refresh()
        node.up()
    assert vast.created == 1


def test_a_cloud_that_cannot_be_asked_gives_no_permission(vast, monkeypatch):
    node = Node("vast").up()
    monkeypatch.setenv("VAST_API_KEY", "revoked")
    assert not edited(node, {"gpu": ["rtx_4090", "H200"], "image": "ubuntu:24.04"})
    with pytest.raises(SpecError, match="disposable: true"):
        edited(node, {"gpu": "H200"})


def test_a_misspelt_flavor_is_named_as_that(hyperstack):
    with pytest.raises(InvalidRequest, match="did you mean n3-L40x1"):
        edited(Node("hyperstack").up(), {"flavor": "n3-L4"})


@pytest.mark.parametrize("written", ["local", {"provider": "ssh", "hosts": ["box"]}])
def test_a_rented_group_does_not_become_an_owned_one_unasked(vast, written):
    with pytest.raises(SpecError, match=r"another provider .* remove the group in one up"):
        planned({"chat": {"machine": written}}, past_of(Node("vast").up()))


def test_removing_asks_and_a_likely_rename_does_not(vast):
    node = Node("vast").up()
    past, group = past_of(node), {"machine": MACHINES["vast"]}
    assert planned({}, past) == planned({"chat": group | {"count": 0}}, past) == []
    with pytest.raises(SpecError, match=r"groups\.talk: is new while chat leaves.*renamed_from"):
        planned({"talk": group | {"renamed_from": "cht"}}, past)
    [renamed] = planned({"talk": group | {"renamed_from": "chat"}}, past)
    assert renamed.rental.token_in(node.stack_token) == node.machine["token"]
    with pytest.raises(SpecError, match="use the old name again only after an up"):
        planned({"chat": group, "talk": group | {"renamed_from": "chat"}}, past)
    past.nodes["talk-0"] = PastNode("talk-0", "talk", "talk-0")
    with pytest.raises(SpecError, match="would merge chat-0 into talk-0"):
        planned({"talk": group | {"renamed_from": "chat"}}, past)


def test_a_resume_of_others_leaves_no_node_without_its_machine(vast):
    others, keys = {"GPUNODE_RESUME": "other-0"}, {"gpu": "RTX 3060", "disposable": True}
    node = Node("vast").up()
    past = past_of(node)
    assert edited(node, keys, past=past, environment=others) and node.rental.parking.may_rent
    vast.stop(vast.machines()[0])
    with pytest.raises(SpecError, match="replaces the parked chat-0; run pulumi up"):
        edited(node, keys, past=past, environment=others)


@pytest.mark.parametrize("keys", [{}, {"disposable": True}, {"if_taken": "replace"}])
def test_an_outbid_spot_machine_gives_up_its_disk_only_when_asked(vast, keys):
    node = Node("vast", spot=True, **keys).up()
    [first] = vast.machines()
    vast.stop(first)
    vast.switch_on("start_queued")
    node.refresh()
    warnings = forecast([node.rental], node.stack_token, provider.connect).warnings
    assert any("its own disk is lost" in warning for warning in warnings) == bool(keys)
    if keys:
        assert node.up().machine["instance"] != str(first["id"]) and len(vast.machines()) == 1
    else:
        with pytest.raises(CloudError, match="disposable: true"):
            node.up()
        assert vast.machines() == [first] and first["intended_status"] == "stopped"


def test_a_machine_with_data_that_the_state_lost_is_parked_and_not_deleted(hyperstack):
    node = Node("hyperstack").up()
    edited(node, {})
    del node.state["machine"], node.state["firewall"]
    hyperstack.operator = "198.51.100.1"
    with pytest.raises(CloudError, match="is still there"):
        node.up()
    assert [vm["status"] for vm in hyperstack.machines()] == ["HIBERNATED"]


@pytest.mark.parametrize("fault", [None, "missing_volume_as_400"])
@pytest.mark.parametrize("known_by", ["its machine", "a refresh", "a later list"])
def test_a_volume_that_a_list_leaves_out_is_not_forgotten(hyperstack, clock, known_by, fault):
    node = Node("hyperstack", VOLUME).up()
    if fault:
        hyperstack.switch_on(fault)
    if known_by != "its machine":
        hyperstack.remove(hyperstack.machines()[0])
    if known_by == "a refresh":
        node.refresh()
    [volume] = hyperstack.volumes.values()
    volume["_listed_from"] = clock.now() + (35 if known_by == "a later list" else 1e6)
    node.destroy()
    assert hyperstack.leftovers() == []


@pytest.mark.parametrize(
    ("is_guarded", "is_pending", "if_taken", "wakes"),
    [
        (True, True, "fail", False),
        (True, False, "replace", False),
        (True, True, "replace", True),
        (False, False, "fail", True),
    ],
)
def test_a_pools_machine_resumes_for_a_first_watchdog_or_to_be_replaced(
    vast, is_guarded, is_pending, if_taken, wakes
):
    past = past_of(Node("vast").up())
    old = past.nodes["chat-0"]
    old.guarded, old.is_pending = {old.instance} if is_guarded else set(), is_pending
    group = {"machine": MACHINES["vast"] | {"if_taken": if_taken}, "scale": {}}
    [node] = planned({"chat": group | {"engines": {"llamacpp": LLAMACPP}}}, past, router={})
    assert node.rental.parking.intent.wakes is wakes
