"""Pauses a stack's router, on this machine or on its node. Pulumi's provider process does too."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import pauses
from gpunode.common.scaling.pauses import Pause
from gpunode.state.login import Connection

SECONDS = 30  # for which a pause outlasts the process that renews it
_RENEWALS = 4  # in that time

Put = Callable[[Sequence[Pause]], None]


def by_hand(first_name: str, is_pooled: bool) -> Pause:
    """Returns the pause of `gpunode park`. Outside a pool it only tells `status` who parked it."""
    pause = pauses.by_park(first_name)
    return pause if is_pooled else pause | {"name": f"until-woken/{first_name}"}


def lifted(given: Sequence[Pause]) -> list[Pause]:
    return [pause | {"seconds": 0} for pause in given]


def lifting_by_hand(first_name: str) -> list[Pause]:
    return lifted([by_hand(first_name, is_pooled) for is_pooled in (True, False)])


def in_folder(folder: Path) -> Put:
    def put(given: Sequence[Pause]) -> None:
        try:
            for pause in given:
                pauses.put(folder, pause)
        except OSError as error:
            raise GpunodeError(f"{folder}: {error.strerror}; make it writable") from None

    return put


def on_node(connection: Connection) -> Put:
    def put(given: Sequence[Pause]) -> None:
        from gpunode.remote import pool  # late, since paramiko is slow to import

        pool.client(connection, retry=False).pause(list(given))

    return put


class Renewal:
    """Keeps pauses in force from a thread of its own, so that a dead node holds nobody up."""

    def __init__(self, put: Put, given: Sequence[Pause]) -> None:
        self.put, self._pauses = put, given
        self._was_tried, self._is_over = threading.Event(), threading.Event()
        self.is_in_force = False  # the last try has worked
        self._lifts = True
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def _renew(self) -> None:
        while not self._is_over.is_set():
            try:
                self.put(self._pauses)
            except GpunodeError:
                self.is_in_force = False
            else:
                self.is_in_force = True
            self._was_tried.set()
            self._is_over.wait(SECONDS / _RENEWALS)
        if self.is_in_force and self._lifts:
            with contextlib.suppress(GpunodeError):  # it then runs out
                self.put(lifted(self._pauses))

    def wait(self, seconds: float) -> None:
        """Waits until the pauses are set or that has failed. Only the first call waits in vain."""
        self._was_tried.wait(seconds)
        self._was_tried.set()

    def end(self, seconds: float, lifts: bool = True) -> None:
        """Stops renewing, and waits at most `seconds` for the pauses to be lifted."""
        self._lifts = lifts
        self._is_over.set()
        if self.is_in_force:
            self._thread.join(seconds)
