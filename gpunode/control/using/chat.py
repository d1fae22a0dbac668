"""Holds a conversation with a model, through a tunnel of its own where one is needed."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import httpx

from gpunode.common.errors import GpunodeError, suggestion
from gpunode.control.endpoints import Endpoint
from gpunode.control.profile import Profile
from gpunode.control.way import Way, refusal_of
from gpunode.remote.errors import Unreachable

_SILENCE_SECONDS = 600  # a large model may have to be loaded first
_NOT_NOW = (502, 503)  # a proxy's answers for an engine that is down, or is being changed


class _Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Sampling:
    """Holds the request's options. The engine's default applies to one that is None."""

    max_tokens: int | None = None
    temperature: float | None = None


def _parts(response: httpx.Response) -> Iterator[str]:
    """Yields the pieces of a streamed answer, and fails unless the stream ends in order."""
    if response.status_code != 200:
        kind = Unreachable if response.status_code in _NOT_NOW else GpunodeError
        raise kind(refusal_of(response))
    for line in response.iter_lines():
        data = line.removeprefix("data:").strip()
        if data == "[DONE]":
            return
        chunk = json.loads(data) if data.startswith("{") else {}
        if "error" in chunk:
            error = chunk["error"]
            said = str(error.get("message", error) if isinstance(error, dict) else error)
            raise GpunodeError(f"the answer failed: {said}")
        for choice in chunk.get("choices") or []:
            yield (choice.get("delta") or {}).get("content") or ""
    raise GpunodeError("the answer broke off; see gpunode logs")


class Conversation:
    """Sends each prompt along with all that was said before, to the first node that answers."""

    def __init__(
        self, profile: Profile, endpoints: Sequence[Endpoint], model: str, sampling: Sampling
    ) -> None:
        self._profile, self._endpoints = profile, endpoints
        self._model, self._sampling = model, sampling
        self._messages: list[_Message] = []
        self._way: Way | None = None  # that of the last answer
        self.may_wake = not endpoints[0].engine and profile.is_pooled(model)  # and so take minutes

    def close(self) -> None:
        if self._way:
            self._way.close()
            self._way = None

    def _ways(self) -> Iterator[Way]:
        if self._way:
            yield self._way
        for endpoint in self._endpoints:
            self.close()
            self._way = Way(self._profile, endpoint)
            yield self._way

    def ask(self, prompt: str) -> Iterator[str]:
        """Yields the answer in pieces, as they arrive. A failure names its node."""
        messages = [*self._messages, _Message(role="user", content=prompt)]
        options = {key: value for key, value in vars(self._sampling).items() if value is not None}
        body = {**options, "model": self._model, "messages": messages, "stream": True}
        failures, parts = dict[str, str](), list[str]()
        for way in self._ways():
            try:
                with (
                    way.http(_SILENCE_SECONDS) as http,
                    http.stream("POST", "/v1/chat/completions", json=body) as response,
                ):
                    for part in _parts(response):
                        parts.append(part)
                        yield part
            except (httpx.HTTPError, GpunodeError) as error:
                # Another node would start a begun answer anew, or refuse the request alike.
                if any(parts) or not isinstance(error, httpx.HTTPError | Unreachable):
                    raise GpunodeError(way.failure(error)) from None
                failures[way.endpoint.title] = way.failure(error)
            else:
                self._messages = [*messages, _Message(role="assistant", content="".join(parts))]
                return
        raise Unreachable("\n".join(failures.values()))


def _runs(router: Endpoint) -> bool:
    """Says whether `gpunode router` listens on the router's port. The question carries no key."""
    try:
        answer = httpx.get(f"{router.origin}/healthz", timeout=5, trust_env=False)
    except httpx.HTTPError:
        return False
    return bool(answer.headers.get("Server") == "gpunode")


def _without_the_router(profile: Profile, model: str) -> list[Endpoint]:
    if profile.is_limited:
        raise GpunodeError(
            f"{profile.client} has limits, so only the router admits it; start gpunode router"
        )
    found = [endpoint for endpoint in profile.endpoints if model in endpoint.models]
    if not found and profile.is_pooled(model):
        raise GpunodeError(f"only the router serves and wakes {model}; start gpunode router")
    if not found:
        profile.expect_not_parked(None, model)
        profile.matching(None)
        known = [name for endpoint in profile.endpoints for name in endpoint.models]
        raise GpunodeError(f"no running node serves {model}; {suggestion(model, known)}")
    return sorted(found, key=lambda endpoint: endpoint.had_a_problem)


@contextlib.contextmanager
def conversation(
    profile: Profile, name: str | None, model: str | None, sampling: Sampling
) -> Iterator[Conversation]:
    """Talks to `Profile.choices`, or to the nodes if the operator's router is not running."""
    endpoints = profile.choices(name, model)
    first = endpoints[0]
    if not (model := model or next(iter(first.models), None)):
        owner = "the stack" if not first.engine else first.names[0]
        raise GpunodeError(f"{owner} has no model; add one to the stack file")
    if not first.node and not _runs(first):
        endpoints = _without_the_router(profile, model)
    with contextlib.closing(Conversation(profile, endpoints, model, sampling)) as talk:
        yield talk
