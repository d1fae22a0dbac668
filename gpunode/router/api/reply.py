"""Writes one answer to a client: whole, as a stream, or as an error at any point."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Self

from aiohttp import web

from gpunode.router.api import dialects
from gpunode.router.api.buffers import STALL_SECONDS
from gpunode.router.api.dialects import Dialect
from gpunode.router.api.errors import Refusal

SILENT_SECONDS = 45.0  # so that an early failure still has its own status
FILLER_SECONDS = 10.0
_PIECE = 1 << 15


class ClientLeft(Exception):
    """The client has closed its connection, or has stopped reading."""


def refusal_response(dialect: Dialect, refusal: Refusal) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after)))
    body = dialects.error_body(dialect, refusal)
    return web.Response(
        status=refusal.status, body=body, headers=headers, content_type="application/json"
    )


class Reply:
    """While its block lasts, it keeps a stream's client from giving up before the first byte."""

    def __init__(self, request: web.Request, dialect: Dialect, is_stream: bool) -> None:
        self._request, self._dialect, self._is_stream = request, dialect, is_stream
        self._filling: asyncio.Task[None] | None = None
        self.response = web.StreamResponse()
        self.has_begun = False  # the client has bytes from an engine, so no other can take over

    def __enter__(self) -> Self:
        if self._is_stream:
            self._filling = asyncio.create_task(self._fill())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_filling()

    def _stop_filling(self) -> None:
        if self._filling:
            self._filling.cancel()
            self._filling = None

    async def _fill(self) -> None:
        await asyncio.sleep(SILENT_SECONDS)
        with contextlib.suppress(ClientLeft):
            await self._prepare(200, {"Content-Type": dialects.stream_type(self._dialect)})
            while True:
                await self.write(dialects.filler(self._dialect))
                await asyncio.sleep(FILLER_SECONDS)

    async def _prepare(self, status: int, headers: Mapping[str, str]) -> None:
        if not self.response.prepared:
            self.response.set_status(status)
            self.response.headers.update({"Cache-Control": "no-store", **headers})
            try:
                await self.response.prepare(self._request)
            except ConnectionError:
                raise ClientLeft from None

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._stop_filling()
        self.has_begun = True
        await self._prepare(status, headers)

    async def write(self, data: bytes | bytearray) -> None:
        """Waits for a slow client, so that the answer backs up to the engine and not in here."""
        if not (transport := self._request.transport):
            raise ClientLeft
        try:
            if len(data) < _PIECE and not transport.get_write_buffer_size():
                return await self.response.write(data)  # which cannot wait, and needs no timer
            for start in range(0, len(data), _PIECE):
                async with asyncio.timeout(STALL_SECONDS):
                    await self.response.write(data[start : start + _PIECE])
        except (ConnectionError, TimeoutError):
            transport.abort()
            raise ClientLeft from None

    async def whole(self, status: int, headers: Mapping[str, str], body: bytearray) -> None:
        if self.response.prepared:  # as a stream, whose status has gone out
            said = body[:1000].decode(errors="replace")
            raise Refusal(status, "engine_error", f"the engine answered with HTTP {status}: {said}")
        await self.begin(status, {**headers, "Content-Length": str(len(body))})
        await self.write(body)

    async def fail(self, refusal: Refusal) -> None:
        self._stop_filling()
        if not self.response.prepared:
            self.response = refusal_response(self._dialect, refusal)
            return
        with contextlib.suppress(ClientLeft):
            await self.write(dialects.error_event(self._dialect, refusal))
