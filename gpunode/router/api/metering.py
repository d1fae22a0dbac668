"""Reads the engine's own token counts from an answer, and sees whether a stream ended in order."""

import msgspec

from gpunode.router.api.dialects import Dialect

_BYTES_A_TOKEN = 4  # for an estimate; about right for English
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_ABSENT = msgspec.Raw(b"null")


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    # Anthropic's API leaves these out of `input_tokens`, and the others do not.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Event(msgspec.Struct):
    """Holds the fields that we read of an event or a whole answer, in any dialect."""

    type: str | None = None
    usage: _Usage | None = None
    choices: list[msgspec.Raw] | None = None
    message: msgspec.Raw = _ABSENT
    response: msgspec.Raw = _ABSENT
    error: msgspec.Raw = _ABSENT
    done: bool | None = None  # these three are Ollama's
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    stop: bool | None = None  # and these llama.cpp's
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None


_decoder = msgspec.json.Decoder(_Event)


def _decoded(data: bytes | bytearray | msgspec.Raw) -> _Event:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _Event()


class Meter:
    """Follows one answer. With `hides_usage` it removes the chunk that only we asked for."""

    def __init__(self, dialect: Dialect, request_bytes: int, hides_usage: bool) -> None:
        self._request_bytes, self._hides_usage = request_bytes, hides_usage
        self._is_lines = dialect is Dialect.OLLAMA
        self._rest = b""
        self._input = self._output = self._events = 0
        self.has_ended = dialect is Dialect.OTHER

    @property
    def unfinished_bytes(self) -> int:
        return len(self._rest)

    @property
    def tokens(self) -> tuple[int, int]:
        """Returns the input and output tokens. What the engine did not tell is estimated.

        Without the estimate, a client could pass any quota by leaving just before the end.
        """
        if self.has_ended and self._input:
            return self._input, self._output
        inputs = self._input or self._request_bytes // _BYTES_A_TOKEN
        return inputs, max(self._output, self._events)

    def read_whole(self, answer: bytes | bytearray) -> None:
        self._count(_decoded(answer))
        self.has_ended = True

    def feed(self, data: bytes) -> bytes:
        """Returns the events that are now whole, so that an error can follow them at any time."""
        data, end = self._rest + data, b"\n" if self._is_lines else b"\n\n"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        *events, self._rest = data.split(end)
        return b"".join([event + end for event in events if self._passes(event)])

    def finish(self) -> bytes:
        """Returns a last event that lacks only its line end."""
        if not self._rest.strip():
            return b""
        last = self.feed(b"\n" if self._is_lines else b"\n\n")
        return last if self.has_ended else b""

    def _passes(self, text: bytes) -> bool:
        data = (text if self._is_lines else text.partition(b"data:")[2]).strip()
        if data == b"[DONE]":
            self.has_ended = True
        elif data:
            event = _decoded(data)
            self._events += 1
            self._count(event)
            is_last = event.done or event.stop or event.type in _LAST_EVENTS
            if is_last or event.type == "error" or event.error != _ABSENT:
                self.has_ended = True
            return not (self._hides_usage and event.usage and event.choices == [])
        return True

    def _count(self, event: _Event) -> None:
        """Keeps the last count that is not zero, since some engines send zeros before it."""
        usage = event.usage
        if event.type == "message_start":
            usage = _decoded(event.message).usage
        elif event.type in _LAST_EVENTS:
            usage = _decoded(event.response).usage
        inputs = event.prompt_eval_count or event.tokens_evaluated
        outputs = event.eval_count or event.tokens_predicted
        if usage:
            cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            inputs = (usage.prompt_tokens or usage.input_tokens or 0) + cached
            outputs = usage.completion_tokens or usage.output_tokens
            if not (inputs or outputs):  # as some engines count for a reranker
                inputs = usage.total_tokens
        self._input, self._output = inputs or self._input, outputs or self._output
