"""What a node remembers of each step: its last good state, and its last few runs."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, cast

from gpunode.common import files, listings
from gpunode.common.host import LayoutRecord
from gpunode.common.params.step import StepRecord, StepRequest
from gpunode.common.protocol import RESTART, RESUMED, RunOutcome
from gpunode.node.job import exposed_records
from gpunode.node.job.context import AnyJob, Job, Sink, discard
from gpunode.node.layout import Layout
from gpunode.node.system import locks

FORMAT = 1
_UNCHANGING = (RESTART, RESUMED)
_RUNS_KEPT = 3


class Run(TypedDict, total=False):
    """Describes one run of a step. It is empty for a step that has had none."""

    id: str
    action: str
    fingerprint: str
    started: float
    pid: int  # once the runner is up
    outcome: RunOutcome  # once it has ended; a run that was cut off never gets one


class RunnerRequest(TypedDict):
    """Tells a runner what to do, and where its run is recorded."""

    layout: LayoutRecord
    folder: str  # of the run
    step: StepRequest
    action: str


def request_fingerprint(step: StepRequest) -> str:
    """Returns the fingerprint of all that is a reason to run the step again.

    A URL's fresh signature or new password leads to the same files, and so does not count. Nor do
    a router's credentials, which are sent once and are not in the state.
    """
    secrets = step["secrets"].copy()
    secrets.pop("urls", None)
    secrets.pop("cloud_keys", None)
    return files.fingerprint([step["kind"], step["revision"], step["params"], secrets])


def is_recorded(step: StepRequest, record: StepRecord) -> bool:
    """Says whether the record is of a run with these settings, whichever release wrote it."""
    if listings.upgraded(record["params"]) == step["params"]:
        step = {**step, "params": record["params"]}
    return record["fingerprint"] == request_fingerprint(step)


class StepFiles:
    """The folder in which a node keeps one step's record, lock and runs."""

    def __init__(self, layout: Layout, name: str) -> None:
        self.layout = layout
        self.name = name
        self.folder = layout.steps / name
        self.lock = self.folder / "lock"
        self._record_file = self.folder / "record.json"

    @classmethod
    def all(cls, layout: Layout) -> list[StepFiles]:
        """Returns every step on the node, in the order of their first runs."""
        found = [cls(layout, folder.name) for folder in files.children(layout.steps)]
        return sorted(found, key=lambda step: step.read().get("first_run", 0))

    def read(self) -> StepRecord:
        return cast(StepRecord, files.read_json(self._record_file))

    def last_success(self) -> StepRecord:
        """Returns the record if a run has succeeded, and otherwise an empty one."""
        record = self.read()
        return {} if record.get("fingerprint") is None else record

    def recorded_request(self) -> StepRequest:
        """Returns the step as it last ran, but without secrets, which a node never stores."""
        record = self.read()
        return {
            "name": self.name,
            "node": record["node"],
            "kind": record["kind"],
            "revision": record["revision"],
            "params": record["params"],
            "secrets": {},
            "context": record["context"],
        }

    def save(
        self,
        step: StepRequest,
        fingerprint: str | None = None,
        result: Mapping[str, object] | None = None,
        memory: Mapping[str, object] | None = None,
    ) -> None:
        """Records the step. With a `fingerprint` it also records that the step has succeeded."""
        context = step["context"].copy()
        context.pop("planned", None)  # it is for one run, and grows with the number of steps
        record: StepRecord = {
            "format": FORMAT,
            "first_run": self.read().get("first_run", time.time()),
            "node": step["node"],
            "kind": step["kind"],
            "revision": step["revision"],
            "params": step["params"],
            "context": context,
        }
        if fingerprint is not None:
            record |= {"fingerprint": fingerprint, "result": result or {}, "memory": memory or {}}
        files.write_json(self._record_file, record)

    def amend_memory(self, memory: Mapping[str, object]) -> None:
        """Adds to the memory of the last run that succeeded."""
        record = self.read()
        files.write_json(self._record_file, record | {"memory": {**record["memory"], **memory}})

    def job(self, step: StepRequest, sink: Sink = discard) -> AnyJob:
        given = step["params"], step["secrets"], step["context"]
        return Job(self.layout, self.name, *given, self.last_success(), sink)

    def is_running(self) -> bool:
        return locks.is_held(self.lock)

    def runs(self) -> list[Path]:
        return files.children(self.folder / "runs")

    def last_run(self) -> Run:
        runs = self.runs()
        return read_run(runs[-1]) if runs else {}

    def _last_change(self) -> Path | None:
        runs = reversed(self.runs())
        return next((run for run in runs if read_run(run).get("action") not in _UNCHANGING), None)

    def last_change(self) -> Run:
        """Returns the last run that could change a setting. No other mends a failed change."""
        folder = self._last_change()
        return read_run(folder) if folder else {}

    def run_under_way(self) -> Run | None:
        run = self.last_run()
        return run if run and not run.get("outcome") and self.is_running() else None

    def find_run(self, run_id: str) -> Path | None:
        return next((run for run in self.runs() if run.name.endswith(f"-{run_id}")), None)

    def new_run(self, run_id: str, action: str, fingerprint: str) -> Path:
        record = self.read()
        if (concealed := exposed_records.concealed(self.layout, record)) != record:
            files.write_json(self._record_file, concealed)
        runs = self.runs()
        number = int(runs[-1].name.split("-")[0]) + 1 if runs else 1
        for old in set(runs[: 1 - _RUNS_KEPT]) - {self._last_change()}:
            files.remove(old)
        folder = self.folder / "runs" / f"{number:08d}-{run_id}"
        run: Run = {"id": run_id, "action": action, "fingerprint": fingerprint}
        files.write_json(folder / "run.json", run | {"started": time.time()})
        return folder

    def stop(self) -> None:
        """Asks the running step to end. It still cleans up after itself."""
        if (run := self.run_under_way()) and (pid := run.get("pid")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)


def read_run(folder: Path) -> Run:
    return cast(Run, files.read_json(folder / "run.json"))


def update_run(folder: Path, values: Run) -> None:
    files.write_json(folder / "run.json", read_run(folder) | values)
