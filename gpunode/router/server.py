"""Runs the router in this process, until it is told to end."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from gpunode.router import process, usage
from gpunode.router.app import App
from gpunode.router.parts import Parts, Source


async def serve(
    source: Source, port: int, folder: Path, announce: Callable[[int], None], ending: asyncio.Event
) -> None:
    """Serves until `ending` is set and the running answers have finished."""
    table = await asyncio.to_thread(source.read)
    assert table  # a source's first reading is never "unchanged"
    async with contextlib.AsyncExitStack() as stack:
        counts = stack.enter_context(contextlib.closing(usage.Usage(folder / usage.FILE)))
        parts = Parts(source, table, counts)
        stack.push_async_callback(parts.close)
        runner = web.AppRunner(
            App(parts).application,
            access_log=None,
            handler_cancellation=True,  # so that a client that leaves frees its engine
            shutdown_timeout=0.5,
            read_bufsize=1 << 15,
        )
        announce(await process.listen(runner, port, stack))
        await process.finish(ending, parts.clients.running.total)


def run(
    source: Source, port: int, folder: Path, announce: Callable[[int], None] = lambda port: None
) -> None:
    process.run(lambda ending: serve(source, port, folder, announce, ending))
