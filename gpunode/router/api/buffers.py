"""Reads bodies into memory, within one budget for all requests."""

import asyncio
from typing import Self

import aiohttp

from gpunode.router.api.errors import Refusal

MOST_HELD_BYTES = 256 << 20
STALL_SECONDS = 60  # for which a client may neither send nor read


class Budget:
    def __init__(self) -> None:
        self.held = 0


class Buffer:
    """Holds one body, whose bytes count against the budget until it is released."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._taken = budget, 0
        self.data = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        self._budget.held -= self._taken
        self.data, self._taken = bytearray(), 0

    def expect_room(self, size: int) -> None:
        if self._budget.held + size > MOST_HELD_BYTES:
            text = f"the router holds {MOST_HELD_BYTES >> 20} MB of bodies already; try again soon"
            raise Refusal(503, "router_full", text, retry_after=5)

    async def fill(self, source: aiohttp.StreamReader, limit: int, patience: float | None) -> bool:
        """Reads `source` to its end, and says whether that came within `limit` bytes."""
        while not source.at_eof():
            async with asyncio.timeout(patience):
                piece = await source.readany()
            if self._taken + len(piece) > limit:
                return False
            self.expect_room(len(piece))
            self._budget.held += len(piece)
            self._taken += len(piece)
            self.data += piece
        return True
