"""Merges the node's logs into one timeline, for `gpunode logs`. Nothing here changes the node."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Iterator

from gpunode.common.protocol import LogEvent, LogLine, LogsArgs
from gpunode.node import steps
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.logs import sources

_PAUSE = 0.5
_MOST_NEW = 10_000  # lines of one source between two looks


def _matches(source: str, wanted: list[str]) -> bool:
    return not wanted or any(
        name in (source, *source.split(".", 1), *source.split(".", 2)) for name in wanted
    )


def _sources(layout: Layout, wanted: list[str]) -> Iterator[sources.Source]:
    for stored in StepFiles.all(layout):
        if _matches(stored.name, wanted):
            yield sources.StepLog(stored)
            for path in steps.log_files(stored):
                yield sources.FileLog(f"{stored.name}.{path.name}", path)
    yield from (s for s in sources.of_services(layout).values() if _matches(s.name, wanted))


def stream(layout: Layout, args: LogsArgs, emit: Callable[[LogEvent], None]) -> None:
    """Sends the last lines of each step and service, and then new ones if `follow` is set."""
    emit({"now": time.time(), "records": [], "positions": {}})
    known: dict[str, sources.Source] = {}
    is_first = True
    while True:
        batches: list[list[LogLine]] = []
        for found in _sources(layout, args["wanted"]):
            found.position = args["positions"].get(found.name, "")
            source = known.setdefault(found.name, found)
            is_backlog = is_first and not source.position
            batches.append(source.read(args["count"] if is_backlog else _MOST_NEW))
        # Unlike a sort, a merge keeps each source's order even if the clock was set back.
        lines = list(heapq.merge(*batches, key=lambda line: line["time"]))
        if lines or is_first:
            positions = {name: source.position for name, source in known.items()}
            emit({"now": time.time(), "records": lines, "positions": positions})
        if not args["follow"]:
            return
        is_first = False
        time.sleep(_PAUSE)
