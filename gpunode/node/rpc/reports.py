"""Reports to `gpunode status` and `gpunode logs`. Nothing here changes the node."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from gpunode.common.protocol import JournalRecord, LogEvent, StepState
from gpunode.node import services, steps
from gpunode.node.agents.agent_output import LogFile
from gpunode.node.job.journal import JournalReader
from gpunode.node.job.records import StepFiles
from gpunode.node.job.runs import CUT_OFF
from gpunode.node.layout import Layout
from gpunode.node.limits import service as watchdog
from gpunode.node.limits.folder import Folder


def step_states(layout: Layout) -> dict[str, StepState]:
    return {stored.name: _state(stored) for stored in StepFiles.all(layout) if stored.read()}


def _state(stored: StepFiles) -> StepState:
    running, run = stored.is_running(), stored.last_run()
    if running:
        return {
            "running": True,
            "failure": None,
            "started": run.get("started"),
            "drift": [],
            "warnings": [],
        }
    outcome = run.get("outcome")
    return {
        "running": False,
        "failure": CUT_OFF if outcome is None else outcome.get("error"),
        "started": run.get("started"),
        "drift": steps.status(stored),
        "warnings": steps.warnings(stored),
    }


def _matches(source: str, wanted: list[str]) -> bool:
    return not wanted or any(
        name in (source, *source.split(".", 1), *source.split(".", 2)) for name in wanted
    )


def stream_logs(
    layout: Layout, wanted: list[str], count: int, follow: bool, emit: Callable[[LogEvent], None]
) -> None:
    """Sends the last `count` lines of each step and service, then new ones if `follow` is set."""
    manager = services.manager(layout)
    readers: dict[Path, JournalReader] = {}
    log_files: dict[Path, LogFile] = {}
    marks: dict[str, str | None] = {}
    limit: int | None = count
    while True:
        for stored in StepFiles.all(layout):
            if _matches(stored.name, wanted):
                records: deque[JournalRecord] = deque(maxlen=limit)
                for run in stored.runs():
                    fresh = readers.setdefault(run, JournalReader(run)).new_records()
                    records.extend(r for r in fresh if r["stream"] != "progress" or not limit)
                emit({"source": stored.name, "records": list(records)})
                for path in steps.log_files(stored):
                    lines = log_files.setdefault(path, LogFile(path)).new_lines()[-(limit or 0) :]
                    source = f"{stored.name}.{path.name}"
                    emit({"source": source, "records": [{"text": text} for text in lines]})
        logs = {name: functools.partial(manager.log, name) for name in manager.names()}
        if (limits := Folder(layout)).settings.exists():
            logs["limits"] = functools.partial(watchdog.log, limits)
        for name, read in logs.items():
            if _matches(f"service.{name}", wanted):
                lines, marks[name] = read(marks.get(name), limit or 10_000)
                emit({"source": f"service.{name}", "records": [{"text": t} for t in lines]})
        if not follow:
            return
        limit = None
        time.sleep(0.5)
