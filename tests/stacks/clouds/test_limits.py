"""Parking and resuming through the real engine, on rented, owned and local nodes."""

import contextlib
import json
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gpunode.common.scaling import pauses
from tests.support import gpus
from tests.support.consoles import IDLE, HyperstackConsole, VastConsole
from tests.support.machines.hosts import BRIDGE
from tests.support.nodes import MACHINES
from tests.support.stacks import LLAMACPP, eventually

RESUMED_BY_HAND = {"idle": f"{IDLE}s", "enforced_by": "watch", "resume": "manual"}
NOTE = {"run": "echo made >>~/note", "remove": 'echo "$WORD" >>~/note', "secrets": ["WORD"]}
FIRST = {"volume": {"size_gb": 1, "keep": False}, "steps": {"note": NOTE}}
LATER = FIRST | {"steps": {"later": "echo later >>~/note"}}


@pytest.fixture
def on_hyperstack(stack, hyperstack):
    return HyperstackConsole(stack, hyperstack)


@pytest.fixture
def on_vast(stack, vast):
    return VastConsole(stack, vast)


def test_a_parked_node_waits_for_its_resume(stack, on_hyperstack, downloads):
    stack.set_secret("secrets.WORD", "s3cret")
    groups_that_begin_parked_rent_nothing(stack, on_hyperstack, downloads)
    watch_parks_an_idle_node(stack, on_hyperstack)
    a_change_leaves_it_parked(stack, on_hyperstack)
    resume_applies_the_change(stack, on_hyperstack)
    the_stack_file_parks_it_and_destroy_leaves_nothing(stack, on_hyperstack)


def groups_that_begin_parked_rent_nothing(stack, console, downloads):
    # All that is built on what a host tells must also do without it.
    engine = {"type": "vllm", "model": gpus.add_model(downloads, "test/big")}
    far = {"machine": MACHINES["hyperstack"], "state": "parked", "engines": {"big": engine}}
    far |= {"metrics": True, "agents": {"own": {"binary": {"path": "/bin/own"}}}}
    others = {"tls": far | {"access": "https"}, "vpn": far | {"access": "wireguard"}}
    others["vpn"] |= {"count": 2, "cluster": True, "limits": RESUMED_BY_HAND}
    planned = console.configure(RESUMED_BY_HAND, others, **FIRST, state="parked").up().text
    assert "is parked; write state: running" in stack.gpunode("env", ok=False)
    assert "only while gpunode watch runs; parked, it bills $0.0098 an hour" in planned
    assert console.backend.created == 0 and stack.outputs().nodes["chat-0"].status == "parked"


def watch_parks_an_idle_node(stack, console):
    started = console.configure(RESUMED_BY_HAND, **FIRST).up().text
    assert "the balance of $50.00 lasts 2d1h" in started
    assert not console.host_holds_the_secret() and console.stays_up()
    with stack.running("gpunode", "watch") as (process, log):
        eventually(lambda: "idle is reached, so it is parked" in log.read_text())
        assert process.poll() is None


def a_change_leaves_it_parked(stack, console):
    pending = console.configure(RESUMED_BY_HAND, **LATER).up().text
    assert "parked, it bills $0.0098 an hour; gpunode resume wakes it" in pending
    assert "this is undone at its resume" in pending and "does not answer" not in pending
    outputs = stack.outputs()
    assert console.is_parked() and outputs.nodes["chat-0"].status == "parked"
    assert outputs.usd_per_hour == pytest.approx(0.009774, abs=1e-6)


def resume_applies_the_change(stack, console):
    before = stack.outputs().nodes["chat-0"].address
    console.backend.switch_on("restore_without_stock", 1)
    asked = stack.gpunode("resume", ok=False)
    assert "pending steps (step.later" in asked and "add --yes" in asked and console.is_parked()
    assert "Not Enough Stock" in stack.gpunode("resume", "--yes", ok=False) and console.is_parked()
    stack.gpunode("resume", "--yes")
    assert stack.gpunode("ssh", "chat-0", "cat ~/note").split() == ["made", "s3cret", "later"]
    assert stack.outputs().nodes["chat-0"].address != before


def the_stack_file_parks_it_and_destroy_leaves_nothing(stack, console):
    parked = console.configure(RESUMED_BY_HAND, **LATER, state="parked").up().text
    assert "(down $0.997)" in parked and console.is_parked()
    stack.destroy()
    assert console.backend.leftovers() == []


def test_a_machine_that_fails_its_preflight_is_deleted_or_parks_itself(stack, on_vast):
    on_vast.backend.switch_on("no_instance_key", 1)
    failed = on_vast.configure({"max_uptime": "1h"}).up(ok=False).text
    assert "cannot enforce its limits" in failed and on_vast.backend.machines() == []

    def fail(**limits):
        return on_vast.configure(limits, preflight={"engines": "vllm"}).up(ok=False).text

    failed = fail(max_uptime="1h")
    assert "held no data yet, and is deleted" in failed and "machine bills" not in failed
    assert on_vast.backend.machines() == []

    on_vast.configure({"max_uptime": "1h"}).up()
    failed = fail(idle="1s")
    assert "the preflight fails" in failed and "its limits hold all the same" in failed
    eventually(on_vast.is_parked)


