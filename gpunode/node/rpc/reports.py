"""Tells `gpunode status` how each step stands. Nothing here changes the node."""

from __future__ import annotations

from gpunode.common.protocol import RESTART, StepState
from gpunode.node import steps
from gpunode.node.job.records import StepFiles
from gpunode.node.job.runs import CUT_OFF
from gpunode.node.layout import Layout


def step_states(layout: Layout) -> dict[str, StepState]:
    return {stored.name: _state(stored) for stored in StepFiles.all(layout) if stored.read()}


def _state(stored: StepFiles) -> StepState:
    running, run = stored.is_running(), stored.last_change()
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
        "warnings": [*steps.warnings(stored), *_failed_since(stored)],
    }


def _failed_since(stored: StepFiles) -> list[str]:
    """Tells of a restart that has failed, since the engine may answer its probe all the same."""
    run = stored.last_run()
    error = run.get("outcome", {}).get("error") if run.get("action") == RESTART else None
    return [f"the last restart of {stored.name} failed: {error}"] if error else []
