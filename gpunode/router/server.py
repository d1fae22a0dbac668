"""Runs the router in this process, until it is told to end."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from gpunode.common.errors import GpunodeError
from gpunode.router import usage
from gpunode.router.app import App
from gpunode.router.parts import Parts, Source

FINISHING_SECONDS = 120


def allow_many_files() -> None:
    """Raises the limit of open files, since each stream takes two and macOS starts with 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 65_536 if hard == resource.RLIM_INFINITY else hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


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
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        except OSError:
            fix = "end the program that has it, or choose another port"
            raise GpunodeError(f"the router cannot listen on port {port}; {fix}") from None
        announce(runner.addresses[0][1])
        await ending.wait()
        # It keeps listening, since its successor can start only once it has ended.
        deadline = time.monotonic() + FINISHING_SECONDS
        while parts.clients.running.total() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


def run(
    source: Source, port: int, folder: Path, announce: Callable[[int], None] | None = None
) -> None:
    """Serves on loopback. SIGTERM lets running answers finish, and Ctrl-C ends it at once."""

    async def main() -> None:
        loop, ending = asyncio.get_running_loop(), asyncio.Event()
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(ending.set))
        await serve(source, port, folder, announce or (lambda port: None), ending)

    allow_many_files()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
