"""The estimate, from a Hub's files to its verdict."""

import os

import pytest

from dynamic_providers import host
from gpunode.common.errors import GpunodeError
from gpunode.common.models.model_config import parallelism
from gpunode.common.step_errors import StepError
from gpunode.models import fit, gpus
from gpunode.spec.loading.problems import SpecError
from tests.support import assets, shapes
from tests.support.plans import plan, with_model_facts
from tests.support.stacks import NOWHERE

QWEN, LLAMA, QWEN_32B, LLAMA_70B, MIXTRAL, QWEN_MOE, DEEPSEEK, GEMMA, GPT_OSS = shapes.MODELS
MACHINE = {"provider": "ssh", "hosts": "gpu"}


@pytest.fixture
def hub(downloads):
    return shapes.publish(downloads).environment


def fleet(hub, engines, group=None, **keys):
    return with_model_facts(
        plan(
            {"g": {"machine": MACHINE, "engines": engines, **(group or {})}},
            environment=hub,
            **keys,
        )
    )


def demands(hub, **engine):
    kind = engine.pop("type", "llamacpp" if str(engine["model"]).endswith("GGUF") else "vllm")
    return fleet(hub, {kind: engine}).nodes[0].load.demands


def verdict(found, card, count=1):
    [one] = fit.judge(found, gpus.by_name(card, count).as_facts())
    return one


@pytest.mark.parametrize(
    ("model", "context", "weights", "cache"),
    [
        (QWEN, 32768, 14.2, 1.75),
        (LLAMA, 131072, 15.0, 16),
        (QWEN_32B, 32768, 61.0, 8),
        (LLAMA_70B, 32768, 131.4, 10),
        (MIXTRAL, 32768, 87.0, 4),
        (QWEN_MOE, 32768, 56.9, 3),
        (DEEPSEEK, 32768, 641.3, 61 * 576 * 2 / 32768),
        (GEMMA, 8192, 17.2, 21 * (8192 + 4096) * 8192 / 2**30),
        (GPT_OSS, 131072, 60.8, 18 * (131072 + 128) * 2048 / 2**30),
        (shapes.GGUF, 32768, 4.6, 4),
    ],
)
def test_published_shapes_in_gib(hub, model, context, weights, cache):
    [demand] = demands(hub, model=model, context=context)
    [shape] = demand.shapes.values()
    assert round(shape.weights / fit.GIB, 1) == weights
    assert demand.cache(shape) == demand.least(shape) - shape.least_weights == cache * fit.GIB


@pytest.mark.parametrize(
    ("engine", "card", "count", "level", "said"),
    [
        ({"model": QWEN, "context": 32768}, "RTX 4090", 1, "ok", "needs about 18.9 GiB"),
        (
            {"model": LLAMA_70B},
            "H100",
            1,
            "fail",
            "it would fit with 2 such GPUs, or one GPU of 152",
        ),
        ({"model": LLAMA_70B}, "H100", 2, "ok", "of 2 x H100"),
        ({"model": LLAMA, "context": 131072}, "RTX 4090", 1, "fail", "with context: 16384, 2 such"),
        ({"model": LLAMA, "context": 49152}, "RTX 4090", 1, "warn", "context: 16384"),
        ({"model": LLAMA_70B, "args": "--quantization fp8"}, "H100", 1, "warn", "131.4 GiB"),
        ({"model": QWEN, "memory_share": "50%"}, "RTX 4090", 1, "fail", "and has 12.0 GiB"),
        ({"model": QWEN, "tensor_parallel": 2}, "H100", 1, "fail", "does not suit 1 GPUs"),
        ({"model": DEEPSEEK, "context": 32768}, "H200", 8, "ok", "17.2 GiB for 32,768 tokens"),
        ({"model": QWEN, "type": "sglang"}, "RTX 4090", 1, "ok", "and has 16.9 GiB"),
        ({"model": QWEN, "type": "sglang"}, "T4", 1, "fail", "or one GPU of 18.6 GiB"),
        (
            {"model": LLAMA, "type": "sglang", "context": 16384},
            "RTX 4090",
            1,
            "warn",
            "it would fit with memory_share: 0.9",
        ),
        ({"model": DEEPSEEK}, "H100", 8, "fail", "16 such GPUs"),
        ({"model": shapes.GGUF, "context": 32768}, "T4", 1, "ok", "needs about 9.6 GiB"),
        ({"model": shapes.GGUF, "context": 131072}, "T4", 1, "fail", "context: 65536"),
    ],
)
def test_verdicts(hub, engine, card, count, level, said):
    found = verdict(demands(hub, **engine), card, count)
    assert found.level == level and said in str(found)


def test_engines_on_one_gpu_leave_each_other_room(hub):
    engines = {"vllm": {"model": QWEN}, "llamacpp": {"model": shapes.GGUF}}

    def levels():
        found = fleet(hub, engines).nodes[0].load.demands
        return [one.level for one in fit.judge(found, gpus.by_name("L40", 1).as_facts())]

    assert levels() == ["ok", "ok"]
    engines["vllm"]["memory_share"] = 0.95
    assert levels() == ["fail", "ok"]


