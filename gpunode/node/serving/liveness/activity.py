"""Reads from /proc what a service's processes are doing."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

PROCESSES = Path("/proc")
_ESTABLISHED = "01"


class Process(NamedTuple):
    state: str
    parent: int
    seconds: float  # of processor time, with that of its ended children
    faults: int  # pages that had to be read from a disk
    started: int


def _read(path: Path) -> Process | None:
    try:
        fields = path.read_bytes().rpartition(b")")[2].split()
        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return Process(fields[0].decode(), int(fields[1]), seconds, int(fields[9]), int(fields[19]))
    except (OSError, IndexError):
        return None


def family(roots: list[int]) -> dict[int, Process]:
    """Returns the processes `roots` and all their descendants, by pid."""
    read = {int(path.name): _read(path / "stat") for path in PROCESSES.glob("[0-9]*")}
    living = {pid: process for pid, process in read.items() if process}
    found: dict[int, Process] = {}
    new = living.keys() & roots
    while new:
        found |= {pid: living[pid] for pid in new}
        new = {pid for pid, process in living.items() if process.parent in new} - found.keys()
    return found


def waits_its_turn(pid: int) -> bool:
    """Says whether a thread waits for a disk or a processor, which counts as working."""
    with contextlib.suppress(OSError):
        threads = [_read(path / "stat") for path in (PROCESSES / str(pid) / "task").iterdir()]
        return any(thread.state in "DR" for thread in threads if thread)
    return False


def connections_to(ports: list[int]) -> int:
    wanted = {f"{port:04X}" for port in ports}
    rows = map(str.split, (PROCESSES / "net/tcp").read_text().splitlines()[1:])
    return sum(row[2].rpartition(":")[2] in wanted and row[3] == _ESTABLISHED for row in rows)
