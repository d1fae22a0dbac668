"""Drains a node before it is parked, in a thread, so that nothing keeps the watchdog waiting."""

from __future__ import annotations

import threading
from collections.abc import Callable

from gpunode.node.layout import Layout
from gpunode.node.serving.drain import NodeDrain

_OPENING_SECONDS = 2


class Leaving:
    """The proxies refuse new requests from its start until `end`."""

    def __init__(self, layout: Layout, log: Callable[[str], None]) -> None:
        self._layout, self._log = layout, log
        self._drained, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _warn(self, stream: str, text: str) -> None:
        if stream == "warning":
            self._log(text)

    def _run(self) -> None:
        try:
            with NodeDrain(self._layout, sink=self._warn) as drain:
                drain.wait(self._ended.is_set)
                self._drained.set()
                self._ended.wait()
        except Exception as error:  # a node that cannot be drained must still be parked
            self._log(f"it could not be drained: {error!r}")
        finally:
            self._drained.set()

    def is_drained(self) -> bool:
        """Says whether no answer runs any more, or `rollout.drain` is over."""
        return self._drained.is_set()

    def wait(self) -> None:
        self._drained.wait()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(_OPENING_SECONDS)
