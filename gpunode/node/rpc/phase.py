"""Tells a refresh whether a node is parked or just waking, when its services are down by right."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from gpunode.common.protocol import NodePhase
from gpunode.node import services
from gpunode.node.layout import Layout
from gpunode.node.limits import parking
from gpunode.node.limits.clock import Moment
from gpunode.node.limits.folder import Folder

_SERVICES_SECONDS, _ENGINES_SECONDS = 30, 1800  # how long they may take to come up


def _written(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def is_loading(layout: Layout) -> bool:
    """Says whether an engine has not answered yet since the boot or the resume."""
    now, manager = time.time(), services.manager(layout)
    woken = max(now - Moment.now().age, _written(parking.woken_file(layout)))
    if not (engines := [name for name in manager.names() if name.startswith("engine.")]):
        return now - woken < _SERVICES_SECONDS
    is_silent = any(_written(manager.folder(name) / "answered.json") < woken for name in engines)
    return is_silent and now - woken < _ENGINES_SECONDS


def of(layout: Layout) -> NodePhase:
    """Only a node that a router wakes is ever `waking`. For any other, `up` sees to the engines."""
    if parking.is_parked(layout):
        return "parked"
    is_scaled = Folder(layout).read_settings().get("is_scaled", False)
    return "waking" if is_scaled and is_loading(layout) else "running"
