"""Listens, and ends in order. The router and the forwarder to one share this."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from gpunode.common.errors import GpunodeError

FINISHING_SECONDS = 120


def allow_many_files() -> None:
    """Raises the limit of open files, since each stream takes two and macOS starts with 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 65_536 if hard == resource.RLIM_INFINITY else hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


async def listen(
    runner: web.AppRunner | web.ServerRunner, port: int, stack: contextlib.AsyncExitStack
) -> int:
    """Listens on loopback until `stack` is closed, and returns the port."""
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    except OSError:
        fix = "end the program that has it, such as gpunode tunnel, or choose another port"
        raise GpunodeError(f"the router cannot listen on port {port}; {fix}") from None
    return int(runner.addresses[0][1])


async def finish(ending: asyncio.Event, running: Callable[[], int]) -> None:
    """Returns once `ending` is set and no answer runs.

    Its caller keeps listening meanwhile, since a successor can start only once it has ended.
    """
    await ending.wait()
    deadline = time.monotonic() + FINISHING_SECONDS
    while running() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def run(serve: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Runs a server. SIGTERM sets its event, and Ctrl-C ends it at once."""

    async def main() -> None:
        loop, ending = asyncio.get_running_loop(), asyncio.Event()
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(ending.set))
        await serve(ending)

    allow_many_files()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
