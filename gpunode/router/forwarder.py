"""Gives the router on a node a plain loopback URL, whatever the node's access mode is."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import aiohttp
from aiohttp import web
from yarl import URL

from gpunode.common.errors import GpunodeError
from gpunode.control.profile import Profile
from gpunode.control.way import Way
from gpunode.router import process
from gpunode.router.api.dialects import dialect_of
from gpunode.router.api.errors import Refusal
from gpunode.router.api.reply import refusal_response

_OF_ONE_CONNECTION = {"connection", "expect", "host", "keep-alive", "transfer-encoding", "upgrade"}
_BROKEN = (aiohttp.ClientError, OSError)
_RETRY_SECONDS = 3

_log = logging.getLogger("gpunode.router")


def _passed(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [
        (name, text) for name, text in headers.items() if name.lower() not in _OF_ONE_CONNECTION
    ]


def _way_in(profile: Profile) -> object:
    """Returns what decides how the router is reached, which its models and routes do not."""
    assert profile.router
    entry = profile.router.model_dump(include={"url", "port", "login", "has_public_certificate"})
    return entry, profile.authority, profile.certificate


class Forwarder:
    """Passes every request on as it came, with the caller's own key."""

    def __init__(self, profile: Profile, session: aiohttp.ClientSession) -> None:
        assert profile.router
        self._session, self._way = session, Way(profile, profile.router)
        self._former: list[Way] = []
        self._problem = ""
        self.running = Counter[Way]()

    def follow(self, profile: Profile) -> None:
        """Takes a new way if there is one. A former way is closed after its last answer."""
        if profile.router_on_a_node and _way_in(profile) != _way_in(self._way.profile):
            try:
                way = Way(profile, profile.router_on_a_node)
            except GpunodeError as error:
                self._tell(error.message)
            else:
                self._former, self._way = [*self._former, self._way], way
        for way in [way for way in self._former if not self.running[way]]:
            self._former.remove(way)
            way.close()

    def close(self) -> None:
        for way in (*self._former, self._way):
            way.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.running[way := self._way] += 1
        response = web.StreamResponse()
        try:
            await self._pass_on(way, request, response)
        except (*_BROKEN, GpunodeError) as error:
            if not response.prepared:
                return self._refusal(request, way.failure(error))
            if request.transport:  # an orderly end would pass for a complete answer
                request.transport.abort()
        finally:
            self.running[way] -= 1
        return response

    async def _pass_on(self, way: Way, request: web.BaseRequest, reply: web.StreamResponse) -> None:
        try:
            origin = way.origin(0)
        except GpunodeError:
            origin = await asyncio.to_thread(way.origin)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with self._session.request(
            request.method,
            URL(origin + request.rel_url.raw_path_qs, encoded=True),
            headers=_passed(request.headers),
            data=request.content if request.body_exists else None,
            ssl=way.tls,
            allow_redirects=False,
        ) as answer:
            self._problem = ""
            reply.set_status(answer.status)
            reply.headers.extend(_passed(answer.headers))
            await reply.prepare(request)
            async for data in answer.content.iter_any():
                await reply.write(data)

    def _tell(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            _log.warning("%s", problem)

    def _refusal(self, request: web.BaseRequest, problem: str) -> web.Response:
        self._tell(problem)
        refusal = Refusal(503, "router_unreachable", problem, _RETRY_SECONDS)
        return refusal_response(dialect_of(request.path, request.headers), refusal)


async def serve(
    first: Profile,
    later: Iterable[Profile],
    port: int,
    announce: Callable[[int], None],
    ending: asyncio.Event,
) -> None:
    """Serves until `ending` is set and the running answers have finished. `later` may block."""
    loop = asyncio.get_running_loop()
    async with contextlib.AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        )
        forwarder = Forwarder(first, await stack.enter_async_context(session))
        stack.callback(forwarder.close)
        listener = web.Server(
            forwarder.handle, access_log=None, handler_cancellation=True, auto_decompress=False
        )
        runner = web.ServerRunner(listener, shutdown_timeout=0.5)
        announce(await process.listen(runner, port, stack))

        def follow() -> None:
            for profile in later:
                if not ending.is_set():
                    loop.call_soon_threadsafe(forwarder.follow, profile)

        threading.Thread(target=follow, daemon=True).start()
        await process.finish(ending, forwarder.running.total)


def run(
    first: Profile, later: Iterable[Profile], port: int, announce: Callable[[int], None]
) -> None:
    process.run(lambda ending: serve(first, later, port, announce, ending))
