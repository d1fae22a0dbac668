"""Keeps the way to one engine on one node open, and knows whether it answers."""

import asyncio
import contextlib
import logging
import ssl
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec
from yarl import URL

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.common.models.ollama_names import plain_name
from gpunode.common.params import router as table
from gpunode.remote.tunnel import Tunnel
from gpunode.router.nodes.balance import allows
from gpunode.state.login import Login

SILENCE_SECONDS = 10.0
PROBE_SECONDS = 2.5  # for an answer
# A rollback can bring a leaving replica back. After this long, its address may be a stranger's.
LEAVING_SECONDS = 3600.0
_PAUSE_IF_READY, _PAUSE_IF_NOT, _LEAST_PAUSE = 2.0, 0.5, 0.1
_SLOWEST_UPLINK = 50_000  # bytes a second; a probe has to wait behind the bodies that are sent
BROKEN = (aiohttp.ClientError, OSError)  # which includes TimeoutError

State = Literal["ready", "draining", "down", "parked"]

_log = logging.getLogger("gpunode.router")


class _Listed(msgspec.Struct):
    id: str


class _List(msgspec.Struct):
    data: list[_Listed] | None = None


def _tls(texts: table.Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=texts.get("authority") or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the authority may be no root
    if texts.get("certificate"):
        with tempfile.TemporaryDirectory(prefix="gpunode-") as folder:
            pair = Path(folder, "client.pem")
            files.write(pair, f"{texts['certificate']}\n{texts['key']}", 0o600)
            context.load_cert_chain(pair)
    return context


class Replica:
    """Probes its engine while `watch` runs, and calls `changed` when it can take other requests."""

    def __init__(
        self, entry: table.Replica, session: aiohttp.ClientSession, changed: Callable[[], None]
    ) -> None:
        self.entry, self._session, self._changed = entry, session, changed
        self.node, self.name = entry["node"], f"{entry['node']}/{entry['engine']}"
        self.key, self.passes_keys_on = "", False  # the pool sets these
        self.state: State = "parked" if entry.get("parked") else "down"
        self.reason = "it is parked" if entry.get("parked") else "it has not answered yet"
        self.is_retired = False  # it only finishes its answers, and is then no longer probed
        self.heard = 0.0  # when it last sent anything, as `time.monotonic()`
        self.unanswered_bytes = 0
        self._listed: list[str] | None = None
        self._calls: set[asyncio.Timeout] = set()
        self._failing_since: float | None = None
        self._last_wanted = time.monotonic()
        self._wake = asyncio.Event()
        self._askers: list[asyncio.Future[None]] = []
        self._tunnel: Tunnel | None = None
        self._tls: ssl.SSLContext | bool = True

    @property
    def running(self) -> int:
        return len(self._calls)

    @property
    def is_awaited(self) -> bool:
        """Says whether a request should wait for it."""
        return self.state != "parked" and not self.entry.get("leaving")

    def models(self) -> dict[str, str]:
        """Returns the models that it serves or is expected to, each under its plain name."""
        planned = {plain_name(name): name for name in self.entry["models"]}
        listed = {plain_name(name): name for name in self._listed or ()}
        if self.state == "ready" and self._listed is not None:
            return {plain: planned.get(plain, name) for plain, name in listed.items()}
        return {} if self.entry.get("leaving") else listed | planned

    def has_route(self, method: str, path: str) -> bool:
        return "routes" not in self.entry or allows(self.entry["routes"], method, path)

    def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Sends a request for `target`, which is a path and query as they came."""
        if not self._tunnel:
            origin = self.entry["url"]
        elif self._tunnel.is_open:
            origin = f"http://127.0.0.1:{self._tunnel.local_port}"
        else:  # another program might have taken the port, and would get the key
            raise ConnectionRefusedError(self._tunnel.problem or "its SSH connection is not open")
        url = URL(origin + target, encoded=True)
        return self._session.request(
            method, url, headers=headers, data=body, ssl=self._tls, allow_redirects=False
        )

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """Counts the block as load, and ends it with a TimeoutError if the node falls silent."""
        async with asyncio.timeout(None) as call:
            self._calls.add(call)
            try:
                yield
            finally:
                self._calls.discard(call)

    def suspect(self, reason: str, state: State = "down") -> None:
        """Sends it no more requests until a probe has passed."""
        self._become(state, reason)

    async def probed(self) -> None:
        """Waits for a probe that starts after this call."""
        self._askers.append(done := asyncio.get_running_loop().create_future())
        self._wake.set()
        await done

    async def watch(self) -> None:
        """Runs until it has been retired and its last answer has ended."""
        try:
            await self._open()
            while self._calls or not (self.is_retired or self._has_left()):
                self._wake.clear()
                askers, self._askers = self._askers, []
                await self._probe()
                for asker in askers:
                    if not asker.done():
                        asker.set_result(None)
                await asyncio.sleep(_LEAST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    pause = _PAUSE_IF_READY if self.state == "ready" else _PAUSE_IF_NOT
                    await asyncio.wait_for(self._wake.wait(), pause)
        except (GpunodeError, OSError, ValueError) as error:
            self._become("down", str(error))
        finally:
            self.is_retired = True
            if self._tunnel:
                await asyncio.to_thread(self._tunnel.__exit__, None, None, None)

    def _has_left(self) -> bool:
        if self.state != "down" or not self.entry.get("leaving"):
            self._last_wanted = time.monotonic()
            return False
        return time.monotonic() - self._last_wanted > LEAVING_SECONDS

    async def _open(self) -> None:
        if texts := self.entry.get("tls"):
            self._tls = _tls(texts)
        if login := self.entry.get("login"):
            tunnel = Tunnel(Login.model_validate(login), self.entry["port"], 0, lambda text: None)
            self._tunnel = tunnel.__enter__()

    async def _get(self, path: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        async with asyncio.timeout(PROBE_SECONDS), self.request("GET", path, headers) as answer:
            return answer.status, await answer.read()

    async def _probe(self) -> None:
        started = time.monotonic()
        try:
            try:
                self._judge(*await self._get("/v1/models", {"Authorization": f"Bearer {self.key}"}))
            except TimeoutError:
                # A busy engine may keep even this waiting. Its proxy tells whether the node lives.
                if (await self._get("/healthz", {}))[0] == 503:
                    self._become("draining", "it is being changed")
        except BROKEN as error:
            self._judge_failure(started, error)
        else:
            self._failing_since = None

    def _judge(self, status: int, body: bytes) -> None:
        if status == 200:
            try:
                listed = [model.id for model in msgspec.json.decode(body, type=_List).data or ()]
            except (msgspec.DecodeError, ValueError):
                return self._become("down", "it sends no list of models")
            if listed != self._listed:
                self._listed = listed
                self._changed()
            return self._become("ready", "")
        if status == 401 and self.passes_keys_on:  # it is for the node to refuse the callers
            return self._become("ready", "")
        if status == 401:
            return self._become("down", "it does not admit the router's key")
        if status == 503:
            return self._become("draining", "its engine is being changed, or is loading")
        return self._become("down", f"it answers with HTTP {status}")

    def _judge_failure(self, started: float, error: Exception) -> None:
        if isinstance(error, TimeoutError) and self.heard > started:
            return  # its answers still flow
        self._become("down", str(error) or "it does not answer")
        self._failing_since = max(self._failing_since or started, self.heard)
        patience = SILENCE_SECONDS + self.unanswered_bytes / _SLOWEST_UPLINK
        if time.monotonic() - self._failing_since >= patience:
            for call in self._calls:
                if not call.expired():
                    call.reschedule(0)

    def _become(self, state: State, reason: str) -> None:
        before, self.state, self.reason = self.state, state, reason
        if state != before:
            _log.info("%s is %s", self.name, f"not ready: {reason}" if reason else "ready")
            self._wake.set()
            self._changed()
