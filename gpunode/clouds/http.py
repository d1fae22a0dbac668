"""JSON over HTTP with deadlines, one rate limit for all threads, and retries only where safe."""

import abc
import contextlib
import functools
import threading
from collections.abc import Hashable
from typing import Any, ClassVar, TypeVar, cast

import httpx
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from gpunode import web
from gpunode.clouds import pace
from gpunode.clouds.errors import CloudError, OutcomeUnknown

_TIMEOUT = httpx.Timeout(60, connect=10)
_FAILURES = 3
_THROTTLED_SECONDS = 150  # a cloud may refuse for the rest of a minute
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)

T = TypeVar("T")


@functools.cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def _without_values(error: Exception) -> str:
    """Says what is wrong with a reply, and quotes none of it, since it may hold secrets."""
    text = str(error)
    if isinstance(error, ValidationError):
        found = error.errors(include_input=False)
        text = ", ".join(" ".join(map(str, (*one["loc"], one["msg"]))) for one in found)
    return " ".join(text.split())[:300]


class Reply(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, hide_input_in_errors=True)


class _Throttled(CloudError):
    seconds = 0.0


class Api(abc.ABC):
    TITLE: ClassVar[str]

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._http = web.client(base_url=url, headers=headers, timeout=_TIMEOUT)
        self._lock = threading.Lock()
        self._next_turn: dict[str, float] = {}

    @abc.abstractmethod
    def limit(self, method: str, path: str) -> tuple[str, float]:
        """Names the rate limit that a call falls under, and the seconds between two such calls."""

    @abc.abstractmethod
    def refusal(self, status: int, body: dict[str, Any]) -> CloudError | None:
        """Turns a reply into its error, if it is one. `call` handles a plain 429 or 5xx."""

    def observe(self, headers: httpx.Headers) -> None:
        """Sees the headers of each reply, where a cloud may tell what is left of its limits."""
        return

    def call(self, method: str, path: str, *, safe: bool, **request: Any) -> Any:
        """Makes a request and returns its JSON. It repeats a sent one only if that is `safe`."""
        name, gap = self.limit(method, path)
        failures, throttled, pause = 0, 0.0, 1.0
        while True:
            self.await_turn(name, gap)
            try:
                return self._once(method, path, request)
            except _Throttled as error:
                wait = min(max(error.seconds, pause), 60)
                if (throttled := throttled + wait) > _THROTTLED_SECONDS:
                    raise
                self.hold_back(name, wait)
            except OutcomeUnknown as error:
                was_sent = not isinstance(error.__cause__, _NEVER_SENT)
                if (failures := failures + 1) == _FAILURES or (was_sent and not safe):
                    raise
                pace.sleep(pause)
            pause *= 2

    def parse(self, shape: type[T], body: Any, *keys: str | int) -> T:
        """Reads the part of a reply at `keys`. A missing part is an error, never an empty list."""
        try:
            for key in keys:
                body = body[key]
            return cast(T, _adapter(cast(Hashable, shape)).validate_python(body))
        except (LookupError, TypeError, ValidationError) as error:
            raise OutcomeUnknown(
                f"{self.TITLE}'s reply cannot be read ({_without_values(error)}); try again"
            ) from None

    def await_turn(self, name: str, gap: float) -> None:
        """Returns once `gap` seconds have passed since any thread's last turn of that name."""
        while True:
            with self._lock:
                if (wait := self._next_turn.get(name, 0) - pace.now()) <= 0:
                    self._next_turn[name] = pace.now() + gap
                    return
            pace.sleep(wait + 0.001)

    def hold_back(self, name: str, seconds: float) -> None:
        """Lets no thread have a turn of that name for so long."""
        with self._lock:
            self._next_turn[name] = max(self._next_turn.get(name, 0), pace.now() + seconds)

    def _once(self, method: str, path: str, request: dict[str, Any]) -> Any:
        try:
            response = self._http.request(method, path, **request)
        except httpx.LocalProtocolError:  # its text would show the header
            raise CloudError(f"{self.TITLE}'s API key is malformed; set it again") from None
        except web.ProxyProblem as error:
            raise OutcomeUnknown(f"{self.TITLE} cannot be asked: {error}") from error
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise OutcomeUnknown(f"{self.TITLE} does not answer ({reason}); try again") from error
        self.observe(response.headers)
        try:
            body = response.json()
        except ValueError:
            body = {"message": " ".join(response.text.split())[:200]}
        status = response.status_code
        if status >= 500:
            raise OutcomeUnknown(
                f"{self.TITLE} answers HTTP {status} to {method} {path}; try again"
            )
        if refused := self.refusal(status, body if isinstance(body, dict) else {}):
            raise refused
        if status == 429:
            throttled = _Throttled(f"{self.TITLE} keeps limiting our requests; try again later")
            with contextlib.suppress(ValueError):
                throttled.seconds = float(response.headers.get("Retry-After", ""))
            raise throttled
        return body
