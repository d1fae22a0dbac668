"""RunPod's own clients against the simulator. They know of no other address, and no analytics."""

import itertools
import json
import os
import subprocess

import jsonschema
import pytest

from tests.simulators.runpod import L40S
from tests.support import assets
from tests.support.nodes import Node

pytestmark = pytest.mark.slow("RunPod's clients")

GRAPHQL = """
import json, sys
import runpod

runpod.api_key, seen = sys.argv[1], []
seen.append(runpod.get_user()["id"])
seen.append(runpod.get_pod(sys.argv[2])["desiredStatus"])
seen.append(runpod.stop_pod(sys.argv[2])["desiredStatus"])
runpod.terminate_pod(sys.argv[2])
try:
    runpod.stop_pod(sys.argv[2])
except runpod.error.QueryError as error:
    seen.append(str(error))
print(json.dumps(seen))
"""


def environment(simulator, home):
    graphql = f"{simulator.url}/graphql"
    urls = {f"RUNPOD_{kind}_GRAPHQL_URL": graphql for kind in ("PUBLIC", "AUTHED")}
    urls["RUNPOD_API_BASE_URL"] = simulator.url
    return urls | {"RUNPOD_API_KEY": "key", "HOME": str(home), "PATH": os.defpath}


class Mcp:
    """RunPod's released client of REST v2 is an MCP server, which has a tool for each call."""

    def __init__(self, process):
        self._process, self._numbers = process, itertools.count()
        hello = {"protocolVersion": "2025-03-26", "capabilities": {}}
        self.ask("initialize", **hello, clientInfo={"name": "test", "version": "1"})

    def ask(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._numbers), "method": method, "params": params}
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())["result"]

    def __call__(self, tool, fails=False, **arguments):
        result = self.ask("tools/call", name=tool, arguments=arguments)
        assert result["isError"] == fails, result
        return json.loads(result["content"][0]["text"])


@pytest.fixture
def mcp(runpod, tmp_path):
    program = assets.npm_package("@runpod/mcp-server", "4.0.0") / "dist/stdio.mjs"
    command, pipe = [assets.conda("node") / "bin/node", program], subprocess.PIPE
    env = environment(runpod, tmp_path)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as process:
        yield Mcp(process)
        process.kill()


def test_the_rest_client_leads_a_pod_through_its_life(runpod, mcp, clock):
    gpus = mcp("list-gpu-types")["gpus"]
    assert L40S in [gpu["id"] for gpu in gpus]
    volume = mcp("create-network-volume", body={"name": "v", "size": 10, "dataCenter": "US-KS-2"})
    body = {"name": "a", "image": "ubuntu:24.04", "gpu": {"id": L40S}, "disk": 20}
    body |= {"ports": ["22/tcp"], "mounts": {"network": [{"volumeId": volume["id"], "path": "/w"}]}}
    pod = mcp("create-pod", body=body)
    assert (pod["status"], pod["dataCenterId"]) == ("PROVISIONING", "US-KS-2")
    clock.sleep(5)
    first = mcp("get-pod", id=pod["id"])["ssh"]["direct"]
    assert mcp("pod-action", id=pod["id"], body={"action": "stop"})["cost"] == 0
    assert "cannot stop" in str(mcp("pod-action", True, id=pod["id"], body={"action": "stop"}))
    mcp("pod-action", id=pod["id"], body={"action": "start"})
    clock.sleep(5)
    assert mcp("get-pod", id=pod["id"])["ssh"]["direct"]["port"] != first["port"]
    assert [row["name"] for row in mcp("list-pods")["pods"]] == ["a"]
    assert {row["podId"] for row in mcp("list-pod-billing")["records"]} == {pod["id"]}
    mcp("delete-pod", id=pod["id"])
    assert "resource not found" in str(mcp("get-pod", True, id=pod["id"]))
    assert mcp("update-network-volume", id=volume["id"], body={"size": 20})["size"] == 20
    mcp("delete-network-volume", id=volume["id"])
    assert runpod.leftovers() == []


def test_our_requests_suit_the_rest_clients_schemas(runpod, mcp):
    schemas = {tool["name"]: tool["inputSchema"] for tool in mcp.ask("tools/list")["tools"]}
    for region in ("EU-RO-1", "US-TX-4"):
        node = Node("runpod", region=region).up()
        node.rental = Node("runpod", {"state": "parked"}, region=region).rental
        node.up()
    tools = {"POST pods": "create-pod", "POST network-volumes": "create-network-volume"}
    tools |= {"POST action": "pod-action", "PATCH v4711": "update-network-volume"}
    sent = [call for call in runpod.calls if call.body and call.path != "/graphql"]
    used = [tools[f"{call.method} {call.path.rpartition('/')[2]}"] for call in sent]
    assert set(used) == set(tools.values())
    for tool, call in zip(used, sent, strict=True):
        # This release of the client is older than these two fields.
        body = {key: value for key, value in call.body.items() if key not in ("entrypoint", "cmd")}
        jsonschema.validate({"id": "a", "body": body}, schemas[tool])


def test_the_graphql_client(runpod, tmp_path):
    python = assets.makers_client("runpod==1.12.0") / "bin/python"
    pod, env = Node("runpod").up().machine["instance"], environment(runpod, tmp_path)
    printed = assets.run(python, "-c", GRAPHQL, "key", pod, env=env)
    assert json.loads(printed.splitlines()[-1]) == ["1", "RUNNING", "EXITED", "Unauthorized"]
    assert runpod.machines() == []
