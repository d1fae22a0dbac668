"""Many clients that stream the stand-in's answer at once, and what that costs each process.

A client only collects bytes until its stream ends, because it shares the cores with the servers.
"""

import asyncio
import http.client
import io
import json
import os
import re
import secrets
import socket
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from benchmarks import meter
from benchmarks.lab import expect
from benchmarks.streams import stand_in

KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM demands the prefix
CLIENTS = "the clients"
_BODY_BYTES = 2000
_PATIENCE_SECONDS = 120
_CONTENT = re.compile(r'"content": ?"([^"]+)"')


@dataclass
class Result:
    times: list[float] = field(default_factory=list)  # of the streams that came whole
    waits: list[float] = field(default_factory=list)  # until their first event
    losses: Counter[str] = field(default_factory=Counter)  # by what was wrong
    elapsed: float = 0
    cpu: dict[str, float] = field(default_factory=dict)  # in seconds, by process

    @property
    def lost(self) -> int:
        return self.losses.total()

    @property
    def seconds(self) -> float:
        return statistics.mean(self.times)

    def milliseconds_a_stream(self, process: str) -> float:
        return 1000 * self.cpu[process] / (len(self.times) + self.lost)

    def percent_of_a_core(self, process: str) -> float:
        return 100 * self.cpu[process] / self.elapsed

    def __str__(self) -> str:
        shares = ", ".join(f"{name} {self.percent_of_a_core(name):.0f}%" for name in self.cpu)
        losses = "".join(f"\n    {count} lost: {why}" for why, count in self.losses.most_common(5))
        return (
            f"{len(self.times)} whole and {self.lost} lost in {self.elapsed:.1f} s; "
            f"a stream {self.seconds:.2f} s (at most {max(self.times):.2f}), "
            f"its first event {statistics.mean(self.waits):.2f} s (at most {max(self.waits):.2f}); "
            f"of a core: {shares}{losses}"
        )


class _Reply(asyncio.BufferedProtocol):
    _scratch = memoryview(bytearray(1 << 16))

    def __init__(self) -> None:
        self.data = bytearray()
        self.began = 0.0
        self.ended = asyncio.Event()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.data += self._scratch[:nbytes]
        if not self.began and b"data:" in self.data:
            self.began = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def makefile(self, mode: str) -> io.BytesIO:
        """Lets http.client read what arrived, as if from a socket."""
        return io.BytesIO(self.data)

    def problem(self) -> str | None:
        response = http.client.HTTPResponse(cast(socket.socket, self))
        response.begin()
        text = response.read().decode()
        if response.status != 200:
            return f"status {response.status}, {text[:200]}"
        if _CONTENT.findall(text) != stand_in.WORDS:
            return "chunks are missing or out of order"
        return None if text.endswith("data: [DONE]\n\n") else "no [DONE]"


def _request(port: int) -> bytes:
    """Each one opens a conversation of its own."""
    messages = [{"role": "user", "content": secrets.token_hex(_BODY_BYTES // 2)}]
    body = json.dumps({"model": stand_in.MODEL, "stream": True, "messages": messages})
    return (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


async def _stream(port: int, result: Result) -> None:
    loop, started = asyncio.get_running_loop(), time.monotonic()
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            transport, reply = await loop.create_connection(_Reply, "127.0.0.1", port)
            try:
                transport.write(_request(port))
                await reply.ended.wait()
            finally:
                transport.abort()
        seconds, problem = time.monotonic() - started, reply.problem()
    except (OSError, http.client.HTTPException) as error:
        result.losses[type(error).__name__] += 1
        return
    if problem:
        result.losses[problem] += 1
    else:
        result.times.append(seconds)
        result.waits.append(reply.began - started)


async def _clients(port: int, clients: int, each: int, result: Result) -> None:
    async def client() -> None:
        for _ in range(each):
            await _stream(port, result)

    await asyncio.gather(*(client() for _ in range(clients)))


def run(title: str, port: int, clients: int, each: int, processes: Mapping[str, int]) -> Result:
    """The clients start at the same moment, and each asks `each` times in a row."""

    def cpu() -> dict[str, float]:
        used = {name: meter.family_seconds(pid) for name, pid in processes.items()}
        return used | {CLIENTS: sum(os.times()[:2])}

    result, before, started = Result(), cpu(), time.monotonic()
    asyncio.run(_clients(port, clients, each, result))
    result.elapsed = time.monotonic() - started
    result.cpu = {name: seconds - before[name] for name, seconds in cpu().items()}
    expect(result.times, f"{title}: no stream came whole: {dict(result.losses)}")
    meter.say(f"  {title}: {result}")
    return result


def warm_up(*ports: int) -> None:
    """Sends one stream to each, so that no late import or login counts."""

    async def all_at_once() -> None:
        await asyncio.gather(*(_stream(port, result) for port in ports))

    result = Result()
    asyncio.run(all_at_once())
    expect(not result.lost, f"the first stream did not come whole: {dict(result.losses)}")
