"""Holds what all requests share, and keeps it in line with the table's source."""

import asyncio
import contextlib
import logging
import time
from typing import Protocol

import aiohttp

from gpunode.common.errors import GpunodeError
from gpunode.common.params.router import Table
from gpunode.router.api.buffers import Budget
from gpunode.router.clients import Caller, Clients, no_valid_key
from gpunode.router.metrics import Metrics
from gpunode.router.nodes.pool import Pool
from gpunode.router.scaling.scaler import Scaler
from gpunode.router.usage import Usage

OTHER_CLIENT = "_other"  # one whose key only the nodes know
_READ_SECONDS, _LEAST_PAUSE, _LONGEST_WAIT = 2.0, 0.05, 15.0

_log = logging.getLogger("gpunode.router")


class Source(Protocol):
    def read(self) -> Table | None:
        """Returns the table, or None if it is as at the last call. It may block."""

    def cloud_key(self, name: str) -> str | None:
        """Reads a cloud's key from the stack file, if the router has one. It may block."""


class Parts:
    def __init__(self, source: Source, table: Table, usage: Usage) -> None:
        self._source, self.usage = source, usage
        self._session = aiohttp.ClientSession(
            # Caddy closes an idle connection after five minutes, and we must be first.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=1 << 15,
        )
        self.pool, self.clients = Pool(self._session), Clients(usage)
        self.metrics, self.budget = Metrics(), Budget()
        folder = usage.path.parent
        self.scaler = Scaler(self.pool, self._session, folder, source.cloud_key, self.read_now)
        self._wake = asyncio.Event()
        self._next_read = asyncio.Event()
        self._take(table)
        self._following = asyncio.create_task(self._follow())

    def _take(self, table: Table) -> None:
        self.table = table
        self.digest: str = getattr(self._source, "digest", "")
        self.clients.follow(table["clients"])
        self.scaler.follow(table)

    async def _follow(self) -> None:
        problem, took = "", 0.0
        while True:
            await asyncio.sleep(max(_LEAST_PAUSE, took))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), max(_READ_SECONDS, 10 * took))
            self._wake.clear()
            started, this_read, self._next_read = time.monotonic(), self._next_read, asyncio.Event()
            try:
                if table := await asyncio.to_thread(self._source.read):
                    self._take(table)
                problem = ""
            # A fault in one reading must not end the following, or no key could be revoked.
            except Exception as error:
                if problem != (problem := str(error)):
                    is_a_fault = not isinstance(error, GpunodeError)
                    _log.warning("%s; the last table stays in use", error, exc_info=is_a_fault)
            took = time.monotonic() - started
            this_read.set()

    async def read_now(self) -> None:
        """Waits for a reading of the source that starts after this call."""
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._next_read.wait(), _LONGEST_WAIT)

    async def identify(self, keys: list[str]) -> Caller:
        if not keys:
            raise no_valid_key()
        if caller := self.clients.find(keys):
            return caller
        for key in keys if self.table["passes_keys_on"] else ():
            if await self.pool.nodes_admit(key):
                return Caller(OTHER_CLIENT, key, {})
        await self.read_now()  # an `up` may have just added it
        if caller := self.clients.find(keys):
            return caller
        raise no_valid_key()

    def expect_still_admitted(self, caller: Caller) -> None:
        """Refuses a request whose key was revoked while it waited."""
        if not (self.table["passes_keys_on"] or self.clients.find([caller.key])):
            raise no_valid_key()

    async def close(self) -> None:
        self._following.cancel()
        await self.scaler.close()
        await self.pool.close()
        await self._session.close()
