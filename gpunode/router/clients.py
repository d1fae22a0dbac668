"""Tells who is calling, and holds each client to its limits."""

import contextlib
import datetime
import hashlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpunode.common.models.ollama_names import plain_name
from gpunode.common.params.router import ClientLimits, TableClient
from gpunode.router.api.errors import Refusal
from gpunode.router.usage import Usage

_DAY = 86_400


class Caller(NamedTuple):
    name: str
    key: str
    limits: ClientLimits

    def may_use(self, model: str) -> bool:
        allowed = self.limits.get("models")
        return allowed is None or plain_name(model) in map(plain_name, allowed)


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def offered_keys(headers: Mapping[str, str]) -> list[str]:
    """Returns the keys of a request. Anthropic's client may send one in each header."""
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip() for key in keys if key.strip()]


def no_valid_key() -> Refusal:
    return Refusal(401, "invalid_api_key", "a valid API key is needed")


class Clients:
    def __init__(self, usage: Usage, clock: Callable[[], float] = time.time) -> None:
        self._usage, self._clock = usage, clock
        self._by_digest: dict[str, tuple[str, ClientLimits]] = {}
        self._starts: defaultdict[str, deque[float]] = defaultdict(deque)
        self.running: Counter[str] = Counter()

    def follow(self, clients: Mapping[str, TableClient]) -> None:
        self._by_digest = {c["key_sha256"]: (name, c["limits"]) for name, c in clients.items()}

    def find(self, keys: list[str]) -> Caller | None:
        """Returns the client that has one of the keys. An expired one is refused."""
        for key in keys:
            if found := self._by_digest.get(key_digest(key)):
                name, limits = found
                if self._clock() >= (expires := limits.get("expires", float("inf"))):
                    moment = datetime.datetime.fromtimestamp(expires, datetime.UTC)
                    text = f"the key of {name} expired on {moment:%Y-%m-%d at %H:%M} UTC"
                    raise Refusal(401, "expired_api_key", text)
                return Caller(name, key, limits)
        return None

    def expect_quota(self, caller: Caller) -> None:
        """Refuses a client that may start no request now, and tells it how long to wait."""
        name, limits, now = caller.name, caller.limits, self._clock()
        if (most := limits.get("tokens_per_day")) and (
            self._usage.tokens(name, now - now % _DAY) >= most
        ):
            text = f"{name} has used its {most} tokens for today, which ends at midnight UTC"
            raise Refusal(429, "tokens_per_day", text, _DAY - now % _DAY)
        starts = self._starts[name]
        # A start in the future means that the clock was set back.
        while starts and not now - 60 < starts[0] <= now:
            starts.popleft()
        if (most := limits.get("requests_per_minute")) and len(starts) >= most:
            text = f"{name} can start {most} requests a minute"
            raise Refusal(429, "requests_per_minute", text, starts[-most] + 60 - now)
        if (most := limits.get("concurrent")) and self.running[name] >= most:
            raise Refusal(429, "concurrent", f"{name} can run {most} requests at once", 1)

    @contextlib.contextmanager
    def admitted(self, caller: Caller) -> Iterator[None]:
        """Counts one request of the client's while the block lasts, or refuses it."""
        self.expect_quota(caller)
        if "requests_per_minute" in caller.limits:
            self._starts[caller.name].append(self._clock())
        self.running[caller.name] += 1
        try:
            yield
        finally:
            self.running[caller.name] -= 1
