"""A node finishes its running answers before it is parked or leaves the stack."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

from tests.support import gpus
from tests.support.machines.hosts import BRIDGE
from tests.support.nodes import MACHINES
from tests.support.stacks import eventually

PORT, GO = 7100, "/opt/go"
QUESTION = {"model": "test/big", "messages": [], "stream": True, "until": GO}


def test_rented_and_owned_nodes_are_drained(stack, hosts, vast, downloads, monkeypatch):
    start = hosts.start
    monkeypatch.setattr(hosts, "start", lambda *a, **k: gpus.configure(start(*a, **k), gpus=1))
    downloads.add_makers()
    owned, model = hosts.start(), gpus.add_model(downloads, "test/big")
    engine = {"type": "vllm", "model": model, "device": "cpu"}
    engines = {"e": engine | {"install": {"path": "/usr/local/bin/vllm"}}}
    rented = {"machine": MACHINES["vast"], "timeouts": {"boot": "10h", "ssh": "20m"}}
    rented |= {"engines": engines, "access": {"port": PORT}, "count": 2}
    mine = {"machine": hosts.machine(mine=owned), "engines": engines}
    mine["access"] = {"mode": "https", "allow_from": BRIDGE}
    stack.configure({"rented": rented, "owned": mine}).up()
    outputs = stack.outputs()
    urls = {vm["_host"]: f"http://127.0.0.1:{PORT}" for vm in vast.machines()}
    urls[owned] = "https://127.0.0.1:8443/e"  # through the gateway, which is a step of its own
    key = shlex.quote(f"x-api-key: {outputs.api_key()}")

    def stream(host):
        url, body = f"{urls[host]}/v1/chat/completions", shlex.quote(json.dumps(QUESTION))
        return host.run(f"curl -skN -H {key} --json {body} {url} | tee /opt/answer")

    def ends_once_drained(host):
        health = f"curl -sko /dev/null -w %{{http_code}} {urls[host]}/healthz | grep -x 503"
        eventually(lambda: host.succeeds(health) or changing.done(), 300)
        assert not changing.done(), changing.result().text
        host.run(f"touch {GO}")

    with ThreadPoolExecutor(7) as threads:
        streams = [threads.submit(stream, host) for host in urls]
        eventually(lambda: all(host.succeeds("test -s /opt/answer") for host in urls))
        stack.configure({"rented": rented | {"count": 1, "state": "parked"}})
        changing = threads.submit(stack.up)
        list(threads.map(ends_once_drained, urls))
        assert [one.result().endswith("[DONE]") for one in streams] == [True] * 3
        assert "may be cut off" not in changing.result().text
    assert len(vast.machines()) == 1 and stack.outputs().nodes["rented-0"].status == "parked"
    assert not owned.succeeds("ls /opt/gpunode")
    stack.destroy()
    assert vast.leftovers() == []
