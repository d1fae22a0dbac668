"""Puts a stack's status into a table, sentences or JSON."""

import dataclasses
import re
from collections.abc import Iterator

from gpunode.common.protocol import EngineHealth, GpuHealth, LimitsReport
from gpunode.control.nodes.routing import Pool, Routing
from gpunode.control.nodes.status import BudgetLeft, Report, Status
from gpunode.control.watch import time_left
from gpunode.node.limits.clock import span

_TITLES = ("NODE", "STATUS", "STAGE", "SERVES", "VERSION", "RESTARTS", "FREE DISK", "FREE VRAM")
_ALWAYS = 4  # the further columns are left out while they are empty
_BUDGETS = {"hours_per_day": "today", "usd_per_month": "this month"}


def as_json(report: Report) -> dict[str, object]:
    rows = report.nodes.items()
    return {name: dataclasses.asdict(s) | {"limits": s.limits or {}} for name, s in rows}


def _restarts(engine: EngineHealth) -> str:
    return str(engine["restarts"]) + (f" ({engine['hangs']} hung)" if engine["hangs"] else "")


def _size(free: float, total: float) -> str:
    digits = 1 if free < 10 else 0
    return f"{free:,.{digits}f}/{total:,.0f} GiB"


def _vram(gpu: GpuHealth) -> str:
    free, total = gpu["free_mib"], gpu["total_mib"]
    return "shared" if free is None or total is None else _size(free / 1024, total / 1024)


def _row(name: str, entry: Status) -> list[str]:
    """Returns the node's cells. Each engine has a line in three of them."""
    served = list(dict.fromkeys([*entry.engines, *entry.urls]))
    lines = [
        [f"{what} {entry.urls.get(what, '')}".strip() for what in served],
        [engine["version"] or "?" for engine in entry.engines.values()],
        list(map(_restarts, entry.engines.values())),
        [_size(disk["free_bytes"] / 2**30, disk["total_bytes"] / 2**30) for disk in entry.disks],
        list(map(_vram, entry.gpus)),
    ]
    return [name, entry.status, entry.stage, *map("\n".join, lines)]


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Returns the titles and the rows."""
    rows = [_row(name, entry) for name, entry in report.nodes.items()]
    kept = [n for n in range(len(_TITLES)) if n < _ALWAYS or any(row[n] for row in rows)]
    return [_TITLES[n] for n in kept], [[row[n] for n in kept] for row in rows]


def _limits(told: LimitsReport) -> str:
    by = ", if gpunode watch runs" if told["enforced_by"] == "watch" else ""
    left = {name: seconds for name, seconds in told["left"].items() if name not in _BUDGETS}
    parts = [
        f"{time_left(left)}, then {told['then']}{by}" if left else None,
        f"in use by {told['busy']}" if told["busy"] else None,
        told["failure"],
    ]
    return "; ".join(filter(None, parts))


def _budget(budget: BudgetLeft) -> str:
    left = budget["left"].items()
    told = ", ".join(f"{name} leaves {span(s)} of running {_BUDGETS[name]}" for name, s in left)
    return budget["spent"] or told


def _news(entry: Status) -> Iterator[str]:
    """Yields what there is to say of a node, but for its limits and its budget."""
    if entry.parked:
        yield f"parked: {entry.parked}"
    elif entry.router and entry.router["doing"]:
        yield f"router: {entry.router['doing']}"
    if entry.warning:
        yield entry.warning
    if entry.status == "serving":
        yield f"it serves as before, but a change failed: {entry.stage}: {entry.failure}"
    elif entry.failure:
        yield f"{entry.stage}: {entry.failure}"


def _pool(pool: Pool) -> str:
    states = [node["state"] for node in pool["nodes"]]
    counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    wants = f"wants {pool['wanted']} of {pool['count']}"
    return f"{pool['group']}: load {pool['load']}, {wants} ({counts})"


def _router(routing: Routing) -> list[str]:
    if routing.problem:
        return [routing.problem]
    load = f"{routing.url}: {routing.running} running, {routing.held} held"
    return [load, *map(_pool, routing.pools)]


def remarks(report: Report) -> Iterator[str]:
    """Yields the paragraphs below the table."""
    if report.routing:
        yield "\n".join(f"router: {line}" for line in _router(report.routing))
    for name, entry in report.nodes.items():
        lines = []
        if entry.limits and (told := _limits(entry.limits)):
            lines.append(f"limits: {told}")
        if entry.budget and (told := _budget(entry.budget)) not in (entry.parked or ""):
            lines.append(f"budget: {told}")
        is_told = entry.limits and entry.failure == entry.limits["failure"]
        lines += _news(dataclasses.replace(entry, failure=None) if is_told else entry)
        if lines:
            yield "\n".join(f"{name}: {line}" for line in lines)


def _summary(entry: Status) -> str:
    engines = [
        f"{name} {engine['version'] or '?'}, restarts: {_restarts(engine)}"
        for name, engine in entry.engines.items()
    ]
    if entry.parked:
        return "; ".join(_news(entry))
    is_at_a_step = entry.status in ("working", "waiting")
    word = f"{entry.status} ({entry.stage})" if is_at_a_step else entry.status
    return "; ".join([word, *engines, *_news(entry)])


def summaries(report: Report) -> dict[str, str]:
    """Returns a line for each node and the router, without the figures that change all the time."""
    router = {"the router": "; ".join(_router(report.routing))} if report.routing else {}
    return {name: _summary(entry) for name, entry in report.nodes.items()} | router


def without_countdowns(text: str) -> str:
    return re.sub(r"\b(\d+ ?[dhms])+\b", "", text)
