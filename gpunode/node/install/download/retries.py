"""Says which failed requests are tried again, and waits until they may be."""

from __future__ import annotations

import time
from collections.abc import Callable

from gpunode.common.step_errors import SourceUnavailable
from gpunode.common.urls import shown

_TRIES_WITHOUT_PROGRESS = 4
_PATIENCE_SECONDS = 900  # three of the Hub's windows


class HttpRefusal(SourceUnavailable):
    def __init__(self, url: str, status: int, wait: float | None = None) -> None:
        asked = f" and asks to wait {wait:.0f} s" if wait else ""
        super().__init__(f"{shown(url)} answered HTTP {status}{asked}")
        self.status = status
        self.wait = wait


class Retries:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._failures, self._waited = note, 0, 0.0

    def wait_or_raise(self, error: SourceUnavailable, progressed: bool = False) -> None:
        """Returns when it is time for the next try, or raises `error` if there is to be none."""
        if progressed:
            self._failures, self._waited = 0, 0
        if isinstance(error, HttpRefusal) and error.wait:
            self._waited += error.wait
            if self._waited > _PATIENCE_SECONDS:
                raise error
            self._note(str(error))
            time.sleep(error.wait)
            return
        if not progressed:
            self._failures += 1
            is_final = isinstance(error, HttpRefusal) and error.status < 500
            if is_final or self._failures >= _TRIES_WITHOUT_PROGRESS:
                raise error
        self._note(f"{error}; trying again")
        time.sleep(self._failures)
