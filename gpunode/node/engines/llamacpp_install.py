"""Installs llama.cpp from its makers: a release, or a build of its source."""

from __future__ import annotations

import contextlib
import ctypes.util
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path

from gpunode.common import files
from gpunode.common.facts import Gpu
from gpunode.common.params.engine import ArchiveInstall
from gpunode.common.software import cuda, llamacpp_checksums
from gpunode.common.software.versions import numbers
from gpunode.common.step_errors import SourceUnavailable, StepError, Stopped
from gpunode.node.install import archives, download, tools
from gpunode.node.install.releases import Release, for_architecture
from gpunode.node.job.alongside import alongside
from gpunode.node.job.context import Job
from gpunode.node.system import nvidia_smi, packages

REPOSITORY = "ggml-org/llama.cpp"
_CUDA_BUILD = re.compile(r"llama-.*-ubuntu-cuda-(\d+\.\d+)-(\w+)\.tar\.gz")
_BUILD_TOOLS = {"cmake": "cmake", "make": "make", "c++": "g++"}


def _runs(toolkit: str, gpu: Gpu) -> bool:
    capability = gpu["compute_capability"]
    is_dropped = numbers(toolkit) >= [13] and [] < numbers(capability) < [7, 5]
    oldest = cuda.oldest_driver(cuda.llamacpp_drivers(toolkit), capability)
    return not is_dropped and numbers(gpu["driver"]) >= [oldest]


def choose_cuda_build(names: list[str], architecture: str, gpus: list[Gpu], usual: str) -> str:
    """Returns the release's CUDA archive to install on these GPUs.

    It is that of the `usual` toolkit if they can run it, and else the oldest that they can, since
    that asks the least of the driver.
    """
    matches = filter(None, map(_CUDA_BUILD.fullmatch, names))
    builds = {match[1]: match[0] for match in matches if match[2] == architecture}
    usable = [toolkit for toolkit in builds if all(_runs(toolkit, gpu) for gpu in gpus)]
    if not usable:
        raise StepError(
            "this release has no CUDA build for the node's GPU and driver; remove version, "
            "upgrade the driver, or use install: source"
        )
    return builds[usual if usual in usable else min(usable, key=numbers)]


def _published(job: Job, tag: str) -> dict[str, str | None]:
    """Returns each asset's SHA-256, which llama.cpp publishes only through GitHub's API."""
    must_ask: bool = job.context.get("asks_github_api", False)
    if tag == llamacpp_checksums.TAG and not must_ask:
        return dict(llamacpp_checksums.SHA256)
    quoted = urllib.parse.quote(tag, safe="")
    url = f"{job.context['github_api']}/repos/{REPOSITORY}/releases/tags/{quoted}"
    try:
        assets = json.loads(download.read(url)[0])["assets"]
    except download.HttpRefusal as error:
        if error.status not in (403, 429):
            raise
        raise StepError(
            f"{error}, as GitHub's API does after 60 calls in an hour from one address; "
            "try again later, or remove version: the pinned one needs no call"
        ) from None
    return {a["name"]: (a.get("digest") or "").removeprefix("sha256:") or None for a in assets}


def _add_runtime(
    job: Job, release: Release, build: str, digests: dict[str, str | None], folder: Path
) -> None:
    """Unpacks CUDA's libraries beside the server, which would quietly use the CPU without them."""
    name = f"cudart-{build}"
    try:
        digests = digests if name in digests else _published(job, release.tag)
        tools.unpack_release(job, release.asset_with(name, digests.get(name)), folder, strip=1)
    except Stopped:
        raise
    except StepError as error:
        if not release.given_archive:
            raise
        job.warn(f"{error}, so the CUDA runtime must be the node's own")


def ensure_openmp(job: Job, folder: Path) -> None:
    """Installs the library that a release needs, unless the node or the archive has it."""
    is_missing = not (any(folder.rglob("libgomp.so*")) or ctypes.util.find_library("gomp"))
    if is_missing and packages.can_install(job):
        packages.install(job, ["libgomp1"])


def from_release(job: Job, settings: ArchiveInstall, folder: Path) -> Path:
    tag, architecture = settings["version"], for_architecture("x64", "arm64")
    checksum: str | None = settings.get("sha256")
    try:
        release = Release(job, REPOSITORY, tag, settings)
        name = release.given_archive or f"llama-{tag}-bin-ubuntu-{architecture}.tar.gz"
        chooses = settings["cuda"] and not release.given_archive
        digests = _published(job, tag) if chooses or not checksum else {}
        if chooses:
            gpus = nvidia_smi.query(job.context["nvidia_smi"])["gpus"]
            name = choose_cuda_build(list(digests), architecture, gpus, settings.get("toolkit", ""))
        asset = release.asset_with(name, checksum or digests.get(name))
        with contextlib.ExitStack() as meanwhile:
            if not release.given_archive:  # the makers' own archives are known to lack it
                meanwhile.enter_context(alongside(job, lambda job: ensure_openmp(job, folder)))
            if settings["cuda"] and _CUDA_BUILD.fullmatch(name):
                meanwhile.enter_context(
                    alongside(job, lambda job: _add_runtime(job, release, name, digests, folder))
                )
            tools.unpack_release(job, asset, folder, strip=1)
    except SourceUnavailable as error:
        raise StepError(
            f"{error}; check version, set url and sha256, or use install: conda"
        ) from None
    if release.given_archive:
        ensure_openmp(job, folder)
    return next(folder.rglob("llama-server"), folder / "llama-server")


def from_source(job: Job, settings: ArchiveInstall, folder: Path) -> Path:
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_BUILD_TESTS=OFF"]
    # The server is given files, and runs without its web page: neither needs fetching.
    options += [f"-DLLAMA_{name}=OFF" for name in ("CURL", "OPENSSL", "BUILD_UI", "BUILD_WEBUI")]
    options += ["-DLLAMA_USE_PREBUILT_UI=OFF", f"-DGGML_CUDA={'ON' if settings['cuda'] else 'OFF'}"]
    if settings["cuda"]:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        if not nvcc:
            raise StepError(
                "a CUDA build needs nvcc; install the CUDA toolkit, or use install: release"
            )
        options.append(f"-DCMAKE_CUDA_COMPILER={nvcc}")
    if missing := [name for program, name in _BUILD_TOOLS.items() if not shutil.which(program)]:
        packages.install(job, missing)

    tag = urllib.parse.quote(settings["version"], safe="")
    url = settings.get("url") or f"{job.context['github']}/{REPOSITORY}/archive/{tag}.tar.gz"
    checksum: str | None = settings.get("sha256")
    if not checksum:
        job.warn("no checksum is published for llama.cpp's source; give sha256 to have it verified")
    source, archive = folder / "source", folder / "source.tar"
    download.fetch(job, url, archive, checksum)
    archives.unpack(archive, source, strip=1)
    failure = "llama.cpp did not build; see gpunode logs, or use install: conda"
    job.run(["cmake", "-B", "build", *options], failure, cwd=source)
    build = ["cmake", "--build", "build", "--target", "llama-server", "-j", str(_build_jobs())]
    job.run(build, failure, cwd=source)
    binary = (source / "build" / "bin" / "llama-server").rename(folder / "llama-server")
    files.remove(source)
    files.remove(archive)
    return binary


def _build_jobs() -> int:
    """Returns how many compilers to run at once. Each needs up to 2 GB of memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count() or 1, memory // (2 << 30), 32))
