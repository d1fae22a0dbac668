"""Looks at, starts and parks a rented machine, without holding up the router's requests."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from gpunode.common import files
from gpunode.common.background import in_background

if TYPE_CHECKING:
    from gpunode.clouds.lifecycle.power import Handle, Power, Sighting

T = TypeVar("T")
CloudKeys = Callable[[str], str | None]  # reads a key of the stack file

_log = logging.getLogger("gpunode.router")


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, it lets the router end while a cloud is still waited for."""
    return await asyncio.wrap_future(in_background(work))


class Machine:
    def __init__(
        self, node: str, handle: Mapping[str, object], keys: CloudKeys, folder: Path
    ) -> None:
        self._node, self._handle, self._keys = node, cast("Handle", handle), keys
        own = folder / "machines" / files.fingerprint(self._handle["instance"])
        self._turn, self._place = own.with_suffix(".lock"), own.with_suffix(".json")

    def progress(self, text: str) -> None:
        pass

    def note(self, text: str) -> None:
        _log.info("%s: %s", self._node, text)

    warn = note

    def _power(self) -> "Power":
        # Imported late, so that a router without rented nodes loads no cloud's client.
        from gpunode.clouds.lifecycle.power import Power

        return Power(self._handle, self._keys)

    def last_place(self) -> tuple[str, int] | None:
        """Returns where its SSH was when its cloud was last asked, also before a restart."""
        place = files.read_json(self._place).get("place")
        return (place[0], place[1]) if place else None

    def _noted(self, seen: "Sighting") -> "Sighting":
        with contextlib.suppress(OSError):
            files.write_json(self._place, {"place": seen.place})
        return seen

    async def look(self) -> "Sighting":
        return await _in_thread(lambda: self._noted(self._power().look()))

    def _start_in_turn(self) -> "Sighting":
        """Makes routers on one machine take turns. SQLite has a lock that works on any system."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, sqlite3.Error):  # a full disk must not stop a wake
                self._turn.parent.mkdir(exist_ok=True)
                lock = sqlite3.connect(self._turn, timeout=self._handle["boot_seconds"])
                stack.enter_context(contextlib.closing(lock)).execute("BEGIN EXCLUSIVE")
            return self._noted(self._power().start(self))

    async def start(self) -> "Sighting":
        return await _in_thread(self._start_in_turn)

    async def park(self) -> None:
        await _in_thread(lambda: self._power().park(self))
