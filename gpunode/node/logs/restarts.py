"""Counts how often a service has been restarted since gpunode, or a boot, last started it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from gpunode.common import files
from gpunode.node.job.context import output_of
from gpunode.node.logs import sources
from gpunode.node.services import Manager

_MONITOR = "liveness"
_MOST_LINES = 10_000
_SUPERVISORS_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),(\d{3}) \w+ (.*)")


def _set_up(manager: Manager, name: str) -> float:
    """Returns when a step last started the service."""
    stamp = files.stamp(manager.folder(name) / "started")
    return stamp[1] / 1e9 if stamp else 0


def _by_systemd(manager: Manager, name: str) -> int:
    unit = manager.definition(name).name
    said = "".join(output_of("systemctl", "show", "--value", "-p", "NRestarts", unit).tail)
    return int(said) if said.isdigit() else 0


def _by_supervisor(manager: Manager, name: str) -> int:
    """Reads supervisord's own log, since it keeps no count."""
    starts, set_up = 0, _set_up(manager, name)
    for file in ("supervisord.log.1", "supervisord.log"):
        for line in files.last_lines(manager.layout.services / file, None, _MOST_LINES)[0]:
            if not (match := _SUPERVISORS_LINE.match(line)):
                continue
            if match[3].startswith(("supervisord started", f"stopped: {name} ")):
                starts = 0
            elif match[3].startswith(f"spawned: '{name}' "):
                # Stopping a service between two of its tries leaves no line.
                seconds = time.mktime(time.strptime(match[1], "%Y-%m-%d %H:%M:%S"))
                starts = 1 if seconds + int(match[2]) / 1000 <= set_up else starts + 1
    return max(starts - 1, 0)


def count(manager: Manager, name: str) -> int:
    """Returns how often the service has ended or was killed, and its manager started it again."""
    return (_by_systemd if manager.layout.kind == "systemd" else _by_supervisor)(manager, name)


def _running_since(pid: int | None) -> float:
    with contextlib.suppress(OSError):
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age
    return 0


def hangs(manager: Manager, name: str) -> int:
    """Returns how often the liveness monitor has killed it. Both start anew after a parking."""
    log = sources.of_services(manager.layout).get(_MONITOR)
    since = max(_set_up(manager, name), _running_since(manager.pid(_MONITOR)))
    lines = log.read(_MOST_LINES) if log else []
    return sum(n["time"] >= since and n["text"].startswith(f"restarting {name}: ") for n in lines)
