"""`gpunode offers` against the simulators, with no project and no Pulumi."""

import json
import os
import re
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from dynamic_providers._shared import cloud as provider
from gpunode.cli.app import app
from gpunode.clouds.pricing.budget import within_cap
from gpunode.clouds.pricing.suitable import remarks, suitable
from gpunode.common.errors import GpunodeError
from gpunode.control.offers import of_model
from gpunode.control.project import Project
from gpunode.spec.providers import registry
from tests.support import shapes
from tests.support.nodes import new_process
from tests.support.plans import plan, with_model_facts

QWEN, _, QWEN_32B, LLAMA_70B, _, _, DEEPSEEK, _, _ = shapes.MODELS
VARIABLES = [spec.API_KEY.variable for spec in registry.specs().values() if spec.API_KEY]
SIMULATORS = ("hyperstack", "vast", "runpod", "lambda_cloud")
pytestmark = pytest.mark.slow("a Hub and up to four simulators for each test")


@pytest.fixture(autouse=True)
def hub(downloads, tmp_path, monkeypatch):
    """Publishes the models, in a folder with no project, key file or `pulumi`."""
    shapes.publish(downloads)
    keys = {"block_count": 36, "context_length": 40960, "embedding_length": 2560}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1", "size": 9e9}
    for name in ("library/qwen3", "someone/tuned"):
        downloads.files[f"/v2/{name}/manifests/14b"] = json.dumps({"layers": [layer]}).encode()
        downloads.files[f"/v2/{name}/blobs/sha256:1"] = shapes.gguf_header("qwen3", keys)
    shapes.add_gguf(downloads, "qwen3", keys, name="test/quantized")
    environment = downloads.environment | {"GPUNODE_OLLAMA_URL": downloads.url}
    folders = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "PATH"), str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, environment | folders | dict.fromkeys(VARIABLES, "")):
        yield environment


@pytest.fixture
def market(request, hub):
    found = {name: request.getfixturevalue(name) for name in SIMULATORS}
    found["vast"].add_offer(1.5, gpu_name="A100 SXM4", gpu_ram=81920, compute_cap=800)
    found["vast"].add_offer(0.9, gpu_name="A100 SXM4", gpu_ram=40960, compute_cap=800)
    found["vast"].add_offer(3, gpu_name="H200", gpu_ram=143771, compute_cap=900, num_gpus=2)
    yield found
    assert not any(simulator.leftovers() for simulator in found.values())


def offers(*arguments):
    new_process()
    return CliRunner().invoke(app, ["offers", *arguments], catch_exceptions=False)


def compared(model, *arguments):
    return json.loads(offers("--json", "--model", model, *arguments).stdout)


def pasted(text):
    return yaml.safe_load(text[text.index("# Paste") :])


def rented(node):
    """The offer that an `up` would take, of which the fit check has nothing to say."""
    cloud, rental = provider.connect(node.provider, node.rental.place), node.rental
    best = within_cap(suitable(cloud.offers(rental), rental), rental)[0]
    assert remarks(best, rental) == []
    return best


@pytest.mark.parametrize(
    "arguments",
    [
        ["qwen3:14b", "--context", "32768"],
        [shapes.GGUF],
        [QWEN],
        [QWEN_32B, "--engine", "sglang"],
        [LLAMA_70B],
        [DEEPSEEK],
        ["qwen2.5-7b"],
    ],
)
def test_what_is_printed_rents_the_machines_that_were_shown(market, hub, arguments):
    text, found = offers("--model", *arguments).stdout, compared(*arguments)
    group = pasted(text)
    assert group == found["group"]
    prices = [row["usd_per_hour"] for row in found["offers"]]
    assert prices == sorted(prices)

    fleet = with_model_facts(plan({"g": group | {"limits": False}}, environment=hub))
    assert fleet.warnings == []
    shown = [row for row in found["offers"] if row["keys"] in group["machine"]]
    for row, node in zip(shown, fleet.nodes[0].entries, strict=True):
        offer = rented(node)
        assert (node.provider, offer.text) == (row["provider"], row["machine"])
        assert offer.usd_per_hour == pytest.approx(row["usd_per_hour"], abs=1e-5)
        assert re.search(rf"^{row['provider']} .* {re.escape(offer.text)}", text, re.MULTILINE)


