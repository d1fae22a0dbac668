"""Takes one request to a replica. Until the first byte it can wait for one, or try another."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from gpunode.router.api.body import Body
from gpunode.router.api.buffers import MOST_HELD_BYTES, Buffer
from gpunode.router.api.dialects import Dialect
from gpunode.router.api.errors import Refusal
from gpunode.router.api.metering import Meter
from gpunode.router.api.reply import ClientLeft, Reply
from gpunode.router.clients import Caller
from gpunode.router.nodes.pool import Wanted
from gpunode.router.nodes.replica import BROKEN, Replica
from gpunode.router.parts import Parts
from gpunode.router.scaling.scaler import Demand, Prospect

LONGEST_PLAIN_HOLD = 240.0  # Node's fetch gives up after five minutes without a byte
MOST_BREAKS = 4  # so that a request which crashes its engine cannot do so for ever
_LARGEST_EVENT = 16 << 20
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# No other header reaches an engine. Some would choose a model, or tell of the client.
_PASSED_ON = ("Accept", "anthropic-version", "anthropic-beta", "X-Request-Id", "traceparent")
_PASSED_BACK = ("Content-Type", "Retry-After", "X-Request-Id", "WWW-Authenticate")
# These use no tokens, and leave no mark in the usage.
_FREE = ("/api/show", "/v1/messages/count_tokens", "/tokenize", "/detokenize")
_ASKS_ONLY = ("/api/show",)  # clients call it as they list the models, so it wakes no node
_RETRY_SECONDS = 10
_CLIENT_LEFT = 499  # as nginx and Caddy log it


@dataclass
class Relay:
    parts: Parts
    request: web.Request
    dialect: Dialect
    caller: Caller
    wanted: Wanted
    body: Body | None
    model: str  # as the stack file spells it, or empty
    release_body: Callable[[], None]

    def __post_init__(self) -> None:
        self._is_stream = bool(self.body and self.body.is_stream)
        self._reply = Reply(self.request, self.dialect, self._is_stream)
        self._started = time.monotonic()
        hold = self.parts.table["hold"]
        self._deadline = self._started + (
            hold if self._is_stream else min(hold, LONGEST_PLAIN_HOLD)
        )
        self._is_load = bool(self.body) and self.wanted.path not in _ASKS_ONLY
        self._breaks = 0
        self._passed_over: set[Replica] = set()
        self._node, self._status = "", _CLIENT_LEFT
        self._meter: Meter | None = None  # set while an engine works on it, or has answered

    async def run(self) -> web.StreamResponse:
        try:
            with self._reply, self.parts.scaler.demand() as demand:
                conversation = self._conversation()
                while not await self._try(await self._next_replica(conversation, demand)):
                    pass
        except Refusal as refusal:
            self._status = refusal.status
            await self._reply.fail(refusal)
        except ClientLeft:
            pass
        finally:
            self._account()
        return self._reply.response

    def _conversation(self) -> bytes | None:
        if not self.body or (opening := self.body.opening()) is None:
            return None
        return hashlib.sha256(f"{self.caller.name}\n".encode() + opening).digest()

    def _account(self) -> None:
        labels = (self.caller.name, self.model, self._node)
        self.parts.metrics.count_request(*labels, self._status)
        if self._meter and self.body and self.wanted.path not in _FREE:
            self.parts.usage.add(time.time(), *labels, self._meter.tokens)
            self.parts.metrics.count_tokens(*labels, self._meter.tokens)

    def _ready(self) -> list[Replica]:
        found = self.parts.pool.candidates(self.wanted)
        return [r for r in found if r.state == "ready" and r not in self._passed_over]

    def _prospects(self) -> dict[Replica, Prospect]:
        return {
            replica: self.parts.scaler.prospect(replica.node, self._is_load)
            or Prospect(replica.is_awaited, "", 0, None)
            for replica in self.parts.pool.candidates(self.wanted)
            if replica not in self._passed_over
        }

    async def _next_replica(self, conversation: bytes | None, demand: Demand) -> Replica:
        """Returns a ready replica, and holds the request while there is none."""
        parts, has_checked = self.parts, False
        while not (ready := self._ready()):
            prospects, left = self._prospects(), self._deadline - time.monotonic()
            nodes = [replica.node for replica, found in prospects.items() if found.is_awaited]
            if left <= 0 or not nodes:
                raise self._unavailable(prospects)
            with parts.metrics.held.labels(self.caller.name, self.model).track_inprogress():
                if not has_checked and parts.scaler.can_wake(nodes):
                    has_checked = True
                    await parts.read_now()  # a key that has just been revoked must wake nothing
                else:
                    parts.scaler.note_waiting(demand, nodes if self._is_load else [])
                    await parts.pool.changed(left)
            parts.expect_still_admitted(self.caller)
        replica = parts.pool.choose(ready, conversation)
        if self._is_load:
            parts.scaler.note_running(demand, replica.node)
        return replica

    def _unavailable(self, prospects: dict[Replica, Prospect]) -> Refusal:
        each = [f"{r.name}: {found.reason or r.reason}" for r, found in prospects.items()]
        reasons = "; ".join(each[:5])
        text = f"no node can answer for {self.model or self.wanted.path} now"
        text += f" ({reasons or 'none serves it any more'})"
        ends = [found.spent.until for found in prospects.values() if found.spent]
        if ends and len(ends) == len(prospects):
            return Refusal(429, "budget_spent", text, min(ends) - time.time())
        waits = [found.retry_after for found in prospects.values() if found.retry_after]
        return Refusal(503, "no_replica", text, min(waits, default=_RETRY_SECONDS))

    def _headers(self, replica: Replica) -> dict[str, str]:
        given = self.request.headers
        key = self.caller.key if replica.passes_keys_on else replica.key
        headers = {name: given[name] for name in _PASSED_ON if given.get(name, "\x80").isascii()}
        headers |= {"Authorization": f"Bearer {key}", "Accept-Encoding": "identity"}
        return headers | ({"Content-Type": "application/json"} if self.body else {})

    async def _try(self, replica: Replica) -> bool:
        """Sends the request to one replica, and says whether the client has its answer now."""
        body, self._node = self.body, replica.node
        size, hides_usage = (body.size, body.hides_usage) if body else (0, False)
        self._meter = meter = Meter(self.dialect, size, hides_usage)
        try:
            async with replica.call():
                answer = await self._send(replica)
                async with answer:
                    if answer.status == 200 and answer.content_type in _STREAM_TYPES:
                        await self._pass_stream(replica, answer, meter)
                        return True
                    return await self._pass_whole(replica, answer, meter)
        except BROKEN as error:
            if meter.has_ended and self._reply.has_begun and self.dialect is not Dialect.OTHER:
                return True
            self._note_break(replica, error)
            return False

    async def _send(self, replica: Replica) -> aiohttp.ClientResponse:
        name = replica.models().get(self.wanted.model or "", self.model)
        data = self.body.encoded(name) if self.body else None
        size, target = len(data or b""), self.request.rel_url.raw_path_qs
        replica.unanswered_bytes += size
        try:
            sending = replica.request(self.request.method, target, self._headers(replica), data)
            return await sending.__aenter__()
        finally:
            replica.unanswered_bytes -= size

    def _note_break(self, replica: Replica, error: Exception) -> None:
        """Raises if the request cannot be tried again."""
        reason = str(error) or "it fell silent"
        replica.suspect(reason)
        if self._reply.has_begun:
            raise Refusal(502, "answer_broke_off", f"the answer from {replica.name} broke off")
        self._meter = None
        if not isinstance(error, aiohttp.ClientConnectorError | ConnectionRefusedError):
            self._breaks += 1
        self.parts.metrics.retries.labels(self.model, replica.node).inc()
        if self._breaks >= MOST_BREAKS:
            text = f"engines failed {self._breaks} times on this request; last {replica.name}"
            raise Refusal(502, "engine_failed", f"{text}: {reason}")

    def _note_first_byte(self) -> None:
        self.release_body()
        waited = time.monotonic() - self._started
        self.parts.metrics.first_byte.labels(self.model, self._node).observe(waited)

    async def _pass_stream(
        self, replica: Replica, answer: aiohttp.ClientResponse, meter: Meter
    ) -> None:
        reply, is_open = self._reply, True
        while is_open:
            is_open = bool(data := await answer.content.readany())
            replica.heard = time.monotonic()
            if events := meter.feed(data) if data else meter.finish():
                if not reply.has_begun:
                    self._note_first_byte()
                    await reply.begin(200, _passed_back(answer))
                if meter.has_ended:  # a client may leave as soon as it has the last event
                    self._status = 200
                await reply.write(events)
            elif meter.unfinished_bytes > _LARGEST_EVENT:
                raise ConnectionError("it sent an event without an end")
        if not meter.has_ended:  # OpenAI's client would take that for a whole answer
            raise ConnectionError("it closed the stream early")

    async def _pass_whole(
        self, replica: Replica, answer: aiohttp.ClientResponse, meter: Meter
    ) -> bool:
        status = answer.status
        if status >= 300:
            self._meter = None
            if self._is_turned_away(replica, status):
                return False
        with Buffer(self.parts.budget) as buffer:
            await buffer.fill(answer.content, MOST_HELD_BYTES + 1, None)
            meter.read_whole(buffer.data)
            self._note_first_byte()
            self._status = status
            await self._reply.whole(status, _passed_back(answer), buffer.data)
        return True

    def _is_turned_away(self, replica: Replica, status: int) -> bool:
        """Says whether an error is the replica's and not the request's, so that another can try."""
        if status == 502:
            raise ConnectionError("its proxy lost the engine")
        if status == 503 or (status == 401 and not replica.passes_keys_on):
            replica.suspect(
                f"it answered with HTTP {status}", "draining" if status == 503 else "down"
            )
            self.parts.metrics.retries.labels(self.model, replica.node).inc()
            return True
        if status in (403, 404):  # another replica may have the route, or still have the model
            self._passed_over.add(replica)
            return bool(self._ready())
        return False


def _passed_back(answer: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