def test_a_local_node_stops_its_services(stack, downloads):
    def is_served():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).status_code == 401
        return False

    downloads.add_makers()
    group = {"machine": "local", "engines": {"llamacpp": LLAMACPP}, "limits": {"max_uptime": "1h"}}
    stack.configure({"dev": group}).up()
    url = stack.outputs().endpoint().url
    assert is_served() and "its services are stopped" in stack.gpunode("park") and not is_served()
    assert "program:" not in (stack.local("dev-0") / "node/services/supervisord.conf").read_text()
    assert "dev-0 is parked; run gpunode resume" in stack.gpunode("env", ok=False)
    assert "dev-0: smol answers" in stack.gpunode("resume") and is_served()
    assert not stack.preview().changes
    stack.gpunode("park")
    assert "smol answers" in stack.up().text and is_served()
    assert not pauses.in_force(stack.folder / ".gpunode/_usage" / stack.name)


def test_owned_hosts_stop_their_services_and_a_cluster_idles_as_one(stack, hosts, downloads):
    head, worker, group = gpus.cluster(hosts, downloads)
    group |= {"limits": {"idle": f"{2 * IDLE}s"}, "access": {"port": 7100}}

    def serves(host):
        return host.succeeds("systemctl is-active gpunode-engine.vllm")

    @contextlib.contextmanager
    def in_use():
        """The head is asked from the moment that its proxy is there."""
        config = "/opt/gpunode/services/proxy.vllm/caddy.json"
        ask = f"""
            port=$(grep -om1 '127.0.0.2:[0-9]*' {config} | cut -d: -f2)
            key=$(grep -om1 'Bearer [^"]*' {config})
            curl -m 5 -H "Authorization: $key" 127.0.0.1:$port/v1/chat/completions \\
                --json '{{"model": "test/big", "messages": [{{"role": "user", "content": "?"}}]}}'
        """
        gpus.put(head, "/ask", f"while sleep 0.5; do {ask} done")
        head.run("systemd-run --unit client sh /ask")
        yield
        head.run("systemctl stop client")

    with in_use():
        stack.configure({"big": group}).up()
        time.sleep(3 * IDLE)
        assert serves(head) and serves(worker)
    eventually(lambda: not serves(head) and not serves(worker))
    worker.reboot()
    assert not serves(worker)
    assert {node["status"] for node in stack.status().values()} == {"parked"}

    with in_use():
        assert "test/big answers" in stack.up().text
        assert worker.succeeds("systemctl is-enabled gpunode-engine.vllm")
        # The head has an answer to finish, for which it needs its worker.
        held = {"model": "test/big", "messages": [], "stream": True, "until": "/opt/go"}
        url = "127.0.0.1:7100"
        command = f"curl -sN -H 'x-api-key: {stack.outputs().api_key()}' -o /opt/answer"
        head.run(f"systemd-run {command} --json '{json.dumps(held)}' {url}/v1/chat/completions")
        eventually(lambda: head.succeeds("test -s /opt/answer"))
        with ThreadPoolExecutor(1) as thread:
            parking = thread.submit(stack.configure({"big": group | {"state": "parked"}}).up)
            eventually(lambda: not head.succeeds(f"curl -sf {url}/healthz"))
            assert serves(worker)
            head.run("touch /opt/go")
            parking.result()
        assert "[DONE]" in head.run("cat /opt/answer")
    assert not serves(head) and stack.outputs().endpoint().url is None
    stack.destroy()
    assert not head.succeeds("pgrep -f 'limits[.]watchdog' || ls /opt/gpunode")


def test_under_https_a_node_comes_back_at_its_address(stack, on_hyperstack, downloads):
    downloads.add_makers()
    access = {"mode": "https", "allow_from": BRIDGE}
    on_hyperstack.configure({"max_uptime": "1h"}, access=access, metrics=True).up()
    outputs = stack.outputs()
    url = f"https://{outputs.nodes['chat-0'].address}:8443/_metrics/node"
    trust = ssl.create_default_context(cadata=outputs.ca_certificate)
    assert httpx.get(url, verify=trust, trust_env=False).status_code == 401
    stack.gpunode("park")
    assert on_hyperstack.is_parked()
    assert "billing resumes" in stack.up().text
    assert httpx.get(url, verify=trust, trust_env=False).status_code == 401
    assert on_hyperstack.host.succeeds("nft list table inet gpunode")

    # The cloud's firewall closes the former port only in an `up` that passes.
    def open_ports():
        [vm] = on_hyperstack.backend.machines()
        rules = [rule for rule in vm["security_rules"] if rule["direction"] == "ingress"]
        return {rule["port_range_min"] for rule in rules} - {22}

    keys = {"access": access | {"port": 9443}, "metrics": True}
    on_hyperstack.configure({"max_uptime": "1h"}, **keys, steps={"bad": "false"})
    failed = stack.up(ok=False)
    assert "chat-0: step.bad" in failed.text and open_ports() == {8443, 9443}
    on_hyperstack.configure({"max_uptime": "1h"}, **keys).up("--refresh=false")
    assert open_ports() == {9443}
