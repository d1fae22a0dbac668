"""Real engines and models, fetched once and packed as their makers publish them."""

import contextlib
import functools
import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import zstandard

from gpunode.node import loopback, processes

CACHE = Path(os.environ.get("GPUNODE_TEST_CACHE") or f"/var/tmp/gpunode-tests-{os.getuid()}")
CHAT_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EMBEDDING_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
_PACKAGES = {
    "ollama": "ollama=0.24.0=cpu*",
    "llamacpp": "llama.cpp=9222=cpu*",
    "caddy": "caddy==2.11.2",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def cached(name):
    """The function fills a path. What an interrupted run leaves there is made again."""

    def decorate(make):
        @functools.wraps(make)
        def get(*arguments):
            path = CACHE / name.format(*arguments)
            done = path.with_name(f"{path.name}.done")
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                make(*arguments, path)
                done.touch()
            return path

        return get

    return decorate


@cached("{}")
def conda(name, path):
    command = ["micromamba", "create", "-qy", "-p", path, "--override-channels", "-c"]
    env = {**os.environ, "MAMBA_ROOT_PREFIX": str(CACHE / "conda")}
    run(*command, "conda-forge", _PACKAGES[name], env=env)


@contextlib.contextmanager
def ollama_server(store):
    """Yields a function that runs an `ollama` command against it."""
    program, port = conda("ollama") / "bin/ollama", loopback.free_port()
    env = {
        "HOME": str(CACHE),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(store),
        "OLLAMA_NO_CLOUD": "1",
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve"], env=env, **quiet) as server:
        try:
            assert processes.wait_until(lambda: loopback.status_of(port, "/api/version"), 60)
            yield lambda *words: run(program, *words, env=env)
        finally:
            server.terminate()


def _create(ollama, name, source):
    modelfile = CACHE / "Modelfile"
    modelfile.write_text(f"FROM {source}\n")
    ollama("create", name, "-f", modelfile)
    return Path(re.search(r"^FROM (.*)", ollama("show", name, "--modelfile"), re.MULTILINE)[1])


@contextlib.contextmanager
def _converted(repository, names):
    work = CACHE / "converting"
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    for name in names:
        reply = httpx.get(
            f"{hub}/{repository}/resolve/main/{name}", follow_redirects=True, timeout=300
        )
        (work / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (work / "files" / name).write_bytes(reply.raise_for_status().content)
    try:
        with ollama_server(work / "store") as ollama:
            yield _create(ollama, "converted", work / "files")
    finally:
        shutil.rmtree(work)


@cached("smol-Q8_0.gguf")
def chat_model(path):
    with _converted(CHAT_REPOSITORY, [*_MODEL_FILES, "special_tokens_map.json"]) as gguf:
        run(conda("llamacpp") / "bin/llama-quantize", gguf, path, "Q8_0")


@cached("minilm.gguf")
def embedding_model(path):
    names = [*_MODEL_FILES, "special_tokens_map.json", "modules.json", "1_Pooling/config.json"]
    with _converted(_EMBEDDING_REPOSITORY, names) as gguf:
        shutil.copy(gguf, path)


@cached("registry")
def ollama_store(path):
    with ollama_server(path) as ollama:
        _create(ollama, "smol", chat_model())


@cached("ollama.tar.zst")
def ollama_release(path):
    with zstandard.open(path, "wb") as file, tarfile.open(fileobj=file, mode="w|") as tar:
        for name in ("bin/ollama", "lib"):
            tar.add(conda("ollama") / name, name)


def add_file(tar, name, data, mode=0o755):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    tar.addfile(entry, io.BytesIO(data))


@cached("llamacpp.tar.gz")
def llamacpp_release(path):
    prefix = conda("llamacpp")
    linked = re.findall(
        rf"=> ({re.escape(str(prefix))}\S+)", run("ldd", prefix / "bin/llama-server")
    )
    loaded_later = re.compile(
        r"libiomp5\.so|libmkl_(core|def|avx.*|mc3|intel_lp64|.*_thread)\.so\.\d+"
    )
    later = [file for file in (prefix / "lib").iterdir() if loaded_later.fullmatch(file.name)]
    with tarfile.open(path, "w:gz", compresslevel=0, dereference=True) as tar:
        # A release has its libraries beside the program.
        program = (prefix / "bin/llama-server").read_bytes()
        add_file(tar, "llama/llama-server", program.replace(b"$ORIGIN/../lib", b"$ORIGIN/./././"))
        for library in (*map(Path, linked), *later):
            tar.add(library, f"llama/{library.name}")


@cached("{}.tar.gz")
def single_program_release(name, path):
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        if name == "caddy":
            tar.add(conda("caddy") / "bin/caddy", "caddy")
        else:
            tar.add(os.path.realpath(shutil.which(name)), f"{name}-release/{name}")
