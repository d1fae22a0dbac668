"""Keeps an engine's installation on the node's volume, so that the next machine has it too.

The node's own disk then holds only a link in its place. An installation that is on the own disk
already stays there.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from gpunode.common import files
from gpunode.common.params.volume import VolumeContext, VolumeParams
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import mount
from gpunode.node.system import nvidia_smi

_FOLDER = ".gpunode-programs"
PYTHONS = "python"  # the folder, beside the installations, of the Pythons that they need


def _bytes_in(folders: Iterable[Path]) -> int:
    total = 0
    for parent, inner, names in (level for folder in folders for level in os.walk(folder)):
        inner[:] = [name for name in inner if name != _FOLDER and not name.endswith("-cache")]
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a download has just got its name
                total += Path(parent, name).lstat().st_blocks * 512
    return total


class Volume:
    """The mounted volume, as one engine sees it."""

    def __init__(self, job: Job, root: Path, context: VolumeContext | None, engine: str) -> None:
        """Without a `context` it is all that outlasts a stop, and so was sized for the engines."""
        self._job, self._root, self._context = job, root, context
        self.programs = root / engine / _FOLDER

    @classmethod
    def find(cls, job: Job, engine: str) -> Volume | None:
        if mount.find():
            return cls(job, job.layout.default_models, None, engine)
        if not (record := StepFiles(job.layout, "volume").last_success()):
            return None
        root = job.layout.models(cast(VolumeParams, record["params"]).get("models_dir"))
        context = cast(VolumeContext, record["context"])
        return cls(job, root, context, engine) if os.path.ismount(root.resolve()) else None

    def place_for(self, name: str) -> Path:
        """Returns a folder that only machines share which would get the same files."""
        gpus = nvidia_smi.query(self._job.context["nvidia_smi"])["gpus"]
        cuda = sorted({(gpu["compute_capability"], gpu["driver"].split(".")[0]) for gpu in gpus})
        system = [platform.machine(), platform.libc_ver(), sys.version_info[:2]]
        # An environment holds its own path, so it cannot follow the volume to another folder.
        return self.programs / f"{name}-{files.fingerprint([str(self._root), system, cuda])}"

    def has_room(self) -> bool:
        """Says whether the models still fit beside two versions of the engines, as in an upgrade.

        The volume was sized for the models, so they come first. Of unknown size, they get it all.
        """
        if self._context is None:
            return True
        sizes: list[float] | None = self._context.get("models_and_software_gb")
        if not sizes:
            return False
        held = _bytes_in(self._root / name for name in self._job.context["engines"])
        free = shutil.disk_usage(self._root).free  # second, since a download may be using it up
        return free >= max(sizes[0] * 1e9 - held, 0) + 2 * sizes[1] * 1e9

    def prune(self, in_use: Path) -> None:
        if in_use.parent != self.programs:
            files.remove(self.programs)
        for other in files.children(self.programs):
            if other != in_use and other.name != PYTHONS:
                files.remove(other)
