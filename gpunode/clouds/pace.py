"""The clock of all waits on clouds. GPUNODE_TIME_SCALE speeds it up, for simulators."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from gpunode.clouds.errors import CloudError

POLL_SECONDS = 5
QUICK_POLL_SECONDS = 0.5  # while a client's request waits for the answer
_SCALE = float(os.environ.get("GPUNODE_TIME_SCALE") or 1)

T = TypeVar("T")


def now() -> float:
    return time.monotonic() / _SCALE


def sleep(seconds: float) -> None:
    time.sleep(max(seconds, 0) * _SCALE)


def polls(seconds: float, longest_pause: float = POLL_SECONDS) -> Iterator[float]:
    """Yields the time waited: at once, and then after each pause until `seconds` have passed."""
    started, pause = now(), 0.5
    yield 0
    while now() - started < seconds:
        sleep(pause)
        pause = min(2 * pause, longest_pause)
        yield now() - started


class SingleFlightCache(Generic[T]):
    """An answer, or a failure, that many threads wait for and one of them fetches."""

    def __init__(self, fetch: Callable[[], T]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._asked = self._failed = float("-inf")
        self._value: T
        self._error: CloudError

    def get(self, oldest: float = 0) -> T:
        """Returns an answer that was asked for at most `oldest` seconds before this call."""
        called = now()
        with self._lock:
            if self._asked > max(called - oldest, self._failed):
                return self._value
            if self._failed > called:
                raise self._error
            asked = now()
            try:
                self._value, self._asked = self._fetch(), asked
            except CloudError as error:
                self._error, self._failed = error, now()
                raise
            return self._value