def test_every_cloud_and_region_is_compared_and_each_cloud_gets_an_entry(market):
    found = compared(QWEN)
    assert found["needs"].startswith(f"vllm: {QWEN} needs about 17.6 GiB")
    assert found["left_out"] == {}
    entries = found["group"]["machine"]
    assert {entry["provider"] for entry in entries} == {"hyperstack", "vast", "runpod", "lambda"}
    assert {"provider": "vast", "gpu": "RTX 4090", "max_usd_per_hour": 0.55} in entries
    regions = {row["keys"]["region"] for row in found["offers"] if row["provider"] == "hyperstack"}
    assert regions == {"CANADA-1", "NORWAY-1"}
    assert all(row["gpus"].startswith("1x") for row in found["offers"])
    assert not any("MIG" in row["machine"] for row in found["offers"])
    remarked = re.findall(r"provider: (\w+),.*# cannot park", offers("--model", QWEN).stdout)
    assert remarked == ["lambda"]


def test_one_name_rents_the_same_card_on_every_cloud(market):
    market["vast"].add_offer(2, gpu_name="H100 SXM", gpu_ram=81559, compute_cap=900)
    market["vast"].add_offer(1, gpu_name="H100 PCIE", gpu_ram=81559, compute_cap=900)
    places = {"hyperstack": {"region": "CANADA-1"}, "vast": {}, "runpod": {}, "lambda": {}}
    for written in ("H100 SXM", "NVIDIA H100 80GB HBM3", "H100 (80 GB SXM5)", "H100-80G-SXM5"):
        machines = [{"provider": name, "gpu": written, **keys} for name, keys in places.items()]
        for node in plan({"g": {"machine": machines}}).nodes[0].entries:
            found = provider.connect(node.provider).offers(node.rental)
            assert {(o.keys["gpu"], *o.gpus[2:]) for o in found} == {("H100 SXM", 81559, "9.0")}


def test_a_longer_context_takes_a_larger_gpu(market):
    def on_vast(*arguments):
        entries = compared(shapes.GGUF, *arguments)["group"]["machine"]
        return next(entry["gpu"] for entry in entries if entry["provider"] == "vast")

    assert (on_vast(), on_vast("--context", "131072")) == ("RTX 3060 12GB", "RTX 4090")


def test_a_large_model_gets_a_larger_disk_or_a_volume(hyperstack, vast, monkeypatch):
    vast.add_offer(9, gpu_name="H200", gpu_ram=143771, compute_cap=900, num_gpus=2)
    group = compared(LLAMA_70B)["group"]
    [entry] = group["machine"]
    assert (entry["provider"], "volume" in group) == ("vast", False) and entry["disk_gb"] > 150
    monkeypatch.setenv("VAST_API_KEY", "")
    text = offers("--model", LLAMA_70B).stdout
    assert pasted(text)["volume"] == {"size_gb": entry["disk_gb"], "keep": False}
    assert f"with a volume of {entry['disk_gb']} GB" in text


@pytest.mark.parametrize(
    ("arguments", "kind", "model"),
    [
        (["qwen3:14b"], "ollama", "qwen3:14b"),
        (["someone/tuned:14b"], "ollama", "someone/tuned:14b"),
        ([f"https://huggingface.co/{QWEN}"], "vllm", {"hf": QWEN}),
        (["test/quantized"], "llamacpp", "test/quantized"),
        ([f"{shapes.GGUF}:Q4_K_M"], "llamacpp", f"{shapes.GGUF}:Q4_K_M"),
        ([f"hf.co/{shapes.GGUF}:Q4_K_M"], "llamacpp", {"hf": shapes.GGUF, "file": "Q4_K_M"}),
        (
            [f"https://huggingface.co/{shapes.GGUF}/blob/main/m-Q4_K_M.gguf"],
            "llamacpp",
            {"hf": shapes.GGUF, "file": "m-Q4_K_M.gguf"},
        ),
        ([f"{{hf: {shapes.GGUF}, name: m}}"], "llamacpp", {"hf": shapes.GGUF, "name": "m"}),
        ([shapes.GGUF, "--engine", "Ollama"], "ollama", {"hf": shapes.GGUF}),
        ([shapes.GGUF, "--engine", "llama.cpp"], "llamacpp", shapes.GGUF),
    ],
)
def test_the_model_chooses_the_engine(vast, arguments, kind, model):
    assert pasted(offers("--model", *arguments).stdout)["engines"] == {kind: {"model": model}}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--model", "qwen3:15b"], "ollama: qwen3:15b cannot be had: .*check the name and tag"),
        (["--model", "no/body"], "vllm, llamacpp: no/body cannot be had.*\n  ollama: "),
        (["--model", QWEN, "--context", "99999"], "vllm: --context is above .* write 32768"),
        (["--model", QWEN, "--context", "0"], "--context must be 128 or more"),
        (["--model", QWEN, "--engine", "vlm"], "no --engine vlm; did you mean vllm"),
        (["--model", "qwen3:14b", "--engine", "vllm"], "is no repository on Hugging Face"),
        (["--model", "http://127.0.0.1:1/m.gguf"], "its url and sha256"),
        (["--model", "{hf: "], "--model is no mapping"),
        (["--model", "a b; $(c)"], "a model's name has letters"),
        (["--model", " "], "--model is empty"),
        (["--model", DEEPSEEK], "no cloud offers a machine that fits"),
        (["--model", QWEN, "chat"], "either groups or --model"),
        (["--model", QWEN, "--stack", "dev"], "there is no Pulumi.yaml"),
        (["--context", "4096"], "belong to --model"),
    ],
)
def test_bad_input_gets_the_flag_and_the_fix(vast, arguments, said):
    with pytest.raises(GpunodeError, match=said) as caught:
        offers(*arguments)
    assert "gpunode:groups" not in str(caught.value)


