"""Notices when a stack's state or a profile's file has changed, for commands that keep running."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.control.profile import Profile, file_of
from gpunode.control.project import Project
from gpunode.control.state import State

_LEAST_PAUSE, _LONGEST_PAUSE = 2, 30

T = TypeVar("T")


class Follower(Generic[T]):
    """Holds the latest reading as `current`. It reads anew only when the cheap `stamp` differs."""

    def __init__(self, stamp: Callable[[], object], load: Callable[[], T]) -> None:
        self._stamp, self._load = stamp, load
        self._seen = stamp()  # first, so that a change during the reading is noticed later
        self.current = load()

    def refresh(self) -> bool:
        """Says whether there is a new reading. After a failure, the next call tries again."""
        if (stamp := self._stamp()) == self._seen:
            return False
        self.current, self._seen = self._load(), stamp
        return True

    def readings(self, report: Callable[[str], None]) -> Iterator[T]:
        """Yields the latest reading every few seconds, for ever, and reports a failure once."""
        problem, took = "", 0.0
        while True:
            time.sleep(min(max(_LEAST_PAUSE, 10 * took), _LONGEST_PAUSE))
            started = time.monotonic()
            try:
                self.refresh()
            except GpunodeError as error:
                if problem != (problem := error.message):
                    report(f"{problem}; the last reading stays in use")
            else:
                problem = ""
            took = time.monotonic() - started
            yield self.current


def of_state(project: Project, make: Callable[[State], T]) -> Follower[T]:
    project.stay_with_stack()
    return Follower(project.stamp, lambda: make(State(project)))


def of_profile(path: Path, make: Callable[[Profile], T]) -> Follower[T]:
    path = path.expanduser().absolute()
    return Follower(
        lambda: files.checksum_if_present(file_of(path)), lambda: make(Profile.read(path))
    )
