"""Keeps a node's intervals on its own disk, and a copy on its volume. Both are a stored format."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from gpunode.common import files
from gpunode.common.params.volume import VolumeParams
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Interval
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import mount
from gpunode.node.layout import Layout
from gpunode.node.limits import intake
from gpunode.node.system import locks

FORMAT = 1

_MOST = 10_000  # by number and not by age, so that a wrong clock deletes none
_LARGEST_FILE = 16 << 20


def _read(path: Path) -> list[Interval]:
    try:
        # The volume's folder may be the engines' own, so the name may lead anywhere.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return []
            return [
                intake.checked(*row) for row in json.loads(file.read(_LARGEST_FILE))["intervals"]
            ]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _write(path: Path, intervals: list[Interval]) -> None:
    rows = [(one["start"], one["end"], one["running"], one["usd_per_hour"]) for one in intervals]
    files.write(path, json.dumps({"format": FORMAT, "intervals": rows}), 0o600)


class Ledger:
    """The watchdog and the operator's calls may all add to it at once."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._copying: threading.Thread | None = None

    @property
    def _name(self) -> str:
        """Names the stack, since a host or a kept volume may pass to another."""
        token = files.read_json(self._layout.owner_file).get("token")
        return f"intervals-{files.fingerprint(token)}.json"

    @property
    def path(self) -> Path:
        return self._layout.state / self._name

    def read(self) -> list[Interval]:
        return _read(self.path)

    def add(self, intervals: Iterable[Interval]) -> list[Interval]:
        """Merges the intervals into those that are stored, and returns them all."""
        with locks.holding(self._layout.state / "locks" / "intervals", lambda: None):
            whole = spending.merged([*self.read(), *intervals])[-_MOST:]
            if whole:
                _write(self.path, whole)
        return whole

    def _copy(self) -> None:
        with contextlib.suppress(OSError):
            if record := StepFiles(self._layout, "volume").last_success():
                folder = self._layout.models(cast(VolumeParams, record["params"]).get("models_dir"))
                copy = folder / f".gpunode-{self._name}"
                is_mounted = os.path.ismount(folder) or mount.find()
                if is_mounted and (whole := self.add(_read(copy))):
                    _write(copy, whole)

    def copy_soon(self) -> threading.Thread:
        """Merges the volume's copy both ways. It takes a thread, since a volume can hang."""
        if not (self._copying and self._copying.is_alive()):
            self._copying = threading.Thread(target=self._copy, daemon=True)
            self._copying.start()
        return self._copying