def test_a_cluster_has_the_memory_of_all_its_nodes(hub):
    group = {"machine": MACHINE | {"hosts": "a b"}, "cluster": True}
    found = fleet(hub, {"vllm": {"model": DEEPSEEK}}, group).nodes[0].load.demands
    assert verdict(found, "H100", 8).level == "ok"


@pytest.mark.parametrize(
    ("engine", "group", "said"),
    [
        ({"model": "Qwen/Qwen2.5-7B-Instrukt"}, {}, "HTTP 404; check the name"),
        ({"model": QWEN, "revision": "v9"}, {}, "check the name and the revision"),
        ({"model": shapes.GGUF}, {}, "for GGUF, use llama.cpp"),
        ({"model": QWEN, "context": 32769}, {}, "context: is above .* write 32768 or less"),
        ({"model": QWEN, "tensor_parallel": 8}, {}, "28 heads.* use 1 or 2 or 4"),
        ({"model": LLAMA_70B}, {"machine": "vast"}, "do not fit a disk of 64.4 GB; raise disk_gb"),
        (
            {"model": QWEN},
            {"machine": {"provider": "openstack", "flavor": "x"}, "volume": {"size_gb": 10}},
            "15.2 GB do not fit a volume of 10.7 GB",
        ),
    ],
)
def test_what_no_machine_mends_is_refused(hub, engine, group, said):
    with pytest.raises(SpecError, match=said):
        fleet(hub, {"vllm": engine}, group)
    fleet(hub, {"vllm": engine}, group | {"preflight": {"ignore": "fit"}})


def test_a_gated_model_needs_a_token_that_can_read_it(hub, downloads):
    files = {"config.json": b"{}", "model.safetensors": b""}
    downloads.add_repository("test/gated", files, token="right")
    engines = {"vllm": {"model": "test/gated"}}
    with pytest.raises(SpecError, match="needs a valid gpunode:hf_token"):
        fleet(hub, engines, hf_token="wrong")
    [warning] = fleet(hub, engines, hf_token="right").warnings
    assert "whether test/gated fits is not known: its architecture is not known" in warning


def test_a_hub_that_does_not_answer_is_a_warning():
    [warning] = fleet({"HF_ENDPOINT": NOWHERE}, {"vllm": {"model": QWEN}}).warnings
    assert "fits is not known: its server does not answer" in warning


@pytest.mark.slow("downloads")
def test_the_real_hub_and_a_real_gguf_file_agree(downloads):
    real = {name: os.environ[name] for name in ["HF_ENDPOINT"] if name in os.environ}
    planned = fleet(real, {"vllm": {"model": assets.CHAT_REPOSITORY}})
    assert planned.warnings == []
    [demand] = planned.nodes[0].load.demands
    [shape] = demand.shapes.values()
    assert (shape.weights, shape.heads, shape.context_limit) == (269_060_552, (9, 3), 8192)
    assert demand.cache(shape) == 180 * 2**20
    for model in (downloads.add_file("smol.gguf", assets.chat_model()), downloads.add_registry()):
        [demand] = demands({}, type="ollama", model=model)
        [other] = demand.shapes.values()
        assert other.attention == shape.attention and other.weights > 140e6


def test_weights_of_32_bits_are_loaded_in_16(downloads):
    model = shapes.add_config(downloads, shapes.MODELS[LLAMA][0] | {"torch_dtype": "float32"}, 2)
    [demand] = demands(downloads.environment, model=model)
    assert demand.shapes[model].weights == 1e9


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ((8, 1, (32, 8), None, None), (8, 1)),
        ((8, 1, (28, 4), None, None), (4, 2)),
        ((3, 1, (32, 8), None, None), (1, 3)),
        ((8, 2, (128, 1), None, None), (8, 2)),
        ((8, 2, (128, 1), 16, None), (16, 1)),
        ((8, 1, (32, 8), 2, None), (2, 1)),
        ((8, 1, (0, 0), None, 2), (4, 2)),
        ((8, 3, (32, 8), 8, 2), None),
        ((2, 1, (32, 8), None, 4), None),
    ],
)
def test_parallelism(given, sizes):
    if sizes:
        assert parallelism(*given) == sizes
    else:
        with pytest.raises(StepError, match="does not suit"):
            parallelism(*given)


def test_gpus_are_known_by_the_clouds_names():
    names = ("L40", "L4", "RTX-A4000", "H100-80G-PCIe-spot", "A100-80G-PCIe", "RTX4090", "A10")
    memory = [(found := gpus.by_name(name, 1)) and found.memory_mib for name in names]
    assert memory == [46068, 23034, 16376, 81559, 81920, 24564, 23028]


def test_facts_of_another_disk_refuse_nothing():
    def props(**needs):
        context = {"load": {"model_bytes": 2e9}}
        facts = {"gpus": [], "models_disk_bytes": 1e9}
        same = {"title": "a: host", "machine": "m", "login": {}, "opened": 0, "problem": ""}
        same |= {"connection": {}, "owner": {"node": "a"}}
        return {**same, "needs": {"gpu": True, **needs}, "context": context, "facts": facts}

    host.LIFECYCLE.check({}, props())
    with pytest.raises(GpunodeError, match=r"2\.0 GB do not fit .* set models_dir"):
        host.LIFECYCLE.changes(props(), props())
    assert host.LIFECYCLE.changes(props(), props(models_dir="/large")) == ["needs"]
