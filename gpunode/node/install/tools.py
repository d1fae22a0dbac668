"""Installs the helper programs that a node needs: Caddy, uv, and Python packages."""

from __future__ import annotations

import importlib.util
import ssl
import sys
from pathlib import Path
from typing import IO

from gpunode.common import files
from gpunode.common.params.tools import ToolSettings
from gpunode.common.software.registries import CONDA, PYPI, configured_address
from gpunode.common.step_errors import SourceUnavailable
from gpunode.node.install import archives, conda, download
from gpunode.node.install.installations import ensure
from gpunode.node.install.releases import Asset, Release, for_architecture
from gpunode.node.job.context import Command, Job
from gpunode.node.layout import Layout
from gpunode.node.system.explain import trial_run

SUPERVISOR = "supervisor==4.3.0"
ZSTANDARD = "zstandard==0.25.0"
_MODULES = {SUPERVISOR: "supervisor.supervisord", ZSTANDARD: "zstandard"}


def unpack_release(job: Job, asset: Asset, folder: Path, strip: int = 0) -> None:
    """Unpacks an archive as it arrives. `folder` gets nothing unless the checksum is right."""
    archive = asset.target
    # Beside the folder, since that may be on another disk than the download.
    place = folder.with_name(f".{folder.name}.{archive.parent.name}")
    quarantine = archives.Quarantine(place, strip)

    def zstandard() -> Path | None:
        needs_package = archive.suffix == ".zst" and not archives.has_zstd()
        return python_package(job, ZSTANDARD) if needs_package else None

    def consume(stream: IO[bytes]) -> None:
        quarantine.take(archive.name, stream, zstandard())

    try:
        download.fetch(job, asset.url, archive, asset.digest, consume=consume)
        job.note(f"unpacking {archive.name}")
        if quarantine.is_complete:
            quarantine.release(archive.name, folder)
        else:
            quarantine.discard()
            archives.unpack(archive, folder, strip, zstandard())
    finally:
        quarantine.discard()
    archive.unlink()
    files.remove_if_empty(archive.parent)


def caddy_folder(layout: Layout, settings: ToolSettings) -> Path:
    return layout.tools / f"caddy-{files.fingerprint(settings)}"


def caddy(job: Job, settings: ToolSettings) -> Path:
    folder, version = caddy_folder(job.layout, settings), settings["version"]

    def install() -> Path:
        try:
            name = f"caddy_{version}_linux_{for_architecture('amd64', 'arm64')}.tar.gz"
            release = Release(job, "caddyserver/caddy", f"v{version}", settings)
            unpack_release(job, release.asset(name, f"caddy_{version}_checksums.txt"), folder)
            binary = folder / "caddy"
        except SourceUnavailable as error:
            job.note(f"{error}; taking Caddy from {CONDA}")
            conda.create(job, folder, [f"caddy=={version}"])
            binary = folder / "bin" / "caddy"
        return binary

    return ensure(job, folder, install, lambda binary: trial_run(job, [binary, "version"]))


def uv(job: Job) -> Path:
    settings = job.context["tools"]["uv"]
    folder, version = job.layout.tools / f"uv-{files.fingerprint(settings)}", settings["version"]

    def install() -> Path:
        binary = folder / "bin" / "uv"
        try:
            name = f"uv-{for_architecture('x86_64', 'aarch64')}-unknown-linux-musl.tar.gz"
            asset = Release(job, "astral-sh/uv", version, settings).asset(name, f"{name}.sha256")
            unpack_release(job, asset, binary.parent, strip=1)
        except SourceUnavailable as error:
            job.note(f"{error}; taking uv from PyPI or {CONDA}")
            pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--target"]
            command: Command = [*pip, folder, f"uv=={version}"]
            if not importlib.util.find_spec("pip") or job.attempt(command).status:
                conda.create(job, folder, [f"uv=={version}"])
        return binary

    return ensure(job, folder, install, lambda binary: trial_run(job, [binary, "--version"]))


def uv_environment() -> dict[str, str]:
    """Returns the variables that make uv use the node's certificates and pip's index."""
    found = {
        "SSL_CERT_FILE": ssl.get_default_verify_paths().cafile,
        "UV_DEFAULT_INDEX": configured_address(PYPI),
    }
    return {name: value for name, value in found.items() if value}


def package_folder(layout: Layout, requirement: str) -> Path:
    return layout.tools / requirement.replace("==", "-")


def python_package(job: Job, requirement: str, in_doubt: bool = True) -> Path:
    """Installs a package, and returns the folder from which this Python can import it."""
    folder = package_folder(job.layout, requirement)

    def install() -> Path:
        env = {**uv_environment(), "UV_NO_CACHE": "1", "UV_PYTHON_DOWNLOADS": "never"}
        options = ["--python", sys.executable, "--target", str(folder), requirement]
        command: Command = [uv(job), "pip", "install", *options]
        job.run(command, f"could not install {requirement} from PyPI", env=env)
        return folder / requirement.partition("==")[0] / "__init__.py"

    def trial(main: Path) -> None:
        code = f"import sys; sys.path.insert(0, sys.argv[1]); import {_MODULES[requirement]}"
        job.run([sys.executable, "-I", "-c", code, folder], f"{requirement} does not run")

    ensure(job, folder, install, trial, in_doubt=in_doubt)
    return folder
