"""Keeps track of which step answers for which work on the node, so that a rename loses nothing.

To Pulumi a renamed step is one that leaves and one that comes. The node recognises the new step by
its outline, and hands the old one's work over to it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Literal, TypedDict, cast

from gpunode.common import files, outlines
from gpunode.common.params.agent import AgentContext, AgentParams
from gpunode.common.params.custom import CustomParams
from gpunode.common.params.step import Outline, StepRequest
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout

FORMAT = 1

_Mark = Literal["work", "program", "remove"]  # the parts of an outline that steps are matched by


class Entry(Outline, total=False):
    """Describes work that was done, with the outline of the step that did it."""

    step: str  # the name of the one that answers for it now
    action: str  # for a user's step: a fingerprint of what ran
    acted: bool  # for a user's step: it changed something, so its `remove` is due
    disk: str  # for a user's step whose work each stop wipes: the one that it ran on
    names: list[str]  # for an agent: those under which its data folder may lie


class _FirstReleaseMemory(TypedDict, total=False):
    action: str
    acted: bool


def entry_for(outline: Outline) -> Entry:
    return cast(Entry, outline.copy())  # an entry's own keys are all optional


def planned(job: Job) -> dict[str, Outline]:
    """Returns the outlines of the stack file's steps. There are none if the whole node goes."""
    return job.context.get("planned", {})


def has_succeeded(layout: Layout, step: str) -> bool:
    return bool(StepFiles(layout, step).last_success())


def announce(layout: Layout, heir: str, step: StepRequest) -> None:
    """Gives a step that has not run a record, so that it is removed even if it never does."""
    if not (stored := StepFiles(layout, heir)).read():
        stored.save(step)


def _from_records(layout: Layout) -> Iterator[Entry]:
    """Reads the entries from the steps' records, where release 0.1.0 kept them."""
    for stored in StepFiles.all(layout):
        record = stored.read()
        memory = cast(_FirstReleaseMemory, record.get("memory", {}))
        if record.get("kind") == "agent":
            params = cast(AgentParams, record["params"])
            outline = outlines.of_agent_step(params, cast(AgentContext, record["context"]))
            yield entry_for(outline) | {"step": stored.name, "names": [params["name"]]}
        elif record.get("kind") == "custom" and (action := memory.get("action")):
            outline = outlines.of_custom_step(cast(CustomParams, record["params"]))
            done: Entry = {"step": stored.name, "action": action, "acted": memory["acted"]}
            yield entry_for(outline) | done


def _by_mark(plan: dict[str, Outline], key: _Mark) -> dict[str | None, list[str]]:
    """Groups the planned steps whose outlines agree in that part."""
    found: dict[str | None, list[str]] = {}
    for name, outline in plan.items():
        if mark := outline.get(key):
            found.setdefault(mark, []).append(name)
    return found


def _follow_renames(job: Job, entries: list[Entry]) -> None:
    plan = planned(job)

    def give(entry: Entry, heir: str) -> None:
        if not StepFiles(job.layout, heir).read():
            announce(job.layout, heir, StepFiles(job.layout, entry["step"]).recorded_request())
        entry["step"] = heir

    key: _Mark
    for key in ("work", "program"):  # an exact match comes first
        sharing = _by_mark(plan, key)
        for entry in entries:
            names, is_agent = sharing.get(entry.get(key), []), bool(entry.get("names"))
            # An agent that stays keeps its data, however it was edited.
            if not names or entry["step"] in (plan if is_agent else names):
                continue
            busy = {e["step"] for e in entries if is_agent or e.get(key) == entry.get(key)}
            if free := [name for name in names if name not in busy]:
                give(entry, free[0])
    sharing = _by_mark(plan, "remove")
    for entry in [e for e in entries if e.get("acted") and e["step"] not in plan]:
        if names := sharing.get(entry.get("remove"), []):
            entry["acted"] = False
            entries.append({"step": entry["step"], "remove": entry["remove"], "acted": True})
            idle = [n for n in names if not any(e["step"] == n and e["acted"] for e in entries)]
            give(entries[-1], (idle or names)[0])


@contextlib.contextmanager
def _entries(job: Job) -> Iterator[list[Entry]]:
    """Yields all entries, with renames followed, and then stores them.

    One write hands all over, so that no kill leaves work with two steps or with none.
    """
    path = job.layout.state / "handover.json"
    with job.exclusively("handover"):
        stored = files.read_json(path)
        entries: list[Entry] = stored["entries"] if stored else [*_from_records(job.layout)]
        _follow_renames(job, entries)
        yield entries
        # Without indentation, which makes Python's encoder several times slower.
        files.write(path, json.dumps({"format": FORMAT, "entries": entries}), 0o600)


def own(job: Job) -> list[Entry]:
    """Returns the work that this step answers for."""
    with _entries(job) as entries:
        return [entry for entry in entries if entry["step"] == job.name]


def own_at_last(job: Job, key: _Mark, value: str | None) -> list[Entry]:
    """Returns the work that a leaving step must undo.

    The step first takes back what it gave to a rename that failed and was then given up.
    """
    with _entries(job) as entries:
        for entry in entries if value and has_succeeded(job.layout, job.name) else ():
            is_orphan = entry["step"] not in planned(job)
            if (
                entry.get(key) == value
                and is_orphan
                and not has_succeeded(job.layout, entry["step"])
            ):
                entry["step"] = job.name
        return [entry for entry in entries if entry["step"] == job.name]


def agents_with_data(job: Job) -> set[str]:
    """Returns the names of the agents whose data folders belong to other steps than this."""
    with _entries(job) as entries:
        return {name for e in entries if e["step"] != job.name for name in e.get("names", ())}


def settle(job: Job, entry: Entry | None) -> None:
    """Makes the step answer for just this entry from now on, or for nothing."""
    with _entries(job) as entries:
        entries[:] = [other for other in entries if other["step"] != job.name]
        if entry:
            entries.append({**entry, "step": job.name})
