"""The detached process that carries out one run of one step. It inherits the step's lock."""

from __future__ import annotations

import errno
import os
import signal
import traceback
from collections.abc import Mapping
from pathlib import Path

from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import RunOutcome
from gpunode.common.step_errors import NeedsFiles, NeedsLogin, NeedsReboot, StepError, Stopped
from gpunode.node import steps
from gpunode.node.job.context import AnyJob
from gpunode.node.job.journal import JournalWriter
from gpunode.node.job.records import RunnerRequest, StepFiles, request_fingerprint, update_run
from gpunode.node.layout import Layout
from gpunode.node.rpc import own_code
from gpunode.node.system import packages


def _apply(stored: StepFiles, step: StepRequest, job: AnyJob) -> Mapping[str, object]:
    code, fingerprint = steps.code_of(step["kind"]), request_fingerprint(step)
    is_done = job.record.get("fingerprint") == fingerprint and not step["context"].get("again")
    if is_done and not code.check(job):
        result, job.memory = job.record["result"], job.remembered
    else:
        if not job.record:
            stored.save(step)  # so that a sweep finds what a failed first run leaves
        if code.waits_for_packages:
            packages.finish_ours(job)
        result = code.apply(job)
    stored.save(step, fingerprint=fingerprint, result=result, memory=job.memory)
    if code.after_saving:
        code.after_saving(job)
    own_code.save_bytecode(stored.layout)
    return result


def _outcome(stored: StepFiles, step: StepRequest, action: str, job: AnyJob) -> RunOutcome:
    try:
        if action == "apply":
            return {"result": _apply(stored, step, job)}
        if action == "remove":
            steps.remove(stored, step, job)
            return {"result": {}}
        if not job.record:
            stored.save(step)
        return {"result": steps.code_of(step["kind"]).phases[action](job)}
    except NeedsReboot:
        return {"reboot": True}
    except NeedsLogin as need:
        return {"login": str(need)}
    except NeedsFiles as need:
        return {"needs": need.names}
    except StepError as error:
        message, log = str(error), error.log
    except OSError as error:
        message, log = str(error), []
        if error.errno == errno.ENOSPC:
            message = f"the disk is full ({error}); free some space or set models_dir"
    except Exception as error:
        message, log = f"a fault in gpunode: {error!r}", traceback.format_exc().splitlines()
    return {"error": job.mask(message), "log": [job.mask(line) for line in log]}


def _stop_on_signals(seconds: float) -> None:
    def stop(number: int, frame: object) -> None:
        # The clean-up that follows, such as a rollback, must not be cut short in turn.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.alarm(0)
        if number == signal.SIGALRM:
            raise Stopped(
                f"it did not finish in {seconds:g} s; raise timeouts.step if it needs more"
            )
        raise Stopped("it was stopped on the node")

    signal.signal(signal.SIGALRM, stop)
    signal.signal(signal.SIGTERM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def main(request: RunnerRequest) -> None:
    step, folder = request["step"], Path(request["folder"])
    stored = StepFiles(Layout.from_json(request["layout"]), step["name"])
    journal = JournalWriter(folder)
    job = stored.job(step, journal.write)
    _stop_on_signals(step["context"]["timeout"])
    update_run(folder, {"pid": os.getpid()})
    outcome = _outcome(stored, step, request["action"], job)
    signal.alarm(0)
    try:
        if (error := outcome.get("error")) is not None:
            journal.write("err", f"failed: {error}")
    finally:
        update_run(folder, {"outcome": outcome})
        os._exit(0)  # without waiting for download threads
