"""Notes when each plain log file grows, since supervisor writes its lines without a time.

A pipe that added the time would stand between each service and its manager. So the times are kept
beside the file instead, by the liveness monitor, as one line for each growth that it has seen.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from gpunode.common import files
from gpunode.node import services
from gpunode.node.layout import Layout
from gpunode.node.limits.folder import Folder

WATCHDOG = "limits"
PROMPT_SECONDS = 2  # a growth that is seen within this time gives each of its lines a time
_PAUSE = 0.5
_MOST_BYTES = 512 << 10


class Growth(NamedTuple):
    inode: int
    end: int  # the file's size
    time: float  # of the write that gave it this size
    is_prompt: bool  # else the lines before the last may be much older

    @classmethod
    def of(cls, status: os.stat_result, is_prompt: bool) -> Growth:
        return cls(status.st_ino, status.st_size, status.st_mtime, is_prompt)

    def precedes(self, later: Growth) -> bool:
        """Says whether both are of one file, which has been neither rotated nor emptied."""
        return self.inode == later.inode and self.end <= later.end


def plain_files(layout: Layout) -> dict[str, Path]:
    """Returns the log file of each service on a node without systemd."""
    manager, watchdog = services.manager(layout), Folder(layout)
    found = {name: manager.folder(name) / "log" for name in manager.names()}
    return found | ({WATCHDOG: watchdog.log} if watchdog.settings.exists() else {})


def index_of(layout: Layout, service: str) -> Path:
    return layout.services / "liveness" / f"{service}.times"


def read(index: Path) -> list[Growth]:
    found = []
    with contextlib.suppress(OSError):
        for line in index.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # torn by a power cut
                inode, end, moment, is_prompt = line.split()
                found.append(Growth(int(inode), int(end), float(moment), is_prompt == b"1"))
    return found


class Recorder:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last: dict[str, Growth | None] = {}
        self._looked = float("-inf")

    def look(self) -> None:
        is_prompt = time.monotonic() - self._looked < PROMPT_SECONDS
        self._looked = time.monotonic()
        for name, path in plain_files(self._layout).items():
            with contextlib.suppress(OSError):  # a service may go, and a disk may be full
                self._note(name, Growth.of(path.stat(), is_prompt))

    def _note(self, name: str, now: Growth) -> None:
        index = index_of(self._layout, name)
        if name not in self._last:
            self._last[name] = next(reversed(read(index)), None)
        last = self._last[name]
        goes_on = last is not None and last.precedes(now)
        if last and goes_on and last.end == now.end:
            return
        with index.open("a" if goes_on else "w") as file:
            file.write(f"{now.inode} {now.end} {now.time:.3f} {now.is_prompt:d}\n")
            is_long = file.tell() > _MOST_BYTES
        self._last[name] = now
        if is_long:
            lines = index.read_text().splitlines(keepends=True)
            first, *rest = lines[len(lines) // 2 :]
            # All older lines now fall to the first growth that is kept.
            files.write(index, "".join([first.replace(" 1\n", " 0\n"), *rest]))


def record_in_the_background(layout: Layout) -> None:
    def record() -> None:
        recorder = Recorder(layout)
        while True:
            recorder.look()
            time.sleep(_PAUSE)

    if layout.kind != "systemd":  # its journal has the times
        threading.Thread(target=record, daemon=True).start()
