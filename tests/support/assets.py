"""Real engines and models, fetched once and packed as their makers publish them."""

import contextlib
import fcntl
import functools
import gzip
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import zstandard

from gpunode.common.files import checksum
from gpunode.node.install import tools
from gpunode.node.serving import loopback
from gpunode.node.system import processes
from tests.support.ports import free_port

CACHE = Path(os.environ.get("GPUNODE_TEST_CACHE") or f"/var/tmp/gpunode-tests-{os.getuid()}")
CHAT_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_WEIGHTS = ["config.json", "model.safetensors"]
_FILES = {
    CHAT_REPOSITORY: [*_WEIGHTS, *_TOKENIZER],
    EMBEDDING_REPOSITORY: [*_WEIGHTS, *_TOKENIZER, "modules.json", "1_Pooling/config.json"],
}
_PACKAGES = {
    "ollama": "ollama=0.24.0=cpu*",
    "llamacpp": "llama.cpp=9222=cpu*",
    "caddy": "caddy==2.11.2",
    "node": "nodejs=20",
    "python": "python=3.9",
    "vault": "vault=2.0.1",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def alone(name):
    """Keeps the other workers waiting."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name.replace('/', '-')}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name):
    """The function fills a path. What an interrupted run leaves there is made again."""

    def decorate(make):
        @functools.wraps(make)
        def get(*arguments):
            path = CACHE / name.format(*arguments)
            done = path.with_name(f"{path.name}.done")
            with alone(name.format(*arguments)):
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
    with alone("micromamba"):
        run(*command, "conda-forge", _PACKAGES[name], env=env)


@cached("hub/{}")
def repository(name, path):
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    for file in _FILES[name]:
        (path / file).parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(f"{hub}/{name}/resolve/main/{file}", timeout=300) as reply:
            (path / file).write_bytes(reply.read())


def repository_files(name):
    return {file: repository(name) / file for file in _FILES[name]}


def _import_into_ollama(store, files):
    """Makes the model `smol` in the store, and returns its GGUF file."""
    program, port = conda("ollama") / "bin/ollama", free_port()
    env = {"HOME": str(CACHE), "OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(store)}
    digests = {name: f"sha256:{checksum(path)}" for name, path in files.items()}
    (store / "blobs").mkdir(parents=True)
    for name, digest in digests.items():
        shutil.copy(files[name], store / "blobs" / digest.replace(":", "-"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve"], env=env, **quiet) as server:
        try:
            assert processes.wait_until(lambda: loopback.status_of(port, "/api/version"), 60)
            loopback.call(port, "/api/create", {"model": "smol", "files": digests, "stream": False})
            modelfile = loopback.call(port, "/api/show", {"model": "smol"})["modelfile"]
        finally:
            server.terminate()
    return Path(re.search(r"^FROM (.*)", modelfile, re.MULTILINE)[1])


@cached("smol-Q8_0.gguf")
def chat_model(path):
    with tempfile.TemporaryDirectory(dir=CACHE) as store:
        gguf = _import_into_ollama(Path(store), repository_files(CHAT_REPOSITORY))
        run(conda("llamacpp") / "bin/llama-quantize", gguf, path, "Q8_0")


@cached("minilm.gguf")
def embedding_model(path):
    with tempfile.TemporaryDirectory(dir=CACHE) as store:
        shutil.copy(_import_into_ollama(Path(store), repository_files(EMBEDDING_REPOSITORY)), path)


@cached("ranker.gguf")
def ranking_model(path):
    """The embedding model, marked as one that ranks. Its scores differ, and mean nothing."""
    key, content = b"bert.pooling_type\4\0\0\0", embedding_model().read_bytes()
    assert key + b"\1" in content
    path.write_bytes(content.replace(key + b"\1", key + b"\4", 1))


@cached("registry")
def ollama_store(path):
    _import_into_ollama(path, {"smol.gguf": chat_model()})


@cached("ollama.tar.zst")
def ollama_release(path):
    with zstandard.open(path, "wb") as file, tarfile.open(fileobj=file, mode="w|") as tar:
        for name in ("bin/ollama", "lib"):
            tar.add(conda("ollama") / name, name)


@cached("ollama.tgz")
def ollama_gzip_release(path):
    with zstandard.open(ollama_release()) as packed, gzip.open(path, "wb", 1) as file:
        shutil.copyfileobj(packed, file)


def add_file(tar, name, data, mode=0o755):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    tar.addfile(entry, io.BytesIO(data))


def packed(entries, mode="w:gz"):
    """Each entry is a name with its content, or with the target of its link as text."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        for name, content in entries:
            if isinstance(content, bytes):
                add_file(tar, name, content)
            else:
                entry = tarfile.TarInfo(name)
                entry.type, entry.linkname = tarfile.SYMTYPE, content
                tar.addfile(entry)
    return data.getvalue()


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


@cached("pulumi-release.tar.gz")
def pulumi_release(path):
    with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as tar:
        for program in Path(shutil.which("pulumi")).resolve().parent.glob("pulumi*"):
            if "openstack" not in program.name:  # a release has no plugins
                tar.add(program, f"pulumi/{program.name}")


@cached("wheels")
def node_wheels(path):
    options = ["--only-binary=:all:", "--python-version=3.11", "-d", path]
    run(sys.executable, "-m", "pip", "download", *options, tools.SUPERVISOR, tools.ZSTANDARD)


@cached("client-{}")
def makers_client(requirement, path):
    """An environment of its own, since these pin other versions of our dependencies.

    uv installs it, because pip would compile thousands of modules that are never imported.
    """
    run(sys.executable, "-m", "venv", "--without-pip", path)
    run("uv", "pip", "install", "-q", "--python", path / "bin/python", requirement)


@cached("npm-{}-{}")
def _npm_package(name, version, path):
    programs = conda("node") / "bin"
    env = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    package = f"{name.replace('+', '/')}@{version}"
    run(programs / "npm", "install", *quiet, "--prefix", path, package, env=env)


def npm_package(name, version):
    """Returns the package's folder. `conda("node")` has the program that runs it."""
    return _npm_package(name.replace("/", "+"), version) / "node_modules" / name
