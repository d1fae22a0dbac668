"""Starts a step's run or joins the one under way, and follows it to its end."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from pathlib import Path

from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import RESTART, RunEvent, RunOutcome
from gpunode.node import steps
from gpunode.node.job import spawner
from gpunode.node.job.journal import JournalReader
from gpunode.node.job.records import (
    RunnerRequest,
    StepFiles,
    is_recorded,
    read_run,
    request_fingerprint,
)
from gpunode.node.system import locks, reach

Emit = Callable[[RunEvent], None]

CUT_OFF = "the run was cut off, as by a reboot or a full disk"
_BATCH = 500


def _with_todays_proxy(stored: StepFiles, step: StepRequest) -> StepRequest:
    """Returns the step with the proxy that the stack file names now.

    The state has a step as it last ran, but the base step runs whenever the proxy changes.
    """
    context = StepFiles(stored.layout, "base").read().get("context") or step["context"]
    mirror, todays = step["context"].get("mirror", {}).copy(), context.get("mirror", {})
    mirror.pop("proxy", None)
    mirror.pop("no_proxy", None)
    if proxy := todays.get("proxy"):
        mirror["proxy"] = proxy
    if exempt := todays.get("no_proxy"):
        mirror["no_proxy"] = exempt
    return {**step, "context": {**step["context"], "mirror": mirror}}


def check(stored: StepFiles, step: StepRequest) -> list[str]:
    """Returns how the node differs from what the step left there."""
    if stored.is_running():
        # A restart changes nothing, and the engine is down on purpose meanwhile.
        return [] if stored.last_run().get("action") == RESTART else ["a run is still under way"]
    todays = _with_todays_proxy(stored, step)
    job = stored.job(todays)
    reach.use_proxy(todays["context"]["mirror"])
    if not job.record:
        return ["it has not run on this machine"]
    if not is_recorded(step, job.record):
        return ["the node holds other settings"]
    drift = [job.mask(text) for text in steps.code_of(step["kind"]).check(job)]
    # As after a bad change was taken back: one more run clears the failure from `status`.
    failed = stored.last_change().get("outcome", {}).get("result") is None
    return drift or (["its last run did not succeed"] if failed else [])


def start_or_join(
    stored: StepFiles, step: StepRequest, action: str, run_id: str, emit: Emit
) -> Path:
    """Returns the folder of the run that does this work. The same id never starts a second one."""
    fingerprint = request_fingerprint(step)
    if action == "remove":
        step = _with_todays_proxy(stored, step)
    reach.use_proxy(step["context"].get("mirror", {}))  # the runner gets our environment
    for turn in itertools.count():
        if known := stored.find_run(run_id):
            return known
        if lock := locks.try_lock(stored.lock):
            with lock:
                folder = stored.new_run(run_id, action, fingerprint)
                request: RunnerRequest = {
                    "layout": stored.layout.to_json(),
                    "folder": str(folder),
                    "step": step,
                    "action": action,
                }
                spawner.start(request, lock.fileno())
            return folder
        if run := stored.run_under_way():
            if (run["action"], run["fingerprint"]) == (action, fingerprint):
                run_id = run["id"]
                continue
            if steps.code_of(step["kind"]).is_interruptible:
                stored.stop()
            if turn % 20 == 0:
                earlier = "a restart" if run["action"] == RESTART else "an earlier run"
                more = "" if RESTART in (action, run["action"]) else " with other settings"
                emit({"waiting": f"waiting for {earlier}{more} to end"})
        time.sleep(0.1)
    raise AssertionError("unreachable")


def follow(stored: StepFiles, folder: Path, start: int, emit: Emit) -> RunOutcome:
    """Sends the run's records from number `start` on, and returns its outcome."""
    reader, pause = JournalReader(folder, start), 0.005
    while True:
        running = stored.is_running() and stored.runs()[-1:] == [folder]
        records = reader.new_records()
        while batch := list(itertools.islice(records, _BATCH)):
            emit({"records": batch})
        if not running:
            outcome = read_run(folder).get("outcome")
            return outcome or {"error": f"{CUT_OFF}; run pulumi up again", "log": []}
        time.sleep(pause)
        pause = min(1.2 * pause, 0.1)  # most runs end at once, and a long one is in no hurry
