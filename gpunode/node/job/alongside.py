"""Does a part of a step's work in a second thread, so that neither part waits for the other."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator

from gpunode.common.step_errors import Stopped
from gpunode.node.job.context import Job

_STOP_SECONDS = 2  # enough to end a program that it runs; a download ends with the process


@contextlib.contextmanager
def alongside(job: Job, work: Callable[[Job], object]) -> Iterator[None]:
    """Runs `work` during the block, and waits for it. If both fail, the block's error counts."""
    own, errors, ended = copy.copy(job), list[Exception](), threading.Event()
    own.stopping = threading.Event()

    def run() -> None:
        try:
            work(own)
        except Exception as error:
            errors.append(error)
        finally:
            ended.set()

    threading.Thread(target=run, daemon=True).start()
    try:
        try:
            yield
        except Stopped:
            raise
        except Exception:
            ended.wait()  # or a package manager would be cut off, and the work be lost
            raise
        ended.wait()
    finally:
        own.stopping.set()  # only the main thread gets the signal that stops a step
        ended.wait(_STOP_SECONDS)
    if errors:
        raise errors[0]