def test_a_silent_hub_is_no_reason_to_take_a_namesake_from_ollama(vast, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    with pytest.raises(GpunodeError, match="its size is not known: its server does not answer"):
        offers("--model", "someone/tuned:14b")


def test_without_any_key_it_names_the_variables():
    with pytest.raises(GpunodeError, match="no key for any cloud") as caught:
        offers("--model", QWEN)
    assert all(variable in str(caught.value) for variable in VARIABLES)


def test_a_cloud_that_fails_is_one_line(hyperstack, vast, monkeypatch):
    monkeypatch.setenv("HYPERSTACK_API_KEY", "wrong")
    text = offers("--model", QWEN).stdout
    assert "\nhyperstack: Hyperstack refuses the API key" in text
    assert "\nlambda: not asked, since LAMBDA_API_KEY is not set\n" in text
    assert {entry["provider"] for entry in pasted(text)["machine"]} == {"vast"}


def test_a_cloud_that_hangs_holds_up_no_other(hyperstack, vast, monkeypatch):
    wait, asked = of_model.concurrent.futures.wait, []

    def until_one_answers(answers, seconds):
        asked.extend(answers)
        return wait(answers, seconds, "FIRST_COMPLETED")

    monkeypatch.setattr(of_model.concurrent.futures, "wait", until_one_answers)
    with hyperstack.lock:  # it is asked first
        found = compared(QWEN)
    wait(asked)
    assert "has not answered in 60 s" in found["left_out"]["hyperstack"]
    assert {row["provider"] for row in found["offers"]} == {"vast"}


def test_in_a_project_the_stacks_keys_count_too(vast, downloads, tmp_path, monkeypatch):
    (tmp_path / "Pulumi.yaml").touch()
    result = offers("--model", QWEN)
    assert "the stack's keys are not used" in result.stderr and pasted(result.stdout)

    monkeypatch.setenv("VAST_API_KEY", "")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    config = {"gpunode:vast_api_key": "key", "gpunode:mirror": json.dumps({"hf": downloads.url})}
    entries = {key: {"value": value} for key, value in config.items()}
    monkeypatch.setattr(Project, "config", lambda self: entries)
    assert compared(QWEN)["offers"][0]["provider"] == "vast"


@pytest.fixture
def in_a_stack(tmp_path, monkeypatch):
    def configure(*machines):
        fleet = plan({"chat": {"machine": list(machines)}})
        monkeypatch.setattr(Project, "informed_plan", lambda self: (None, fleet))

    (tmp_path / "Pulumi.yaml").touch()
    return configure


def test_a_group_shows_every_entry_of_its_list(hyperstack, vast, in_a_stack):
    hyperstack.sold_out.add("n3-L40x1")
    canada = {"provider": "hyperstack", "region": "CANADA-1"}
    cheap = {"provider": "vast", "gpu": "RTX 3060", "max_usd_per_hour": 0.05}
    in_a_stack(canada | {"gpu": "L40"}, canada | {"gpu": "L40S"}, cheap)
    lines = [" ".join(line.split()) for line in offers().stdout.splitlines()]
    assert lines[1] == "chat [0] hyperstack nothing is in stock"
    assert lines[2].startswith("chat [1] hyperstack none CANADA-1 has no GPU L40S; it has ")
    assert re.fullmatch(r"chat \[2\] vast 1x RTX 3060 .* above max_usd_per_hour", lines[3])
    result = offers("--json")
    assert [(o["entry"], o["provider"]) for o in json.loads(result.stdout)["chat"]] == [(2, "vast")]
    assert "chat: [1] hyperstack: CANADA-1 has no GPU L40S" in result.stderr

    in_a_stack(cheap, canada | {"gpu": "L4O"})
    with pytest.raises(GpunodeError, match=r"groups.chat.machine\[1\]: .*no GPU L4O; did you mean"):
        offers()
