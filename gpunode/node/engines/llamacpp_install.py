"""Installs llama.cpp from its makers: a release, or a build of its source."""

from __future__ import annotations

import ctypes.util
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path

from gpunode.node import Json, archives, download, facts, files, packages, tools
from gpunode.node.errors import SourceUnavailable, StepError
from gpunode.node.job import Job
from gpunode.node.releases import Release, for_architecture

REPOSITORY = "ggml-org/llama.cpp"
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
_BUILD_TOOLS = {"cmake": "cmake", "make": "make", "c++": "g++"}


def choose_cuda_assets(names: list[str], architecture: str, gpus: list[Json]) -> list[str]:
    """The newest CUDA build that the GPUs can run, then its runtime libraries."""
    builds = {}
    for name in names:
        if match := re.fullmatch(
            rf"llama-.*-ubuntu-cuda-(\d+)\.(\d+)-{architecture}\.tar\.gz", name
        ):
            builds[int(match[1]), int(match[2])] = name

    def runs(major: int, gpu: Json) -> bool:
        capability = tuple(map(int, re.findall(r"\d+", gpu["compute_capability"])))
        return (
            major in _OLDEST_DRIVER
            and int(gpu["driver"].split(".")[0]) >= _OLDEST_DRIVER[major]
            and (not capability or capability >= _OLDEST_CAPABILITY[major])
        )

    usable = [version for version in builds if all(runs(version[0], gpu) for gpu in gpus)]
    if not usable:
        raise StepError("this release has no CUDA build for the node; use install: conda or source")
    build = builds[max(usable) if gpus else min(usable)]
    return [build, f"cudart-{build}"]


def _published(job: Job, tag: str) -> dict[str, str | None]:
    """Each asset's SHA-256. This project publishes them through GitHub's API alone."""
    quoted = urllib.parse.quote(tag, safe="")
    url = f"{job.context['github_api']}/repos/{REPOSITORY}/releases/tags/{quoted}"
    assets = json.loads(download.read(url)[0])["assets"]
    return {a["name"]: (a.get("digest") or "").removeprefix("sha256:") or None for a in assets}


def from_release(job: Job, settings: Json, folder: Path) -> Path:
    tag, architecture = settings["version"], for_architecture("x64", "arm64")
    try:
        release = Release(job, REPOSITORY, tag, settings)
        names = [release.given_archive or f"llama-{tag}-bin-ubuntu-{architecture}.tar.gz"]
        cuda = settings["cuda"] and not release.given_archive
        digests = _published(job, tag) if cuda or "sha256" not in settings else {}
        if cuda:
            gpus = facts.gpus(job.context["nvidia_smi"])["gpus"]
            names = choose_cuda_assets(list(digests), architecture, gpus)
        digests[names[0]] = settings.get("sha256") or digests.get(names[0])
        for name in names:
            archive = release.fetch_verified(name, digests.get(name))
            tools.unpack_release(job, archive, folder, strip=1)
    except SourceUnavailable as error:
        raise StepError(
            f"{error}; check version, set url and sha256, or use install: conda"
        ) from None
    if not ctypes.util.find_library("gomp") and packages.can_install(job):
        packages.install(job, ["libgomp1"])
    return next(folder.rglob("llama-server"), folder / "llama-server")


def from_source(job: Job, settings: Json, folder: Path) -> Path:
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
    if "sha256" not in settings:
        job.warn("no checksum is published for llama.cpp's source; give sha256 to have it verified")
    source, archive = folder / "source", folder / "source.tar"
    download.fetch(job, url, archive, settings.get("sha256"))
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
    """A compiler needs up to 2 GB, and some machines have many cores for their memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count() or 1, memory // (2 << 30), 32))
