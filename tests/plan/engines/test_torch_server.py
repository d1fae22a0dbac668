"""What vLLM and SGLang accept, need and are started with."""

import pytest

from gpunode.spec.loading.problems import SpecError
from tests.support.command_lines import all_command_lines, command_line
from tests.support.nodes import MACHINES
from tests.support.plans import params, plan

HOSTS = {"provider": "ssh", "hosts": "a b"}
VLLM = {"model": "a/b"}


def node(engines, machine=HOSTS, presets=None, **group):
    return plan(
        {"g": {"machine": machine, "engines": engines, **group}}, presets=presets or {}
    ).nodes[0]


def test_every_command_line_ends_on_loopback():
    for words in all_command_lines():
        assert words[-4:-1] == ["--host", "127.0.0.1", "--port"] and "ray" not in words
    worker = " ".join(command_line("vllm", {"preset": "qwen3-32b"}, rank=1))
    assert "--tensor-parallel-size 4 --pipeline-parallel-size 2 --enable-auto-tool-choice" in worker
    assert (
        "--nnodes 2 --node-rank 1 --master-addr 10.0.0.1 --master-port 29501 --headless" in worker
    )


def test_a_preset_is_overridden_by_the_group_and_by_a_host():
    presets = {"Qwen3-8B": {"preset": "qwen3-8b", "env": {"A": "1"}, "revision": "v1"}}
    machine = HOSTS | {"hosts": {"a": {"engines": {"sglang": {"env": {"B": "2"}}}}}}
    found = node({"sglang": {"preset": "qwen3_8b", "context": 999}}, machine, presets)
    serve = params(found, "serve.sglang")
    assert (serve["type"], serve["tool_parser"], serve["context"]) == ("sglang", "qwen", 999)
    assert serve["env"] == {"A": "1", "B": "2"} and serve["models"][0]["revision"] == "v1"
    other = params(node({"x": {"preset": "qwen3-8b", **VLLM}}, presets=presets), "serve.x")
    assert (other["type"], other["models"]) == ("vllm", [{"name": "a/b", "hf": "a/b"}])


@pytest.mark.parametrize(
    ("engines", "group", "said"),
    [
        ({"x": {"preset": "qwen3-32"}}, {}, "did you mean qwen3-32b"),
        ({"x": {"preset": "loop"}}, {}, "builds on itself"),
        ({"ollama": {"preset": "qwen3-8b"}}, {}, "is for vLLM and SGLang"),
        ({"ollama": {"tool_parser": "hermes"}}, {}, "tool_parser: is for vLLM"),
        ({"vllm": {}}, {}, "serves one model"),
        ({"vllm": {"model": "qwen3:4b"}}, {}, "write owner/repository"),
        ({"vllm": VLLM | {"install": "conda"}}, {}, "use auto or container or pip"),
        ({"vllm": VLLM | {"args": "--host=0.0.0.0"}}, {}, "stays on loopback"),
        ({"vllm": VLLM | {"args": "--max_model_len 9"}}, {}, "use context"),
        ({"vllm": VLLM | {"env": {"VLLM_SERVER_DEV_MODE": 1}}}, {}, "cannot be set"),
        ({"vllm": VLLM | {"memory_share": 90}}, {}, "must be 1 or less"),
        ({n: VLLM | {"memory_share": 0.6} for n in ("vllm", "sglang")}, {}, "more than a GPU"),
        ({"vllm": VLLM}, {"machine": "local"}, "needs a GPU; write device: gpu"),
        ({"vllm": VLLM}, {"machine": "vast", "driver": True}, "cannot be installed on vast"),
        ({"vllm": VLLM}, {"machine": "vast", "count": 2, "cluster": True}, "private network"),
        ({"ollama": {}}, {"cluster": "ollama"}, "must name a vLLM or SGLang engine"),
        (
            {"vllm": VLLM},
            {
                "cluster": True,
                "machine": HOSTS | {"hosts": {"a": {}, "b": {"engines": {"vllm": False}}}},
            },
            "vllm differs on b",
        ),
    ],
)
def test_refusals(engines, group, said):
    with pytest.raises(SpecError, match=said):
        node(engines, presets={"loop": {"preset": "loop"}}, **group)


def test_only_rented_virtual_machines_get_a_driver_unasked():
    def driver(machine):
        steps = {step.name: step for step in node({"vllm": VLLM}, machine).steps}
        return "driver" in steps and (steps["driver"].params["reboot"], steps["models.vllm"].after)

    assert driver(MACHINES["hyperstack"]) == (True, ("driver",))
    assert not driver(MACHINES["vast"]) and not driver(HOSTS)
    assert len(node({"vllm": VLLM}).steps) == 4


def test_the_preflight_knows_engines_that_others_install():
    needs = node({}, preflight={"engines": {"SGLang": None, "llama.cpp": {"path": "/x"}}}).needs
    required = needs.requirements
    assert (needs.gpu, required.oldest_driver(), required.oldest_capability) == (True, 580, "7.5")
    assert needs.programs == {"/x": ["--version"]}
