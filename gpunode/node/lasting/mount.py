"""Tells what the start script has found out about the mount. Other machines have no such script."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from gpunode.common import files
from gpunode.common.step_errors import StepError

# On the disk, and for root alone. The start script and these modules share it.
FOLDER = Path("/var/lib/gpunode-start")
KEY = FOLDER / "key"
SETTINGS = FOLDER / "settings.json"
SIGNED = FOLDER / "signed"  # the script that signs a file for the mount, and checks one from there
CODE = FOLDER / "code.zip"


class Mount(NamedTuple):
    path: Path
    node_folder: Path  # for what the node's next machine gets too
    machine_folder: Path
    is_private: bool  # whether it keeps owners and modes, and enforces them
    disk: str


def find() -> Mount | None:
    if not os.access(SETTINGS, os.R_OK):
        return None
    found = files.read_json(SETTINGS)
    path, node, machine = (Path(found[name]) for name in ("path", "node", "machine"))
    return Mount(path, node, machine, found["is_private"], found["disk"])


def disk() -> str:
    """Returns a name that changes with each wipe. It is empty where the disk lasts."""
    return found.disk if (found := find()) else ""


def is_open_at(path: Path) -> bool:
    """Says whether every user could read and write a file at this path, whatever its mode."""
    if not (found := find()) or found.is_private:
        return False
    return Path(os.path.realpath(path)).is_relative_to(found.path)


def expect_private(path: Path) -> None:
    """Refuses to put a file that is for one user where all could read it."""
    if is_open_at(path):
        raise StepError(
            f"every user could read {path}, since the volume keeps no modes; write a relative path"
        )
