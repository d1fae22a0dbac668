"""Reads the few fields of a request's JSON that routing needs, and edits what an engine gets.

Values stay as their bytes, so a body takes no more memory than its size, whatever its shape.
"""

import contextlib
import itertools
from typing import TypeVar

import msgspec
from aiohttp import web

from gpunode.router.api.buffers import STALL_SECONDS, Buffer
from gpunode.router.api.dialects import Dialect
from gpunode.router.api.errors import Refusal

MOST_BYTES = 32 << 20
_MOST_FIELDS = 500
_OPENING_BYTES = 256
# Ollama reads these in any case, so another spelling must not slip past our checks.
_CHECKED = frozenset({"model", "name", "stream", "stream_options", "keep_alive", "options"})
# With another value for any of these, Ollama loads the model again, for everyone.
_LOAD_OPTIONS = frozenset(
    {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "draft_num_predict"}
)
_STREAMS_UNASKED = ("/api/chat", "/api/generate")
_NULL = msgspec.Raw(b"null")

T = TypeVar("T")
Fields = dict[str, msgspec.Raw]


class _Key(str):
    """Makes the decoder call us for each key, so that we can stop it at too many."""


class _Part(msgspec.Struct):
    text: str = ""


# A struct that is decoded from an array skips the further items without storing them.
class _Parts(msgspec.Struct, array_like=True):
    first: _Part | None = None
    second: _Part | None = None


class _Message(msgspec.Struct):
    role: str = ""
    content: str | _Parts | None = None


class _Messages(msgspec.Struct, array_like=True):
    first: _Message | None = None
    second: _Message | None = None
    third: _Message | None = None
    fourth: _Message | None = None


def _invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def _fields(data: bytearray | msgspec.Raw, what: str) -> Fields:
    count = itertools.count(1)

    def key(kind: type, text: str) -> _Key:
        if next(count) > _MOST_FIELDS:
            raise _invalid(f"{what} has more than {_MOST_FIELDS} fields")
        return _Key(text)

    try:
        found = msgspec.json.decode(data, type=dict[_Key, msgspec.Raw], dec_hook=key)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _invalid(f"{what} must be a JSON object: {error}") from None
    return {k.casefold() if k.casefold() in _CHECKED else str(k): v for k, v in found.items()}


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


async def receive(request: web.Request, buffer: Buffer) -> None:
    too_large = Refusal(413, "request_too_large", f"a request can have {MOST_BYTES >> 20} MB")
    if (request.content_length or 0) > MOST_BYTES:
        raise too_large
    buffer.expect_room(request.content_length or 0)
    try:
        if not await buffer.fill(request.content, MOST_BYTES, STALL_SECONDS):
            raise too_large
    except TimeoutError:
        raise Refusal(408, "timeout", f"the request stalled for {STALL_SECONDS} s") from None
    except web.RequestPayloadError:
        raise _invalid("the request's body is not encoded as its headers say") from None


class Body:
    """Holds one request's JSON. An engine gets it encoded anew, so both read the same fields."""

    def __init__(self, data: bytearray, path: str, dialect: Dialect) -> None:
        self.size = len(data)
        self._fields = _fields(data, "the request")
        self.model = self._field("model", str, "a model's name")
        if path == "/api/show":  # which takes an older word too
            self.model = self.model or self._field("name", str, "a model's name")
        stream = self._field("stream", bool, "true or false")
        self.is_stream = path in _STREAMS_UNASKED if stream is None else stream
        self.hides_usage = dialect is Dialect.OPENAI and self.is_stream and self._ask_for_usage()
        self._fields.pop("keep_alive", None)
        if options := self._object("options"):
            kept = {k: v for k, v in options.items() if k.casefold() not in _LOAD_OPTIONS}
            self._fields["options"] = _raw(kept)

    def _field(self, name: str, kind: type[T], advice: str) -> T | None:
        try:
            raw = self._fields.get(name, _NULL)
            return None if raw == _NULL else msgspec.json.decode(raw, type=kind)
        except (msgspec.DecodeError, ValueError):
            raise _invalid(f"{name} must be {advice}") from None

    def _object(self, name: str) -> Fields:
        raw = self._fields.get(name, _NULL)
        return {} if raw == _NULL else _fields(raw, name)

    def _ask_for_usage(self) -> bool:
        """Makes the stream end with its token counts, and says whether the client had not."""
        options = self._object("stream_options")
        has_asked = bytes(options.get("include_usage", b"")) == b"true"
        kept = {key: value for key, value in options.items() if key.casefold() != "include_usage"}
        self._fields["stream_options"] = _raw(kept | {"include_usage": True})
        return not has_asked

    def opening(self) -> bytes | None:
        """Returns what all turns of a conversation share, or None if this is no conversation."""
        if prompt := self._fields.get("prompt"):
            return bytes(memoryview(prompt)[:_OPENING_BYTES])
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            turns = self._fields.get("messages") or self._fields.get("input", _NULL)
            for message in msgspec.structs.astuple(msgspec.json.decode(turns, type=_Messages)):
                if message and message.role == "user":
                    if not isinstance(content := message.content, _Parts):
                        return (content or "").encode()
                    return "".join(p.text for p in (content.first, content.second) if p).encode()
        return None

    def encoded(self, model: str) -> bytes:
        return msgspec.json.encode(self._fields | {"model": model})

    def release(self) -> None:
        """Lets go of the bytes, once no engine can need them again."""
        self._fields = {}
