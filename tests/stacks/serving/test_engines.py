"""Each way to install an engine and to get a model, on a local node."""

import json
import shlex
import tarfile

import httpx
import openai
import pytest

from tests.support import assets
from tests.support.downloads import LLAMACPP_TAG, digest
from tests.support.ports import free_port
from tests.support.stacks import ONE_THREAD, answer, answers_again

SMOL = {"hf": "test/smol", "name": "smol"}


@pytest.fixture(autouse=True)
def makers(downloads):
    downloads.add_makers()


def by_path(engine, **keys):
    program = {"ollama": "ollama", "llamacpp": "llama-server"}[engine]
    settings = {"install": {"path": str(assets.conda(engine) / "bin" / program)}, "context": 512}
    return {engine: settings | ({"args": ONE_THREAD} if engine == "llamacpp" else {}) | keys}


def serving(stack, engines, **group):
    return stack.configure({"dev": {"machine": "local", "engines": engines, **group}})


def listed(outputs):
    client = openai.OpenAI(base_url=outputs.endpoint().url, api_key=outputs.api_key())
    return sorted(model.id.removesuffix(":latest") for model in client.models.list())


def archive(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, data in files.items():
            assets.add_file(tar, name, data)
    return path


def test_a_changed_list_pulls_only_the_new_and_removes_only_ours(stack, downloads):
    pulled = {"ollama": downloads.add_registry(), "name": "pulled"}
    downloads.add_repository("test/embedder", assets.repository_files(assets.EMBEDDING_REPOSITORY))
    embedder = {"hf": "test/embedder"}  # safetensors
    routes = {"access": {"routes": "POST /api/copy"}}
    serving(stack, by_path("ollama", models=[pulled]), **routes).up()
    outputs = stack.outputs()
    url, key = outputs.endpoint().url, outputs.api_key()
    httpx.post(
        url.replace("/v1", "/api/copy"),
        json={"source": "pulled", "destination": "by-hand"},
        headers={"Authorization": f"Bearer {key}"},
    ).raise_for_status()

    downloads.requests.clear()
    added = serving(stack, by_path("ollama", models=[pulled, embedder]), **routes).up()
    assert "embedder embeds in 384 dimensions" in added.text
    assert all("test/embedder" in path for _, path, _ in downloads.requests if path != "/")
    assert listed(outputs) == ["by-hand", "embedder", "pulled"]

    serving(stack, by_path("ollama", models=[embedder]), **routes).up()
    assert listed(outputs) == ["by-hand", "embedder"]
    assert "Paris" in answer(url, key, "by-hand")


def test_llamacpp_serves_several_models_and_deletes_a_dropped_one(stack, downloads):
    embedder = downloads.add_file("embedder.gguf", assets.embedding_model())
    ranker = downloads.add_file("ranker.gguf", assets.ranking_model())
    base = SMOL | {"name": "base", "task": "completion"}
    text = serving(stack, by_path("llamacpp", models=[embedder, ranker, base, SMOL])).up().text
    assert "ranker ranks documents" in text and "base completes text" in text
    assert "embedder embeds in 384 dimensions" in text and "smol answers" in text
    assert listed(stack.outputs()) == ["base", "embedder", "ranker", "smol"]
    assert json.loads(stack.gpunode("env", "--json"))["OPENAI_MODEL"] == "smol"

    serving(stack, by_path("llamacpp", models=[SMOL])).up()
    assert [path.name for path in stack.local("dev-0").rglob("*.gguf")] == ["smol-Q8_0.gguf"]
    stack.destroy()
    stack.up()
    assert downloads.times_fetched("/cdn/test/smol/smol-Q8_0.gguf") == 1


def test_a_download_resumes_in_the_next_up(stack, downloads):
    path = "/cdn/test/smol/smol-Q8_0.gguf"
    downloads.cuts[path] = 50_000_000
    serving(stack, by_path("llamacpp", model=SMOL))
    assert "ended early" in stack.up(ok=False).text
    downloads.cuts.clear()
    downloads.requests.clear()
    stack.up()
    assert min(first for first, _ in downloads.ranges(path)) == 50_000_000


@pytest.mark.parametrize("engine", ["ollama", "llamacpp"])
def test_a_broken_model_keeps_the_old_one_serving(stack, downloads, engine):
    serving(stack, by_path(engine, model=SMOL)).up()
    outputs = stack.outputs()
    with assets.chat_model().open("rb") as file:
        cut = downloads.add_file("smol.gguf", file.read(20_000_000))
    serving(stack, by_path(engine, model=cut)).up(ok=False)
    assert "Paris" in answer(outputs.endpoint().url, outputs.api_key(), "smol")
    serving(stack, by_path(engine, model=SMOL)).up()
    assert stack.status()["dev-0"]["status"] == "ready"


def test_one_engine_takes_over_the_port_of_another(stack):
    access = {"local_port": free_port()}
    serving(stack, by_path("ollama", model=SMOL), access=access).up()
    outputs = stack.outputs()
    client = (outputs.endpoint().url, outputs.api_key(), "smol")
    failed = serving(stack, by_path("llamacpp", model=SMOL, args="--bad"), access=access).up(
        ok=False
    )
    assert "is started again" in failed.text
    answers_again(*client)
    changed = serving(stack, by_path("llamacpp", model=SMOL), access=access).up()
    assert "stopping engine.ollama" in changed.text
    assert "Paris" in answer(*client)


def test_a_model_on_the_cpu_fails_device_gpu(stack, downloads):
    smi = stack.folder / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho '0, GPU-1a2b, NVIDIA L40S, 46068, 8.9, 580.95.05'\n")
    smi.chmod(0o755)
    name = f"llama-{LLAMACPP_TAG}-bin-ubuntu-cuda-12.8-x64.tar.gz"
    runtime = archive(stack.folder / "cudart.tar.gz", {"cudart/libcudart.so.12": b""})
    files = {name: assets.llamacpp_release(), f"cudart-{name}": runtime}
    downloads.add_release("ggml-org/llama.cpp", LLAMACPP_TAG, files)
    engines = by_path("ollama", model=SMOL, device="gpu") | {
        "llamacpp": {"model": SMOL, "device": "gpu", "context": 512, "args": ONE_THREAD}
    }
    # The real release needs a newer glibc than this machine may have.
    serving(stack, engines, discovery={"nvidia_smi": str(smi)}, preflight={"ignore": "engines"})
    text = stack.up("--continue-on-error", ok=False).text
    for engine in engines:
        assert f"dev-0: serve.{engine}: smol runs on the CPU, not the GPU" in text
    assert "It is stopped." in text
    assert stack.outputs().nodes["dev-0"].gpus[0].memory_mib == 46068
    assert list(stack.local("dev-0").rglob("libcudart.so.12"))


def test_what_cannot_be_installed_or_fetched_is_explained(stack, downloads):
    # The real program, without the libraries that it needs.
    bare = {"llama/llama-server": (assets.conda("llamacpp") / "bin/llama-server").read_bytes()}
    lacking = downloads.add_file("bare.tar.gz", archive(stack.folder / "bare.tar.gz", bare))
    ollama = by_path("ollama")["ollama"] | {"type": "ollama"}
    cases = {
        "lacking": ({"type": "llamacpp", "model": SMOL, **lacking}, "the library libllama"),
        "forged": (
            {"type": "ollama", "sha256": "0" * 64},
            f"has the checksum {digest(assets.ollama_release())}",
        ),
        "misspelt": (
            {**ollama, "model": f"{downloads.url}/library/smoll"},
            "check the name and tag",
        ),
    }
    serving(stack, {name: engine for name, (engine, _) in cases.items()})
    lines = stack.up("--continue-on-error", ok=False).text.splitlines()
    for name, (_, said) in cases.items():
        assert any(f".{name}: " in line and said in line for line in lines), (name, lines)

    # These are known before any step runs.
    unreleased = {"type": "ollama", "version": "9.9.9"}
    serving(stack, {"ollama": {"install": {"path": "/no/ollama"}}, "unreleased": unreleased})
    absent = stack.up(ok=False)
    assert "there is no Ollama 9.9.9; correct version" in absent.text
    assert "/no/ollama is no program on the node; correct install.path" in absent.text
    downloads.add_repository("test/gated", {"a.gguf": b""}, token="other")
    gated = serving(stack, by_path("ollama", model={"hf": "test/gated"}))
    assert "needs a valid gpunode:hf_token" in gated.preview(ok=False).text


def test_a_source_archive_is_built_with_cmake(stack, downloads):
    """The archive's own build is a stand-in: compiling llama.cpp takes too long for a test."""
    real = shlex.quote(str(assets.conda("llamacpp") / "bin/llama-server"))
    build = b"""cmake_minimum_required(VERSION 3.14)
project(stand_in NONE)
if(GGML_CUDA)
    message(FATAL_ERROR "a CPU build was asked for")
endif()
add_custom_target(llama-server COMMAND install -D ${CMAKE_SOURCE_DIR}/server bin/llama-server)
"""
    files = {"src/CMakeLists.txt": build, "src/server": f'#!/bin/sh\nexec {real} "$@"\n'.encode()}
    source = archive(stack.folder / "source.tar.gz", files)
    downloads.files[f"/ggml-org/llama.cpp/archive/{LLAMACPP_TAG}.tar.gz"] = source
    engines = by_path("llamacpp", model=SMOL, install="source", sha256=digest(source))
    assert "smol answers" in serving(stack, engines).up().text
