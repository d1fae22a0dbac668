"""The three kinds of log on a node: a step's journals, systemd's journal, and a plain file."""

from __future__ import annotations

import abc
import bisect
import contextlib
import json
import os
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from gpunode.common.protocol import LogLine
from gpunode.node.job.journal import JournalReader
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.logs import times

_MOST_BYTES = 1 << 20  # of a plain file, at one reading
_JOURNAL_SECONDS = 60


class Source(abc.ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.position = ""  # after the last line that was read; set it to go on from there

    def _line(self, moment: float, text: str, is_exact: bool = True) -> LogLine:
        return {"source": self.name, "time": moment, "is_exact": is_exact, "text": text}

    @abc.abstractmethod
    def read(self, limit: int) -> list[LogLine]:
        """Returns the last `limit` lines after `position`, and moves that on."""


class StepLog(Source):
    def __init__(self, stored: StepFiles) -> None:
        super().__init__(stored.name)
        self._stored = stored
        self._readers: dict[Path, JournalReader] = {}

    def read(self, limit: int) -> list[LogLine]:
        is_live, lines = bool(self.position), deque[LogLine](maxlen=limit)
        last_run, _, start = self.position.partition(" ")
        runs = self._stored.runs()
        names = [run.name for run in runs]
        for run in runs[names.index(last_run) if last_run in names else 0 :]:
            first = int(start) if run.name == last_run else 0
            for record in self._readers.setdefault(run, JournalReader(run, first)).new_records():
                self.position = f"{run.name} {record['n'] + 1}"
                if is_live or record["stream"] != "progress":
                    lines.append(self._line(record["time"], record["text"]))
        return list(lines)


class SystemdLog(Source):
    def __init__(self, service: str) -> None:
        super().__init__(f"service.{service}")
        # By identifier: journald cannot tell the unit of a process that ends at once.
        self._command = ["journalctl", "-q", "--all", "-o", "json", "-t", f"gpunode-{service}"]

    def read(self, limit: int) -> list[LogLine]:
        where = f"--after-cursor={self.position}" if self.position else f"-n{limit}"
        try:
            done = subprocess.run(
                [*self._command, where], capture_output=True, timeout=_JOURNAL_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return []
        lines = []
        for entry in map(json.loads, done.stdout.splitlines()[-limit:]):
            self.position, text = entry["__CURSOR"], entry.get("MESSAGE") or ""
            if isinstance(text, list):  # as journalctl writes a text with control characters
                text = bytes(text).decode(errors="replace")
            moment = int(entry["__REALTIME_TIMESTAMP"]) / 1e6
            lines += [self._line(moment, part) for part in text.splitlines() or [""]]
        return lines


class FileLog(Source):
    """Gives each line the time of the first known write that the file had once it held the line."""

    def __init__(self, name: str, path: Path, index: Path | None = None) -> None:
        super().__init__(name)
        self._path, self._index = path, index
        self._looked = float("-inf")

    def read(self, limit: int) -> list[LogLine]:
        is_prompt = time.monotonic() - self._looked < times.PROMPT_SECONDS
        self._looked = time.monotonic()
        # An agent owns its folder, and must not make root read another file, or wait on a pipe.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError), os.fdopen(os.open(self._path, flags), "rb") as file:
            now = times.Growth.of(os.fstat(file.fileno()), is_prompt)
            inode, _, end = self.position.partition(" ")
            start = int(end) if inode == str(now.inode) and int(end) <= now.end else 0
            if start < now.end - _MOST_BYTES:
                file.seek(now.end - _MOST_BYTES)
                start = now.end - _MOST_BYTES + len(file.readline(_MOST_BYTES))
            file.seek(start)
            data = file.read(now.end - start)
            data = data[: data.rfind(b"\n") + 1]
            self.position = f"{now.inode} {start + len(data)}"
            return list(deque(self._timed(data, start, now), limit)) if data else []
        return []

    def _timed(self, data: bytes, offset: int, now: times.Growth) -> Iterator[LogLine]:
        known = times.read(self._index) if self._index and not now.is_prompt else []
        growths = [*(growth for growth in known if growth.precedes(now)), now]
        ends = [growth.end for growth in growths]
        for raw in data.split(b"\n")[:-1]:
            offset += len(raw) + 1
            growth = growths[bisect.bisect_left(ends, offset)]
            # Of a progress bar, only its last state is left on a screen.
            text = raw.decode(errors="replace").rstrip("\r").rpartition("\r")[2]
            yield self._line(growth.time, text, growth.is_prompt or growth.end == offset)


def of_services(layout: Layout) -> dict[str, Source]:
    """Returns the log of each service and of the watchdog, by that one's name."""
    return {
        name: SystemdLog(name)
        if layout.kind == "systemd"
        else FileLog(f"service.{name}", path, times.index_of(layout, name))
        for name, path in times.plain_files(layout).items()
    }
