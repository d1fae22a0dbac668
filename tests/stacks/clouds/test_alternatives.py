"""Groups with a `machine` list, through the real engine."""

import contextlib
import itertools
import json
import random
import threading

import pytest

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support import gpus
from tests.support.market import Market, entries
from tests.support.nodes import MACHINES
from tests.support.stacks import answers_again, eventually

THREE = ("runpod", "lambda", "hyperstack")
PATIENT = {"timeouts": {"boot": "10h", "ssh": "20m"}}
OLLAMA = {"ollama": {"model": {"hf": "test/smol"}, "device": "cpu", "context": 512}}


@pytest.fixture
def market(stack, hosts):
    kinds = {"hyperstack": Hyperstack, "lambda": Lambda, "runpod": RunPod, "vast": Vast}
    with contextlib.ExitStack() as running:
        clouds = {name: running.enter_context(kind(hosts)) for name, kind in kinds.items()}
        for cloud in clouds.values():
            stack.environment |= cloud.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        yield Market(clouds)


def chat(*names, **keys):
    limits = {"max_uptime": "9h", "then": "destroy", "enforced_by": "node"}
    return {"machine": entries(*names), "limits": limits, **PATIENT, **keys}


def test_one_up_serves_from_the_third_entry_and_the_next_changes_nothing(stack, market, downloads):
    downloads.add_makers()
    market.sell_out("runpod")
    market.refuse("lambda")  # a preview cannot know that
    review = stack.configure({"chat": chat(*THREE, engines=OLLAMA)}).gpunode("review")
    assert "chat: machine[0] on RunPod is passed over: nothing that fits is in stock" in review
    assert "chat: the likely choice is machine[1] on Lambda" in review
    assert "the dearest case for a new node is machine[1] on Lambda, for $1.29 an hour" in review
    assert market.leftovers() == {}

    first = stack.up()
    assert "chat-0: machine[2] on Hyperstack" in first.text
    outputs = stack.outputs()
    assert outputs.nodes["chat-0"].provider == "hyperstack"
    assert (market.leftovers().keys(), market.most) == ({"hyperstack"}, 1)
    with stack.tunnel():
        answers_again(outputs.endpoints["chat"]["ollama"].url, outputs.api_key("default"), "smol")
    assert "PRIVATE KEY" not in stack.pulumi("stack", "export")

    market.restock("runpod")
    market["lambda"].switch_off("stock_shown_but_refused")
    again = stack.up()
    assert again.changes == {} and "chat-0 stays with machine[2] on Hyperstack" in again.text
    reordered = {"chat": chat("lambda", "hyperstack", "runpod", engines=OLLAMA)}
    assert stack.configure(reordered).preview().changes == {}
    without = stack.configure({"chat": chat("runpod", "lambda")}).up(ok=False)
    assert "has no entry for the machine of chat-0" in without.text

    market["hyperstack"].remove(*market["hyperstack"].machines())
    stack.configure({"chat": chat("vast", "hyperstack")})
    skipping = stack.up("--target", "**::chat-0/claim", "--target", "**::chat-0/machine", ok=False)
    assert "run pulumi up without --target" in skipping.text and market.machines() == []
    moved = stack.configure({"talk": chat("vast", "hyperstack", renamed_from="chat")}).up()
    assert "is lost" not in moved.text.replace("; its disk is lost", "")
    assert moved.changes["talk-0/claim"] == "create-replacement"
    assert (market.leftovers().keys(), market.most) == ({"vast"}, 1)
    assert stack.status()["talk-0"]["status"] == "ready"
    market["vast"].remove(*market["vast"].machines())
    before = market["vast"].created
    stack.destroy("--run-program")  # the program then waits for a Choice that is never made
    assert (market.leftovers(), market["vast"].created) == ({}, before)


