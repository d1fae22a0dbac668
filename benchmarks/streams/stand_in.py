"""An engine that streams the same answer to everyone: `python -m benchmarks.streams.stand_in PORT`.

It uses no HTTP library, because it shares the cores with what is measured.
"""

import asyncio
import json
import re
import sys
from typing import cast

from gpunode.common import Json

MODEL = "stand-in"
WORDS = [f" word{number}" for number in range(120)]
PAUSE_SECONDS = 0.05
PROMPT_TOKENS = 500

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
_LENGTH = re.compile(rb"(?im)^content-length: *(\d+)")
_CLOSE = re.compile(rb"(?im)^connection: *close")
_ASKS_FOR_USAGE = re.compile(rb'"include_usage": *true')


def _chunk(data: str) -> bytes:
    return f"{len(data):x}\r\n{data}\r\n".encode()


def _event(choices: list[Json], **more: Json) -> bytes:
    event = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    text = json.dumps({**event, "choices": choices, **more}, separators=(",", ":"))
    return _chunk(f"data: {text}\n\n")


_EVENTS = [_event([{"index": 0, "delta": {"content": w}, "finish_reason": None}]) for w in WORDS]
_STOP = _event([{"index": 0, "delta": {}, "finish_reason": "stop"}])
_COUNTS = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(WORDS)}
_USAGE = _event([], usage={**_COUNTS, "total_tokens": sum(_COUNTS.values())})
_DONE = _chunk("data: [DONE]\n\n") + _chunk("")
_MODELS = json.dumps({"object": "list", "data": [{"id": MODEL, "object": "model"}]})


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self._received = b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, is_whole, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not is_whole or (length and len(body) < int(length[1])):
            return
        self._received, self._closes = b"", bool(_CLOSE.search(head))
        if head.startswith(b"POST "):
            self._ending = _STOP + (_USAGE if _ASKS_FOR_USAGE.search(body) else b"") + _DONE
            self._transport.write(_HEAD % b"text/event-stream")
            self._send(0, self._loop.time())
        else:
            self._finish(_HEAD % b"application/json" + _chunk(_MODELS) + _chunk(""))

    def _send(self, number: int, due: float) -> None:
        if self._transport.is_closing():
            return
        if number == len(_EVENTS):
            self._finish(self._ending)
            return
        self._transport.write(_EVENTS[number])
        # A GPU keeps its pace however busy the cores are, so a late chunk delays no other.
        due += PAUSE_SECONDS
        self._loop.call_at(due, self._send, number + 1, due)

    def _finish(self, data: bytes) -> None:
        self._transport.write(data)
        if self._closes:
            self._transport.close()


async def _serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
