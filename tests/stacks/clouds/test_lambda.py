"""A node on Lambda, from its first `up` to its own end. The simulator's machines are real hosts."""

import json

import pytest

from tests.simulators.lambda_cloud import JUPYTER_TOKEN, TUNNEL_UNITS, Lambda
from tests.simulators.server import TIME_SCALE
from tests.support.consoles import Console
from tests.support.nodes import MACHINES
from tests.support.stacks import LLAMACPP, answer, answers_again, eventually

ACCOUNT_KEY = "key-to-the-whole-account"
MODEL = "/cdn/test/smol/smol-Q8_0.gguf"


@pytest.fixture
def console(stack, hosts):
    with Lambda(hosts) as cloud:
        cloud.accounts = {ACCOUNT_KEY: 1}
        stack.environment |= cloud.environment | {"LAMBDA_API_KEY": ACCOUNT_KEY}
        stack.environment["GPUNODE_TIME_SCALE"] = str(TIME_SCALE)
        yield Console(stack, cloud, MACHINES["lambda"], ACCOUNT_KEY)


def configure(console, enforced_by):
    limits = {"max_uptime": "12h", "then": "destroy", "enforced_by": enforced_by}
    volume = {"size_gb": 73, "keep": False}
    return console.configure(limits, engines={"llamacpp": LLAMACPP}, volume=volume)


def runs_a_tunnel(host):
    return host.succeeds(f"systemctl is-active {' '.join(TUNNEL_UNITS)}")


def test_a_node_serves_destroys_itself_and_leaves_nothing(stack, console, downloads):
    downloads.add_makers()
    it_serves_from_the_region_that_has_stock(stack, console)
    a_reboot_brings_back_the_volume_and_not_jupyter(stack, console)
    it_cannot_be_parked_and_its_cost_is_known(stack)
    it_gets_the_accounts_key_and_destroys_itself(stack, console)
    the_next_machine_has_the_models(stack, console, downloads)
    shown = stack.printed + stack.pulumi("stack", "export", "--show-secrets")
    assert ACCOUNT_KEY not in shown and JUPYTER_TOKEN not in shown
    console.backend.switch_on("parts_stay_in_use")
    stack.destroy()
    assert console.backend.leftovers() == []


def it_serves_from_the_region_that_has_stock(stack, console):
    console.backend.switch_on("stock_shown_but_refused", 1)
    said = configure(console, "watch").up().text
    assert "global firewall rules open SSH to 0.0.0.0/0" in said
    assert "planted host key" not in said and console.machine["region"]["name"] == "us-west-1"
    outputs = stack.outputs()
    with stack.tunnel():
        assert "Paris" in answer(outputs.endpoint().url, outputs.api_key(), "smol")
    host = console.host
    assert host.run("find /lambda/nfs -name '*.gguf'")
    assert not runs_a_tunnel(host) and not console.host_holds_the_secret()
    assert all(a.startswith("127.") or a.endswith(":22") for a in host.listeners())
    assert stack.preview("--expect-no-changes").changes == {}


def a_reboot_brings_back_the_volume_and_not_jupyter(stack, console):
    console.host.reboot()
    outputs = stack.outputs()
    with stack.tunnel():
        answers_again(outputs.endpoint().url, outputs.api_key(), "smol")
    assert not runs_a_tunnel(console.host)


def it_cannot_be_parked_and_its_cost_is_known(stack):
    assert "Lambda cannot park" in stack.gpunode("park", ok=False)
    listed = json.loads(stack.gpunode("audit", "--json"))
    assert [(item["usd_per_hour"], item["stack"]) for item in listed] == [
        (1.29, stack.name),
        (0.02, stack.name),
    ]
    [node] = json.loads(stack.gpunode("cost", "--json", "--since", "1d"))["nodes"]
    assert node["usd"] == pytest.approx(1.31 * node["hours_running"], abs=0.01)
    assert node["hours_running"] > 0


def it_gets_the_accounts_key_and_destroys_itself(stack, console):
    assert "the key to your whole Lambda account" in configure(console, "node").up().text
    assert console.host_holds_the_secret()
    console.backend.switch_on("cloudflare_403", 1)
    console.pass_a_day()
    eventually(lambda: not console.backend.machines())
    assert stack.status()["chat-0"]["status"] == "gone"


def the_next_machine_has_the_models(stack, console, downloads):
    downloads.requests.clear()
    console.backend.switch_on("user_data_ignored")
    assert "smol answers" in stack.up().text
    assert console.machine["region"]["name"] == "us-west-1" and not runs_a_tunnel(console.host)
    assert not downloads.fetched(MODEL)
