"""Lambda's client against its simulator, through the lifecycles of a node's resources."""

import json
import threading
from types import SimpleNamespace

import pytest

from gpunode import clouds
from gpunode.clouds import pace
from gpunode.clouds.capabilities import SupportsSelfStop
from gpunode.clouds.errors import BadKey, CloudError, InvalidRequest, NoMoney, NoStock
from gpunode.clouds.pricing.forecast import forecast
from gpunode.common.errors import GpunodeError
from gpunode.control.audit import Audit
from gpunode.node.limits import self_stop
from gpunode.state.rental import read_label
from tests.simulators.lambda_cloud import JUPYTER_TOKEN, LAUNCH, open_to
from tests.simulators.server import Answer, Dropped
from tests.support.nodes import Node, new_process
from tests.support.plans import plan

pytestmark = pytest.mark.slow("a node's whole life for each fault")

VOLUME = {"volume": {"size_gb": 73, "keep": False}}  # which comes to 2 cents an hour
HTTPS = {"access": {"mode": "https"}, "engines": {"ollama": {"models": ["smol"]}}}
POOL = {"scale": {"min": 0}, "engines": HTTPS["engines"]}
QUIET = SimpleNamespace(progress=lambda text: None, note=print, warn=print)


@pytest.fixture
def cloud(lambda_cloud):
    return lambda_cloud


def connect(provider="lambda", place=None):
    return clouds.connect(provider, lambda name: None, place)


def offered(group=None, **keys):
    return [offer.id for offer in connect().offers(Node("lambda", group, **keys).rental, 0)]


def sized_by_models(group=None):
    rental = Node("lambda", group, gpu=None).rental
    demand = SimpleNamespace(shapes=["known"])
    return rental.model_copy(update={"load": SimpleNamespace(demands=[demand])})


def launches(cloud):
    return [call.body for call in cloud.calls if call.path == LAUNCH]


def refusal(group=None, **keys):
    with pytest.raises(GpunodeError) as caught:
        plan({"chat": {"machine": {"provider": "lambda", "gpu": "A10", **keys}, **(group or {})}})
    return str(caught.value)


# The stack file.


@pytest.mark.parametrize(
    ("group", "keys", "text"),
    [
        ({"limits": {"idle": "1h", "enforced_by": "node"}}, {}, "cannot be parked; write destroy"),
        ({"limits": {"idle": "1h", "then": "destroy"}}, {}, "write node to put that key on each"),
        ({"limits": {"hours_per_day": 5}}, {}, "which a budget needs; write max_uptime"),
        ({"state": "parked"}, {}, "cannot be parked; write count: 0"),
        (POOL, {}, "cannot be parked; remove scale"),
        ({}, {"spot": True}, "Lambda has no spot machines; remove it"),
        ({}, {"if_taken": "replace"}, "never parked; remove it"),
        ({}, {"instance_type": "gpu_1x_a10"}, "either instance_type or gpu"),
        ({}, {"region": "us-east-1/../x"}, "write a name such as us-east-1"),
    ],
)
def test_what_lambda_cannot_do_is_refused_with_the_fix(group, keys, text):
    assert text in refusal(group, **keys)


def test_a_pool_is_not_asked_for_a_key_that_would_not_help():
    assert "remove scale" in (said := refusal(POOL)) and "enforced_by" not in said


# Offers.


@pytest.mark.parametrize(
    ("keys", "types"),
    [
        ({"gpu": "a10"}, ["gpu_1x_a10"]),
        ({"gpu": "RTX A6000"}, ["gpu_1x_a6000"]),
        ({"gpu": "H100"}, ["gpu_1x_h100_pcie", "gpu_1x_h100_sxm5"]),
        ({"gpu": "H100 SXM", "gpu_count": 2}, ["gpu_2x_h100_sxm5"]),
        ({"gpu": ["A100 40GB", "L40S", "A10"]}, ["gpu_1x_a10", "gpu_1x_a100_sxm4"]),
        ({"gpu": "V100", "gpu_count": 8}, ["gpu_8x_v100"]),
        ({"gpu": None, "instance_type": "CPU_4x_general"}, ["cpu_4x_general"]),
    ],
)
def test_a_gpus_name_means_the_same_as_elsewhere(cloud, keys, types):
    assert offered(region="US-EAST-1", **keys) == [f"{name}@us-east-1" for name in types]


