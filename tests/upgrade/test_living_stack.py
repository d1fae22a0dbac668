"""The code of the last release brings a stack up, and today's code takes it over."""

import json
import re
from pathlib import Path

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.server import TIME_SCALE
from tests.support import assets
from tests.support.nodes import MACHINES
from tests.support.stacks import ONE_THREAD, answer

RELEASE = Path(__file__).parent / "saved/0.1.0.tar.gz"


def test_an_up_replaces_nothing_and_the_model_still_answers(stack, hosts, downloads, tmp_path):
    configure(stack, downloads.add_makers())
    with Hyperstack(hosts) as cloud:
        cloud.restricted_images = {}  # the release takes the newest image, whatever it runs on
        stack.environment |= cloud.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        the_release_brings_it_up(stack, tmp_path / "released")
        before = stack.outputs()
        todays_code_replaces_and_downloads_nothing(stack, cloud, downloads, before)
        both_nodes_answer_the_old_key(stack, before)
        the_node_has_todays_guards(stack)
        stack.destroy()
        assert cloud.leftovers() == []


def configure(stack, downloads):
    """A rented node and a local one, with a password or a signature in each source's URL."""
    engine = {"model": {"hf": "test/smol", "name": "smol"}, "device": "cpu", "context": 512}
    shared = {"steps": {"log": {"run": "echo ran >>~/log", "remove": "rm ~/log"}}}
    shared |= {"timeouts": {"boot": "10h", "ssh": "20m"}}
    rented = {"machine": MACHINES["hyperstack"], "volume": {"size_gb": 1, "keep": False}}
    rented |= {"engines": {"ollama": engine}, "limits": {"idle": "9h", "enforced_by": "node"}}
    signed = downloads.add_signed_file("llama.tar.gz", assets.llamacpp_release(), "hunter2")
    signed["model"] = downloads.add_signed_file("smol.gguf", assets.chat_model(), "hunter2")
    local = {"machine": "local", "engines": {"llamacpp": engine | signed | {"args": ONE_THREAD}}}
    for name in ("GPUNODE_GITHUB_API_URL", "GPUNODE_OLLAMA_URL"):
        stack.environment[name] = stack.environment[name].replace("//", "//me:hunter2@")
    stack.configure({"chat": rented | shared, "dev": local | shared})


def the_release_brings_it_up(stack, released):
    released.mkdir()
    assets.run("tar", "-xf", RELEASE, "-C", released)
    today = stack.environment
    stack.environment = today | {"PYTHONPATH": str(released)}
    stack.up()
    stack.environment = today
    assert list(released.glob("gpunode/plan/__pycache__/fleet.*")), "it ran today's code"
    assert "hunter2" in stack.pulumi("stack", "export")


def todays_code_replaces_and_downloads_nothing(stack, cloud, downloads, before):
    """Even a rename that comes before its first `up` changes nothing."""
    known = stack.resources()
    downloads.requests.clear()
    stack.rename("other", "moved")
    changes = stack.up().changes
    assert {op for name, op in changes.items() if name in known} <= {"update"}
    after = stack.outputs()
    assert (after.endpoints, after.nodes) == (before.endpoints, before.nodes)
    assert cloud.created == len(cloud.volumes) == 1 and stack.up().changes == {}
    assert not [path for _, path, _ in downloads.requests if ".gguf" in path or ".tar" in path]
    exported = stack.pulumi("stack", "export")
    assert not re.search("hunter2|PRIVATE KEY", exported) and before.api_key() not in exported
    for stored in json.loads(exported)["deployment"]["resources"]:
        if stored["type"].endswith((":Host", ":Step")):
            assert not {"secrets", "connection"} & {*stored["inputs"]}, stored["urn"]
            assert "stackTrace" not in stored and "ciphertext" in stored["outputs"]["connection"]


def both_nodes_answer_the_old_key(stack, before):
    with stack.tunnel():
        for group in ("chat", "dev"):
            assert "Paris" in answer(before.endpoint(group).url, before.api_key(), "smol")
            assert stack.gpunode("ssh", f"{group}-0", "cat ~/log").split() == ["ran"]


def the_node_has_todays_guards(stack):
    found = stack.gpunode("ssh", "chat-0", "sudo nft list tables; pgrep -af 'liveness[.]monitor'")
    assert "gpunode_loopback" in found and "liveness.monitor" in found
