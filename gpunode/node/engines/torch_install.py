"""Installs vLLM or SGLang: its image, or its package in an environment of its own."""

from __future__ import annotations

import shutil
import sys
import sysconfig
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.engine import PackageInstall
from gpunode.common.step_errors import StepError
from gpunode.node.engines.on_volume import PYTHONS
from gpunode.node.install import environments, tools
from gpunode.node.job.context import Job, output_of
from gpunode.node.lasting import mount
from gpunode.node.system import docker, locks, packages

_IMAGE = "image.json"
_PULLED = "pulled"
_PYTHONS = ((3, 11), (3, 13))
# PyTorch pins its version, so the compiler agrees with the runtime's headers.
NVCC = "cuda-toolkit[nvcc,crt,nvvm,cccl]"
_TOOLKIT = "cuda"  # a link to it in the installation


def image_of(main: Path) -> str | None:
    """Returns the engine's image, or None if it is a package. `main` is what `install` returned."""
    return files.read_json(main)["image"] if main.name == _IMAGE else None


def is_an_image(folder: Path) -> bool:
    return (folder / _IMAGE).exists()


def takes_the_package(job: Job, settings: PackageInstall) -> bool:
    method = settings["method"]
    return method == "pip" or (method == "auto" and bool(_why_no_container(job, settings)))


def install(job: Job, settings: PackageInstall, folder: Path, program: str) -> Path:
    if takes_the_package(job, settings):
        needs_nvcc: bool = settings.get("nvcc", False)
        _with_uv(job, settings["package"], [NVCC] if needs_nvcc else [], folder)
        if needs_nvcc:
            lay_out_toolkit(folder)
        return folder / "bin" / program
    if problem := _why_no_container(job, settings):
        raise StepError(f"{problem}, or use install: pip")
    image = settings["image"]
    if is_ours := not docker.has_image(image):
        job.note(f"pulling {image}")
        job.run(["docker", "pull", image], f"could not pull {image}; check version or image")
    files.write_json(folder / _IMAGE, {"image": image})
    if is_ours:
        (folder / _PULLED).touch()
    return folder / _IMAGE


def _why_no_container(job: Job, settings: PackageInstall) -> str | None:
    if job.layout.kind != "systemd":
        return "a container needs root and systemd; give gpunode sudo"
    if not docker.is_running():
        return "Docker does not run here; install it"
    if settings["cuda"] and not docker.has_toolkit():
        return "Docker lacks the NVIDIA Container Toolkit; write driver: {install: true}"
    return None


def drop_image(job: Job, folder: Path) -> None:
    """Deletes the image if we pulled it, unless another engine uses it and takes it over."""
    if not (folder / _PULLED).exists() or not (image := image_of(folder / _IMAGE)):
        return
    for other in job.layout.engines.glob(f"*/*/{_IMAGE}"):
        if other.parent != folder and image_of(other) == image:
            (other.parent / _PULLED).touch()
            return
    output_of("docker", "image", "rm", image, timeout=600)


def choose_python(job: Job) -> str:
    """Returns the Python for the engine: the node's own if it suits, or one that uv fetches.

    It must have its headers, since Triton compiles against them at each start. This installs
    them, and a compiler.
    """
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    fits = environments.own_python_fits(job, *_PYTHONS)
    missing = [] if shutil.which("cc") and shutil.which("c++") else ["g++"]
    if fits and not has_headers and packages.can_install(job):
        missing, has_headers = [*missing, "python3-dev"], True
    if missing:
        packages.install(job, missing)
    return sys.executable if fits and has_headers else environments.FETCHED_PYTHON


def _cache(job: Job) -> Path:
    return job.layout.cache / "uv"


def _with_uv(job: Job, package: str, others: list[str], folder: Path) -> None:
    uv, python = tools.uv(job), choose_python(job)
    # An environment on the volume needs its Python there too, unless others could change it there.
    is_away = not folder.is_relative_to(job.layout.root)
    pythons = folder.with_name(PYTHONS) if is_away and not mount.is_open_at(folder) else None
    # On one disk, files are linked from the cache, so that two engines share them.
    env = environments.variables(job, python, pythons) | {"UV_CACHE_DIR": str(_cache(job))}
    env |= {"UV_LINK_MODE": "copy"} if is_away else {}
    with job.exclusively("uv-cache"):
        environments.drop_broken_pythons(job, pythons)
        job.note(f"installing {package}")
        job.run([uv, "venv", "--python", python, folder], "could not get Python", env=env)
        # The engines' user cannot write the compiled files, and would compile at each start.
        options = ["--compile-bytecode", "--python", str(folder)]
        command = [str(uv), "pip", "install", *options, package, *others]
        job.run(command, f"could not install {package}; check version", env=env)


def lay_out_toolkit(folder: Path) -> None:
    """Adds the links by which a linker finds CUDA's libraries. NVIDIA's wheels lack them."""
    if not (nvcc := next(folder.glob("lib/python*/site-packages/nvidia/cu*/bin/nvcc"), None)):
        raise StepError(f"{NVCC} brought no nvcc; remove version, or use install: container")
    home = nvcc.parents[1]
    links = {folder / _TOOLKIT: home, home / "lib64": home / "lib"}
    for library in home.glob("lib/*.so.*"):
        links[library.with_name(f"{library.name.partition('.so.')[0]}.so")] = library
    for link, target in links.items():
        if not link.exists():
            link.symlink_to(target)


def toolkit_of(folder: Path) -> Path | None:
    """Returns the CUDA toolkit that was installed with the engine, if any."""
    return folder / _TOOLKIT if (folder / _TOOLKIT).exists() else None


def drop_cache(job: Job) -> None:
    if lock := locks.try_lock(job.layout.state / "locks" / "uv-cache"):
        with lock:
            files.remove(_cache(job))
