"""The node's code for each kind of step: a module of that name, which ends with its `CODE`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.step import StepRecord, StepRequest
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job, Sink
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.system import locks


def code_of(kind: str) -> StepCode:
    code: StepCode = importlib.import_module(f"{__name__}.{kind}").CODE
    return code


def status(stored: StepFiles) -> list[str]:
    """Returns the drift that `gpunode status` shows for a step.

    Most kinds show none. The user's own checks may need secrets, and say nothing of readiness.
    """
    record = stored.last_success()
    check = code_of(record["kind"]).status if record else None
    return check(stored.job(stored.recorded_request())) if check else []


def warnings(stored: StepFiles) -> list[str]:
    record = stored.last_success()
    find = code_of(record["kind"]).warnings if record else None
    return find(stored.job(stored.recorded_request())) if find else []


def log_files(stored: StepFiles) -> list[Path]:
    """Returns the files that `gpunode logs` shows beside the step's own output."""
    record = stored.read()
    paths = code_of(record["kind"]).log_files if record else None
    return paths(stored.job(stored.recorded_request())) if paths else []


def remove(stored: StepFiles, step: StepRequest, job: Job) -> None:
    code = code_of(step["kind"])
    if code.is_foundation:
        _sweep(stored.layout, job.sink, lambda record: record["kind"] != step["kind"])
    code.remove(job)


def _sweep(layout: Layout, sink: Sink, pick: Callable[[StepRecord], bool]) -> None:
    """Removes steps that the stack's state does not know: those of a failed or killed `up`."""
    doomed = [s for s in reversed(StepFiles.all(layout)) if not s.read() or pick(s.read())]
    for stored in doomed:
        with locks.holding(stored.lock, stored.stop):
            pass
    for stored in doomed:
        if stored.read():
            step = stored.recorded_request()
            step["context"]["planned"] = {}  # no step stays that could inherit its work
            remove(stored, step, stored.job(step, sink))
        files.remove(stored.folder)


def release(layout: Layout, node: str) -> list[str]:
    """Leaves the host as it was before `node`, but for the models. Returns any warnings."""
    warnings: list[str] = []

    def sink(stream: str, text: str) -> None:
        if stream == "warning":
            warnings.append(text)

    _sweep(layout, sink, lambda record: record["node"] == node)
    if not StepFiles.all(layout):
        files.remove(layout.root)
        files.remove_if_empty(layout.default_models, layout.default_models.parent)
    return warnings
