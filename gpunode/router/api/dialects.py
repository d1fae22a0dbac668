"""Tells which API a route belongs to, and words errors as that API's clients expect them."""

import enum
from collections.abc import Mapping

import msgspec

from gpunode.router.api.errors import Refusal


class Dialect(enum.Enum):
    OPENAI = enum.auto()  # its chat and completions, which report usage only when asked
    RESPONSES = enum.auto()
    ANTHROPIC = enum.auto()
    OLLAMA = enum.auto()
    LLAMACPP = enum.auto()
    OTHER = enum.auto()  # errors are OpenAI's, and nothing is known of a stream's end


_BY_PATH = {
    "/v1/chat/completions": Dialect.OPENAI,
    "/v1/completions": Dialect.OPENAI,
    "/chat/completions": Dialect.OPENAI,
    "/v1/responses": Dialect.RESPONSES,
    "/completion": Dialect.LLAMACPP,
    "/completions": Dialect.LLAMACPP,
    "/infill": Dialect.LLAMACPP,
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def dialect_of(path: str, headers: Mapping[str, str]) -> Dialect:
    if path.startswith("/api/"):
        return Dialect.OLLAMA
    if known := _BY_PATH.get(path):
        return known
    is_anthropics = path.startswith("/v1/messages") or "anthropic-version" in headers
    return Dialect.ANTHROPIC if is_anthropics else Dialect.OTHER


def _error(dialect: Dialect, refusal: Refusal) -> dict[str, object]:
    kind, message = _ERROR_TYPES.get(refusal.status, "api_error"), refusal.message
    if dialect is Dialect.OLLAMA:
        return {"error": message}
    if dialect is Dialect.ANTHROPIC:
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "param": None, "code": refusal.code}}


def error_body(dialect: Dialect, refusal: Refusal) -> bytes:
    return msgspec.json.encode(_error(dialect, refusal))


def error_event(dialect: Dialect, refusal: Refusal) -> bytes:
    """Returns the event that ends a stream, whose status can no longer say that it failed."""
    if dialect is Dialect.OLLAMA:
        return error_body(dialect, refusal) + b"\n"
    error = _error(dialect, refusal)
    if dialect is Dialect.RESPONSES:
        # The API documents these fields, while OpenAI's client raises only on `error`.
        error |= {"type": "error", "code": refusal.code, "message": refusal.message}
    name = b"event: error\n" if dialect in (Dialect.ANTHROPIC, Dialect.RESPONSES) else b""
    return name + b"data: " + msgspec.json.encode(error) + b"\n\n"


def stream_type(dialect: Dialect) -> str:
    return "application/x-ndjson" if dialect is Dialect.OLLAMA else "text/event-stream"


def filler(dialect: Dialect) -> bytes:
    """Returns bytes that keep a stream's client waiting, and that it will ignore."""
    return b" " if dialect is Dialect.OLLAMA else b": waiting\n\n"