def test_a_node_that_waits_or_fails_holds_up_no_other(stack, market):
    """The first node's cloud answers its create call only once the second node is set up."""
    is_set_up = threading.Event()

    def hold(request):
        if request.path.endswith("/launch"):
            is_set_up.wait(300)

    def has_its_step():
        hosts = [vm["_host"] for vm in market["hyperstack"].machines() if vm.get("_host")]
        return any(host.succeeds("test -f /tmp/done") for host in hosts)

    market.refuse("lambda", "runpod")
    market["lambda"].after_call = hold
    groups = {
        "a": chat("lambda", "runpod"),
        "b": chat(*THREE[::-1], steps={"s": "touch /tmp/done"}),
    }
    stack.configure(groups, router="b")
    with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
        eventually(lambda: has_its_step() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        is_set_up.set()
        assert process.wait() != 0
    text = log.read_text()
    assert "Traceback" not in text, text
    failure = text.rpartition("a-0: no entry of machine could be rented:\n")[2].split("\n")
    assert failure[0].strip().startswith("machine[0] on Lambda: "), text
    assert failure[1].strip().startswith("machine[1] on RunPod: "), text
    assert market.leftovers().keys() == {"hyperstack"}
    assert "b-0/router" in stack.resources()
    stack.destroy()
    assert market.leftovers() == {}


def test_openstack_serves_as_the_last_entry(stack, openstack, market):
    last = {"provider": "openstack", "flavor": "small"}
    market.refuse("vast")
    stack.configure({"chat": {"machine": [MACHINES["vast"], last | {"network": "typo"}]}})
    assert "gpunode:groups.chat.machine[1]: " in stack.preview(ok=False).text
    stack.configure({"chat": {"machine": [MACHINES["vast"], last], **PATIENT}}).up()
    assert stack.outputs().nodes["chat-0"].provider == "openstack"
    market["vast"].switch_off("offer_gone")
    again = stack.up()
    assert again.changes == again.plugin_changes == {}
    stack.destroy()
    assert (openstack.leftovers(), market.leftovers()) == ([], {})


def _killed_up(stack, market, is_due):
    """Kills `pulumi` after a call has taken effect, and before its reply. Says if it came."""
    reached, killed, numbers = threading.Event(), threading.Event(), itertools.count()

    def hold(request):
        market.count()
        if is_due(next(numbers)):
            reached.set()
        if reached.is_set():
            killed.wait()

    for cloud in market.values():
        cloud.after_call = hold
    with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
        eventually(lambda: reached.is_set() or process.poll() is not None, 300)
        assert reached.is_set() or process.returncode == 0, log.read_text()
        process.kill()
    eventually(lambda: not any("pulumi.dynamic" in c for c in stack.processes().values()))
    for cloud in market.values():
        cloud.after_call = market.count
    killed.set()
    stack.cancel(ok=None)
    return reached.is_set()


def _recovers(stack, market, ups_again):
    if ups_again:
        stack.up()
        assert market.machines() == [stack.outputs().nodes["chat-0"].provider]
    stack.destroy()
    assert (market.leftovers(), market.most <= 1) == ({}, True)


def _first_two_fail(stack, market):
    market.refuse("runpod", "lambda")
    stack.configure({"chat": chat(*THREE)})


def test_a_machine_that_a_killed_up_rented_is_seen_and_adopted_or_swept(stack, market):
    cloud = market["hyperstack"]
    _first_two_fail(stack, market)
    for ups_again in (False, True):
        before = cloud.created
        assert _killed_up(stack, market, lambda number, before=before: cloud.created > before)
        assert "may bill" in stack.status()["chat-0"]["failure"]
        [listed] = json.loads(stack.gpunode("audit", "--json"))
        assert listed["stack"] == stack.name
        if ups_again:
            market["runpod"].switch_off("no_stock")
        else:
            assert "chat-0" in stack.gpunode("cost", "--since", "1d")
        _recovers(stack, market, ups_again)
        assert cloud.created == before + 1


SOAK = [pytest.mark.soak, pytest.mark.timeout(0)]


@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param(random.Random(21).sample(range(20, 70), 1), id="sample"),
        pytest.param(range(0, 1000, 2), id="even", marks=SOAK),
        pytest.param(range(1, 1000, 2), id="odd", marks=SOAK),
    ],
)
def test_pulumi_is_killed_at_each_call(stack, market, numbers):
    _first_two_fail(stack, market)
    for number in numbers:
        was_killed = _killed_up(stack, market, number.__eq__)
        _recovers(stack, market, ups_again=number % 3 != 0)
        print(f"call {number}")
        if not was_killed:
            break
    assert number >= 20 and (was_killed or len(numbers) > 1)


def test_a_cluster_is_rented_on_one_entry(stack, market, downloads):
    """Its machines have no GPU, so the `up` gets as far as their preflight."""
    gpus.add_model(downloads, "test/tiny")
    market.refuse("lambda")
    written = [MACHINES["lambda"] | {"region": "us-east-1"}, MACHINES["hyperstack"]]
    group = {"machine": written, "count": 2, "cluster": True, **PATIENT}
    stack.configure({"big": group | {"engines": {"vllm": {"model": "test/tiny"}}}})
    run = stack.up(ok=False)
    for node in ("big-0", "big-1"):
        assert f"{node}: machine[1] on Hyperstack, which bills" in run.text
        assert run.changes[f"{node}/machine"] == "create"
    assert (market["hyperstack"].created, market.most) == (2, 2)
    stack.destroy()
    assert market.leftovers() == {}
