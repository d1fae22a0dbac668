"""Makes Python environments with uv, from the node's own Python or from one that uv fetches."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gpunode.common import files, urls
from gpunode.node.install import tools
from gpunode.node.job.context import Job, output_of

FETCHED_PYTHON = "3.12"


def own_python_fits(job: Job, oldest: tuple[int, int], newest: tuple[int, int]) -> bool:
    """Says whether the Python that runs this has such a version, and a service may run it."""
    is_readable = all(parent.stat().st_mode & 0o001 for parent in Path(sys.executable).parents)
    return oldest <= sys.version_info[:2] <= newest and (is_readable or not job.layout.privileged)


def variables(job: Job, python: str, pythons: Path | None = None) -> dict[str, str]:
    """Returns uv's settings for `python`, which is a path or `FETCHED_PYTHON`.

    `pythons` is another folder than the usual one for those that it fetches.
    """
    mirror = f"{job.context['github']}/astral-sh/python-build-standalone/releases/download"
    return {
        **tools.uv_environment(),
        "UV_PYTHON_INSTALL_DIR": str(pythons or job.layout.tools / "python"),
        "UV_PYTHON_INSTALL_MIRROR": os.environ.get("UV_PYTHON_INSTALL_MIRROR", urls.real(mirror)),
        "UV_PYTHON_PREFERENCE": "only-managed" if python == FETCHED_PYTHON else "only-system",
        "UV_HTTP_TIMEOUT": "600",
    }


def drop_broken_pythons(job: Job, pythons: Path | None = None) -> None:
    """Deletes each Python of uv's that does not run, since uv never checks one again.

    The caller holds the lock `uv-cache`.
    """
    for python in (pythons or job.layout.tools / "python").glob("*/bin/python3"):
        if output_of(python, "-I", "-c", "import ssl; ssl.SSLContext", timeout=300).status:
            files.remove(python.parents[1])
