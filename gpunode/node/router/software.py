"""Installs what the router runs from: the operator's code, its dependencies and ssh."""

from __future__ import annotations

import os
import shutil
import sys
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from gpunode.common import files
from gpunode.common.params.router import REQUIREMENTS, archive_name
from gpunode.common.software.registries import CONDA
from gpunode.common.step_errors import NeedsFiles, StepError
from gpunode.node.install import conda, environments, installations, tools
from gpunode.node.job.context import Command, Finished, Job
from gpunode.node.layout import Layout
from gpunode.node.system import packages
from gpunode.node.system.explain import trial_run

_PYTHONS = ((3, 11), (3, 14))
_HIDDEN = ("/home/", "/root/")  # from the router, by its unit
_LIBRARIES = "aiohttp, cryptography.x509, httpx, msgspec, prometheus_client, pydantic"


class Software(NamedTuple):
    archive: Path  # of the code, which runs from there
    environment: Path  # shared by all code with the same requirements

    @property
    def python(self) -> Path:
        return self.environment / "bin" / "python"


def folder(layout: Layout) -> Path:
    return layout.tools / "router"


def _requirements(archive: Path) -> str | None:
    """Returns the pinned dependencies, or None if the archive is missing or damaged."""
    try:
        with zipfile.ZipFile(archive) as code:
            return None if code.testzip() else code.read(REQUIREMENTS).decode()
    except (OSError, KeyError, zipfile.BadZipFile, zlib.error):
        return None


def _software(archive: Path, requirements: str) -> Software:
    return Software(archive, archive.with_name(f"router-{files.fingerprint(requirements)}"))


def installed(layout: Layout, code: str) -> Software | None:
    archive = folder(layout) / archive_name(code)
    if (requirements := _requirements(archive)) is None:
        return None
    software = _software(archive, requirements)
    is_whole = installations.installed(software.environment) and software.python.exists()
    return software if is_whole else None


def has_any(layout: Layout) -> bool:
    return any(map(installations.installed, folder(layout).glob("router-*/")))


def _conda_python(job: Job) -> Path:
    prefix = job.layout.tools / f"conda-python-{environments.FETCHED_PYTHON}"

    def create() -> Path:
        conda.create(job, prefix, [f"python={environments.FETCHED_PYTHON}"])
        return prefix / "bin" / "python"

    return installations.ensure(
        job, prefix, create, lambda python: trial_run(job, [python, "-I", "-c", "import ssl"])
    )


def _make_empty(job: Job, uv: Path, environment: Path) -> None:
    """Makes an environment from the node's Python, or else from uv's or conda-forge's."""

    def attempt(python: str) -> Finished:
        command: Command = [uv, "venv", "--no-cache", "--python", python, environment]
        return job.attempt(command, env=environments.variables(job, python))

    is_hidden = job.layout.kind == "systemd" and os.path.realpath(sys.executable).startswith(
        _HIDDEN
    )
    if environments.own_python_fits(job, *_PYTHONS) and not is_hidden:
        made = attempt(sys.executable)
    else:
        with job.exclusively("uv-cache"):
            environments.drop_broken_pythons(job)
        if (made := attempt(environments.FETCHED_PYTHON)).status:
            job.note(f"uv could not fetch a Python for the router; taking one from {CONDA}")
            made = attempt(str(_conda_python(job)))
    if made.status:
        raise StepError("could not make the router's Python environment", made.tail)


def _make_environment(job: Job, software: Software, requirements: str) -> Path:
    uv, env = tools.uv(job), tools.uv_environment() | {"UV_NO_CACHE": "1"}
    job.note("installing the router's dependencies")
    _make_empty(job, uv, software.environment)
    pins = software.environment / "requirements.txt"
    files.write(pins, requirements)
    # The router's user cannot write the compiled files, and would compile at each start.
    options = ["--require-hashes", "--only-binary", ":all:", "--compile-bytecode"]
    command: Command = [uv, "pip", "install", *options, "--python", software.python, "-r", pins]
    job.run(command, "could not install the router's dependencies from PyPI", env=env)
    return pins  # not the Python, whose updates are no reason to install again


def install(job: Job, code: str) -> Software:
    archive = folder(job.layout) / archive_name(code)
    if (requirements := _requirements(archive)) is None:
        upload = job.layout.inbox / archive.name
        if (requirements := _requirements(upload)) is None:
            raise NeedsFiles([upload.name])
        with files.replacing(archive, 0o644) as file:
            file.write(upload.read_bytes())
        upload.unlink()
    software = _software(archive, requirements)
    trial: Command = [software.python, "-I", "-c", f"import {_LIBRARIES}"]
    installations.ensure(
        job,
        software.environment,
        lambda: _make_environment(job, software, requirements),
        lambda pins: job.run(trial, "the router's dependencies do not run"),
    )
    return software


def drop_all_but(layout: Layout, kept: Software) -> None:
    for path in files.children(folder(layout)):
        if path not in kept:
            files.remove(path)


def ensure_ssh(job: Job) -> None:
    if not shutil.which("ssh"):
        packages.install(job, ["openssh-client"])