def test_each_offers_keys_lead_back_to_it(cloud):
    offers = connect().offers(sized_by_models())
    assert len(offers) == 30
    for offer in offers[::3]:
        assert offered(**offer.keys)[0] == offer.id
        assert offer.gpus.capability
    assert offers[0].gpus.memory_mib == 23028


@pytest.mark.parametrize(
    ("group", "keys", "text"),
    [
        ({}, {"gpu": "H1000"}, "did you mean H100"),
        ({}, {"gpu": "RTX 4090"}, "Lambda has no GPU RTX 4090; it has A10"),
        ({}, {"gpu": "H100", "gpu_count": 3}, "write a gpu_count of 1 or 2"),
        ({}, {"gpu": None}, "write gpu or instance_type"),
        ({}, {"gpu": None, "instance_type": "gpu_1x_a11"}, "did you mean gpu_1x_a10"),
        ({}, {"region": "us-east1"}, "did you mean us-east-1"),
        ({}, {"image": "gpu-base-2404"}, "did you mean gpu-base-24-04"),
        (HTTPS | {"driver": {"install": False}}, {"image": "ubuntu-24-04"}, "no NVIDIA driver"),
        ({"volume": {"size_gb": 1, "name": "my_models"}}, {}, "letters, digits and hyphens"),
        (HTTPS, {"region": "us-south-1"}, "no firewall applies"),
        ({"firewall": {"ports": [8000]}}, {"region": "us-south-1"}, "no firewall applies"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(cloud, group, keys, text):
    cloud.sold_out = {"gpu_1x_a10"}  # which must not hide it
    with pytest.raises(InvalidRequest, match=text):
        forecast([Node("lambda", group, **keys).rental], None, connect)
    assert cloud.changes() == []


def test_the_region_without_a_firewall_comes_last_and_takes_no_open_port(cloud):
    assert offered() == [f"gpu_1x_a10@us-{part}-1" for part in ("east", "west", "south")]
    assert offered(HTTPS) == offered()[:2]
    cloud.sold_out = {"us-east-1", "us-west-1"}
    with pytest.raises(NoStock, match="no firewall applies"):
        offered(HTTPS)


def test_a_cluster_needs_a_region_and_admits_both_private_networks(cloud):
    group = {"count": 2, "cluster": True, "engines": {"vllm": {"model": {"hf": "a/b"}}}}
    with pytest.raises(InvalidRequest, match="write region"):
        offered(group)
    Node("lambda", group, region="us-west-1").up()
    networks = {rule["source_network"] for rule in cloud.rules_of(cloud.machines()[0])}
    assert networks == {"203.0.113.7/32", "10.0.0.0/8", "172.16.0.0/12"}


def test_a_family_that_a_region_lacks_gives_way_to_the_next_unless_it_is_written(cloud):
    cloud.missing_images = {("gpu-base-24-04", "us-east-1")}
    Node("lambda").up()
    assert launches(cloud)[0]["image"] == {"family": "lambda-stack-24-04"}
    assert offered(image="gpu-base-24-04")[0] == "gpu_1x_a10@us-west-1"
    with pytest.raises(InvalidRequest, match="us-east-1 has no image gpu-base-24-04"):
        offered(image="gpu-base-24-04", region="us-east-1")


def _ollama(**keys):
    return {"engines": {"ollama": {"models": ["smol"], **keys}}}


def _agent(**binary):
    return {"agents": {"a": {"binary": binary, "command": "run"}}}


_SUM = "0" * 64


@pytest.mark.parametrize("tells_it", [True, False])
@pytest.mark.parametrize(
    ("group", "if_named", "if_open"),
    [
        (_ollama(), True, True),
        (_ollama(url="https://a.test/ollama-linux-arm64.tar.zst", sha256=_SUM), True, True),
        (_ollama(url="https://a.test/ollama.tar.zst", sha256=_SUM), True, False),
        (_ollama(version="0.30.0", sha256=_SUM), True, False),
        (_ollama(url="https://a.test/ollama-linux-amd64.tar.zst", sha256=_SUM), False, False),
        (_agent(url="https://a.test/a-{arch}", sha256={"amd64": _SUM}), False, False),
        (_agent(url="https://a.test/a-{arch}", sha256={"arm64": _SUM}), True, True),
        (_agent(url="https://a.test/x86_64/a", sha256=_SUM), False, False),
    ],
)
def test_arm64_is_only_for_what_runs_on_it(cloud, tells_it, group, if_named, if_open):
    if not tells_it:
        cloud.switch_on("no_architecture")
    chosen = {offer.details.instance_type for offer in connect().offers(sized_by_models(group))}
    assert ("gpu_1x_gh200" in chosen) == if_open and "gpu_1x_a10" in chosen
    assert len(offered(group, gpu=["GH200", "A10"], region="us-east-1")) == 1 + if_named
    if not if_named:
        with pytest.raises(InvalidRequest, match=r"arm64 machine.*is for x86-64 only"):
            offered(group, gpu="GH200")


def test_arm64_is_held_to_its_own_builds(cloud):
    group = {"engines": {"llamacpp": {"model": {"hf": "a/b"}, "device": "cpu"}}}
    assert offered(group, image="gpu-base-22-04")
    with pytest.raises(InvalidRequest, match=r"glibc 2\.35"):
        offered(group, image="gpu-base-22-04", gpu="GH200", region="us-east-1")


# A node's life.

SURVIVED = [
    *(
        (name, float("inf"))
        for name in (
            "slow_boot",
            "user_data_ignored",
            "no_jupyter_in_gpu_base",
            "throttled_after_launch",
            "no_burst",
            "small_pages",
            "optional_fields_missing",
            "no_architecture",
            "no_audit_events",
            "audit_without_owner",
            "other_workspace_listed",
            "bytes_used_zero",
            "old_file_systems_path_gone",
            "create_reply_lost",
            "duplicate_name_refused",
            "terminated_lingers",
        )
    ),
    ("stock_shown_but_refused", 2),
    ("family_missing_at_launch", 1),
    ("family_missing_at_launch unknown_thing_as_400", 1),
    ("stalled_boot", 1),
    ("slow_boot terminate_refused_while_booting", 1),
    ("unhealthy_during_boot", 1),
    ("key_refused", 1),
    ("cloudflare_403", 2),
    ("delete_fails", 5),
    ("ruleset_conflict", 2),
    ("slow_terminate terminate_twice_fails", 9),
    ("parts_stay_in_use key_in_use_refused", 99),
]


@pytest.mark.parametrize(("faults", "times"), SURVIVED)
def test_a_node_comes_and_goes_despite(cloud, said, faults, times):
    for fault in faults.split():
        cloud.switch_on(fault, times)
    node = Node("lambda", VOLUME).up()
    [machine] = cloud.machines()
    assert node.machine["instance"] == machine["id"]
    assert node.machine["device"] == machine["file_system_mounts"][0]["mount_point"]
    assert len(cloud.volumes) == len(cloud.keys) == 1
    node.refresh()
    cloud.calls.clear()
    node.up()
    assert cloud.changes() == []
    assert JUPYTER_TOKEN not in json.dumps([node.state, said], default=str)
    node.destroy()
    assert cloud.leftovers() == []


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("quota_exceeded", NoMoney, "raise the account's quota"),
        ("invalid_address", NoMoney, "billing address"),
        ("account_inactive", NoMoney, "add a valid card"),
        ("stock_shown_but_refused", NoStock, "Not enough capacity"),
        ("unhealthy_during_boot", CloudError, "Lambda reports unhealthy"),
        ("list_forbidden", CloudError, "global/forbidden"),
        ("cloudflare_403", CloudError, "in front of Lambda's API answers HTTP 403"),
        ("moved", CloudError, "set LAMBDA_API_URL"),
    ],
)
def test_a_failure_is_named_and_leaves_no_machine_and_no_new_volume(cloud, fault, kind, text):
    cloud.switch_on(fault)
    node = Node("lambda", {"volume": {"size_gb": 10}})
    with pytest.raises(CloudError, match=text) as caught:
        node.up()
    first = caught.value if isinstance(caught.value, kind) else caught.value.__context__
    assert isinstance(first, kind) and not isinstance(first, BadKey)
    assert not cloud.machines() and not cloud.volumes and not cloud.rulesets
    cloud.switch_off(fault)
    node.destroy()
    assert cloud.leftovers() == []


def test_a_machine_that_refuses_to_end_while_it_boots_is_asked_again(cloud):
    for fault in ("slow_boot", "terminate_refused_while_booting"):
        cloud.switch_on(fault)
    with pytest.raises(CloudError, match=r"still booting.*No machine is left"):
        Node("lambda", {"timeouts": {"boot": "5m"}}).up()
    assert cloud.created == 2 and not cloud.machines()


@pytest.mark.parametrize("fault", ["unknown_key_as_400", "key_in_use_refused"])
def test_an_ssh_key_goes_although_it_is_held_or_the_reply_is_lost(cloud, fault):
    def lose_the_reply(request):
        if request.method == "DELETE":
            raise Dropped

    for name in (fault, "parts_stay_in_use"):
        cloud.switch_on(name)
    node = Node("lambda", region="us-south-1").up()  # which has no ruleset to wait for
    cloud.after_call = lose_the_reply
    node.destroy()
    assert cloud.leftovers() == []


def test_the_account_is_also_read_from_nested_events(cloud):
    cloud.switch_on("audit_events_nested")
    assert connect().account().startswith(f"{1:032x}/")


@pytest.mark.parametrize("fault", [None, "no_audit_events", "audit_without_owner"])
def test_a_new_key_is_taken_and_another_accounts_is_not(cloud, monkeypatch, fault):
    if fault:
        cloud.switch_on(fault)
    node = Node("lambda").up()
    cloud.accounts = {"rotated": 1, "other": 2}
    monkeypatch.setenv("LAMBDA_API_KEY", "other")
    for operation in (node.refresh, node.destroy):
        with pytest.raises(BadKey, match="use that account's key"):
            operation()
    monkeypatch.setenv("LAMBDA_API_KEY", "rotated")
    node.destroy()
    assert cloud.leftovers() == []


def test_an_account_that_nothing_shows_can_be_vouched_for(cloud, monkeypatch):
    cloud.switch_on("no_audit_events")
    account = connect().account()
    cloud.accounts = {"rotated": 1}
    monkeypatch.setenv("LAMBDA_API_KEY", "rotated")
    with pytest.raises(BadKey, match="add any SSH key there under the name") as caught:
        connect().expect_account(account)
    cloud.keys["a"] = {"id": "a", "name": str(caught.value).split()[-1], "public_key": "ssh-rsa A"}
    new_process()
    connect().expect_account(account)


def test_only_lambdas_own_word_makes_a_machine_gone(cloud):
    node = Node("lambda").up()
    [machine] = cloud.machines()
    machine["_listed_from"] = float("inf")
    cloud.switch_on("other_404", 1)
    with pytest.raises(CloudError, match="not found"):
        node.refresh()
    cloud.remove(machine)
    node.refresh()
    assert "machine" not in node.state


@pytest.mark.parametrize("status", ["unhealthy", "preempted"])
def test_a_broken_machine_keeps_its_disk_until_that_is_given_up(cloud, status):
    node = Node("lambda").up()
    cloud.set_status(machine := cloud.machines()[0], status)
    node.refresh()
    with pytest.raises(CloudError, match=rf"{status}.*--replace.*bills \$1.29"):
        node.up()
    cloud.set_status(machine, "active")
    assert node.up().machine["instance"] == machine["id"]


def test_the_longest_label_is_cut_and_outlasts_a_new_name(cloud):
    node = Node("lambda", labels=["team_a"])
    names = {"project": "p" * 60, "stack": "s" * 60, "node": "n" * 30 + "-0"}
    node.rental = node.rental.model_copy(update=names)
    node.up()
    [machine] = cloud.machines()
    assert len(machine["name"]) == 64 and "nn-0/" in machine["name"]
    assert read_label(machine["name"]).token == node.machine["token"]
    machine["name"] = "mine"
    del node.state["machine"], node.state["firewall"]
    node.destroy()
    assert cloud.leftovers() == []


def test_labels_change_in_place(cloud, said):
    def relabel(*labels):
        node.rental = Node("lambda", labels=list(labels)).rental
        node.up()
        return {tag["key"]: tag["value"] for tag in cloud.machines()[0]["tags"]}["gpunode:labels"]

    node = Node("lambda", labels=["a"]).up()
    assert relabel("b", "c") == "b,c"
    cloud.switch_on("tags_cannot_change")
    assert relabel("d") == "b,c" and "its labels could not be set" in "".join(said)


def test_an_edit_that_the_machine_meets_is_known(cloud):
    before = Node("lambda").up().rental
    [instance] = connect().instances()

    def unmet(**keys):
        met = connect().satisfied_keys(instance, before, Node("lambda", **keys).rental)
        return keys.keys() - met

    assert not unmet(region="us-east-1", image="gpu-base-24-04", gpu="NVIDIA A10")
    assert not unmet(gpu=None, instance_type="gpu_1x_a10")
    keys = {"region": "us-west-1", "image": "ubuntu-24-04", "gpu": "H100"}
    assert unmet(**keys) == keys.keys()


def test_cleanup_leaves_what_a_live_machine_uses(cloud):
    node = Node("lambda", VOLUME).up()
    before = cloud.leftovers()
    connect().cleanup(node.rental, node.machine["token"])
    assert cloud.leftovers() == before and len(before) == 4


def test_a_reply_that_cannot_be_read_is_not_quoted(cloud, monkeypatch):
    for body in ({"data": {"jupyter_token": "5ec2e7"}}, {"data": [{"jupyter_token": "5ec2e7"}]}):

        def answer(request, body=body):
            raise Answer(200, body)

        monkeypatch.setattr(cloud, "admit", answer)
        with pytest.raises(CloudError, match="cannot be read") as caught:
            connect().list_instances()
        assert "5ec2e7" not in str(caught.value)


def test_a_list_is_read_to_its_last_page(cloud):
    cloud.switch_on("small_pages")
    nodes = [Node("lambda").up() for _ in range(3)]
    assert [i.id for i in connect().instances()] == [node.machine["instance"] for node in nodes]


def test_all_nodes_share_the_rate_limits(cloud, clock, monkeypatch):
    """Only one thread runs at a time, and the clock moves only when the next of them is due."""
    turn, asleep, count = threading.Condition(), {}, 6

    def pass_on():
        if asleep and len(asleep) == len(running):
            clock.seconds = max(clock.seconds, min(asleep.values()))
            turn.notify_all()

    def sleep(seconds):
        with turn:
            due = asleep[threading.get_ident()] = clock.seconds + seconds
            while clock.seconds < due:
                pass_on()
                turn.wait(0.001)
            del asleep[threading.get_ident()]

    def call(number):
        api.call("GET", "/regions", safe=True)
        with pytest.raises(CloudError, match="Invalid request"):
            api.call("POST", "/instance-operations/launch", safe=False, json={})
        with turn:
            running.remove(number)

    cloud.switch_on("no_burst")
    monkeypatch.setattr(pace, "sleep", sleep)
    api, running = connect()._api, set(range(count))
    threads = [threading.Thread(target=call, args=(n,), daemon=True) for n in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert not running and cloud.throttled == 0 and len(launches(cloud)) == count


def test_a_launch_waits_for_that_of_another_process(cloud):
    Node("lambda").up()
    cloud._launched = cloud.clock()
    Node("lambda").up()
    assert cloud.throttled and len(cloud.machines()) == 2


# The firewall.


def sources(cloud):
    return {rule["source_network"] for rule in cloud.rules_of(cloud.machines()[0])}


def test_the_ruleset_alone_lets_the_operator_in_and_follows_them(cloud, said):
    cloud.global_rules = []
    node = Node("lambda").up()
    cloud.move_operator("198.51.100.9")
    node.allow_from = ["198.51.100.9/32", "2001:db8::/32"]
    node.up()
    assert sources(cloud) == {"198.51.100.9/32"}
    cloud.rules_of(cloud.machines()[0])[0]["source_network"] = "0.0.0.0/0"
    node.refresh()
    assert "tcp/22 from 0.0.0.0/0 is open" in "".join(said)
    node.up()
    assert sources(cloud) == {"198.51.100.9/32"} and "beyond" not in "".join(said)


def test_many_rules_follow_after_the_launch(cloud):
    cloud.switch_on("many_rules_break_the_launch")
    node = Node("lambda")
    node.allow_from += [f"198.51.100.{number}/32" for number in range(30)]
    node.up()
    assert len(sources(cloud)) == 31


@pytest.mark.parametrize(
    ("rules", "group", "keys", "text"),
    [
        ([open_to("0.0.0.0/0")], {}, {}, "global firewall rules open SSH to 0.0.0.0/0, beyond"),
        ([open_to("203.0.113.0/24")], {}, {}, "open SSH to 203.0.113.0/24"),
        ([open_to("0.0.0.0/0", 8443)], HTTPS, {}, "open tcp/8443 to 0.0.0.0/0"),
        ([open_to("203.0.113.7"), open_to("0.0.0.0/0", 80)], {}, {}, None),
        ([], {}, {"region": "us-south-1"}, "us-south-1, so SSH is open to everyone"),
    ],
)
def test_what_is_open_beyond_allow_from_is_said_in_each_run(cloud, said, rules, group, keys, text):
    cloud.global_rules = rules
    node = Node("lambda", group, **keys)
    for run in (node.up, node.refresh):
        said.clear()
        run()
        warned = [line for line in said if "beyond" in line]
        assert len(warned) == bool(text) and all(text in line for line in warned)


def test_a_machine_without_a_firewall_opens_no_port_later(cloud):
    node = Node("lambda", region="us-south-1").up()
    node.rental = Node("lambda", HTTPS, region="us-south-1").rental
    with pytest.raises(InvalidRequest, match=r"groups\.chat\.machine: no firewall applies"):
        forecast([node.rental], node.stack_token, connect)
    with pytest.raises(InvalidRequest, match="no firewall applies"):
        node.up()


# Volumes, prices and the audit.


def test_a_kept_volume_keeps_the_next_machine_to_its_region(cloud, said):
    group = {"volume": {"size_gb": 73, "name": "models"}}
    cloud.switch_on("stock_shown_but_refused", 1)
    Node("lambda", group).up().destroy()
    [volume] = cloud.volumes.values()
    assert volume["region"]["name"] == "us-west-1" and cloud.leftovers() == ["gpunode--models"]
    assert "models (73 GB) is kept, and bills $0.02 an hour" in "".join(said)
    assert offered(group) == ["gpu_1x_a10@us-west-1"]
    with pytest.raises(InvalidRequest, match="is in us-west-1, and cannot move to us-east-1"):
        offered(group, region="us-east-1")
    cloud.switch_on("stock_shown_but_refused", 1)
    cloud.switch_on("bytes_used_zero")
    with pytest.raises(CloudError, match="Not enough capacity"):
        Node("lambda", group).up()
    cloud.sold_out = {"us-west-1"}
    with pytest.raises(NoStock, match="in us-west-1, where the volume models is"):
        offered(group)
    assert list(cloud.volumes.values()) == [volume]


def test_a_file_system_of_the_users_own_is_adopted_by_its_name(cloud):
    own = cloud.add_volume("weights", "us-west-1", 146)
    node = Node("lambda", {"volume": {"size_gb": 10, "name": "weights"}}).up()
    assert node.machine["device"] == "/lambda/nfs/weights"
    assert node.machine["usd_per_hour"] == pytest.approx(1.33)
    with pytest.raises(InvalidRequest, match="attached to the machine"):
        Node("lambda", {"volume": {"size_gb": 10, "name": "weights"}}).up()
    node.destroy()
    assert list(cloud.volumes.values()) == [own]


def test_the_price_is_that_of_the_preview_and_the_cap_holds(cloud):
    node = Node("lambda", VOLUME, max_usd_per_hour=1.30)
    with pytest.raises(CloudError, match=r"costs \$1.31 an hour"):
        node.up()
    assert cloud.changes() == []
    node = Node("lambda", VOLUME)
    before = forecast([node.rental], None, connect).prices
    node.up()
    next(iter(cloud.volumes.values()))["bytes_used"] = 50 * 10**9
    new_process()
    after = forecast([node.rental], node.stack_token, connect)
    assert before == after.prices == {"chat-0": node.machine["usd_per_hour"]} == {"chat-0": 1.31}


def test_the_audit_shows_and_deletes_what_bills(cloud):
    Node("lambda", {"volume": {"size_gb": 73, "name": "models"}}).up()
    cloud.add_volume("theirs", "us-east-1", 5)
    cloud.switch_on("other_workspace_listed")
    items = [item for item in Audit().run([]).items if item.id.startswith("lambda:")]
    assert [(item.label.split("/")[0], item.usd_per_hour) for item in items] == [
        ("gpunode", 1.29),
        ("models", 0.02),
    ]
    for item in items:
        item.delete(QUIET)
    assert not cloud.machines() and [v["name"] for v in cloud.volumes.values()] == ["theirs"]


def test_a_node_destroys_itself_with_its_key(cloud, clock):
    node, other = Node("lambda").up(), Node("lambda").up()
    client = SupportsSelfStop.of(connect())
    key = client.node_key(node.machine["instance"], node.machine["token"], "destroy", False)
    for call in ("probe", "act"):
        clock.sleep(5)
        self_stop.call(key, call)
    clock.sleep(5)
    assert [machine["id"] for machine in cloud.machines()] == [other.machine["instance"]]
