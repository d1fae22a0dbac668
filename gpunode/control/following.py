"""Notices when a stack's state or a profile's file has changed, for commands that keep running."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.control import present
from gpunode.control.machines import Machines
from gpunode.control.profile import Profile, file_of
from gpunode.control.project import Project
from gpunode.control.state import State

_LEAST_PAUSE, _LONGEST_PAUSE = 2, 30
_LOOK_SECONDS = 10  # between two questions to the clouds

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


class _Present:
    """Keeps a state, and its nodes outside pools, up to date. A pool's router asks for itself."""

    def __init__(self, project: Project) -> None:
        self._project, self._token = project, ""
        self._stored = Follower(self._stored_stamp, lambda: Machines(State(project)))
        self._lookout = present.Lookout()
        self._look()
        self._is_fresh = True

    def _stored_stamp(self) -> str:
        """Outlasts `pulumi stack rename`, or a router would go on admitting revoked keys."""
        try:
            return self._project.stamp()
        except GpunodeError:
            if not self._token:
                raise
        self._project.follow_rename(self._token)
        return self._project.stamp()

    def _look(self) -> None:
        machines = self._stored.current
        self._token = machines.state.token
        self._moves = present.moves(machines.state)
        nodes = [node for node in machines.state.nodes.values() if not node.is_pooled]
        self.state = self._lookout.look(machines, nodes)
        self._due = time.monotonic() + _LOOK_SECONDS

    def stamp(self) -> object:
        if self._is_fresh:
            self._is_fresh = False
        elif (
            self._stored.refresh()
            or time.monotonic() >= self._due
            or present.moves(self.state) != self._moves
        ):
            self._look()
        return self._stored.current, [
            (n.phase, n.is_gone, n.login) for n in self.state.nodes.values()
        ]


def of_state(project: Project, make: Callable[[State], T]) -> Follower[T]:
    """Follows the state, and also the nodes that are parked or resumed without a change of it."""
    project.stay_with_stack()
    now = _Present(project)
    return Follower(now.stamp, lambda: make(now.state))


def of_profile(path: Path, make: Callable[[Profile], T]) -> Follower[T]:
    path = path.expanduser().absolute()
    return Follower(
        lambda: files.checksum_if_present(file_of(path)), lambda: make(Profile.read(path))
    )
