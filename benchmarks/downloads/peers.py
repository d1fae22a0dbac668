"""The programs that people download models with."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.lab import expect
from tests.support import assets

_HF = "huggingface_hub==2.8.0"

Download = Callable[[Path], None]  # fills the folder


def _run(*command: str | Path, folder: Path, **variables: str) -> str:
    """No settings or proxy of the user's reach the program."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    return str(assets.run(*command, cwd=folder, env=environment))


def aria2c(url: str, name: str, sha256: str) -> Download:
    with assets.alone("apt"):
        if not shutil.which("aria2c"):
            assets.run("apt-get", "-qq", "install", "--no-install-recommends", "aria2")

    def download(folder: Path) -> None:
        # Without -s8 it would stop at five connections.
        options = ("-q", "-x8", "-s8", f"--checksum=sha-256={sha256}")
        _run("aria2c", *options, "-o", name, url, folder=folder)

    return download


def curl(url: str, name: str, sha256: str) -> Download:
    def download(folder: Path) -> None:
        _run("curl", "-fsSL", "-o", name, url, folder=folder)
        expect(_run("sha256sum", name, folder=folder).startswith(sha256), "curl got another file")

    return download


def hf(hub: str, repository: str) -> Download:
    installed: Path = assets.makers_client(_HF)
    subprocess.run([installed / "bin/python", "-m", "compileall", "-qq", installed], check=False)
    off = ("TELEMETRY", "UPDATE_CHECK", "PROGRESS_BARS")
    settings = {f"HF_HUB_DISABLE_{name}": "1" for name in off} | {"HF_ENDPOINT": hub}

    def download(folder: Path) -> None:
        command = (installed / "bin/hf", "download", repository, "--local-dir", folder)
        _run(*command, folder=folder, **settings)

    return download
