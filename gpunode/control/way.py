"""Reaches one endpoint or router of a profile, through a tunnel of its own where one is needed."""

import contextlib
import ssl
from collections.abc import Iterator

import httpx

from gpunode.common.errors import GpunodeError
from gpunode.control.endpoints import Endpoint
from gpunode.control.profile import Profile
from gpunode.remote.errors import Unreachable
from gpunode.remote.tunnel import Tunnel

_LOGIN_SECONDS = 60  # ssh gives up sooner, unless it waits for a passphrase
_ASK = "ask whether your address is in allow_from, and for a new profile"
_ADVICE = {
    "tunnel": _ASK,
    "https": _ASK,
    "wireguard": f"bring the profile's WireGuard file up; if it is, {_ASK}",
}


def refusal_of(answer: httpx.Response) -> str:
    """Returns the status of a failed request, and its error's message or else its body."""
    said = answer.read().decode(errors="replace").strip()
    with contextlib.suppress(ValueError, LookupError, TypeError):
        said = str(answer.json()["error"]["message"])
    return f"HTTP {answer.status_code} {said[:300]}".strip()


class Way:
    """Starts to log in when it is made. The caller closes it."""

    def __init__(self, profile: Profile, endpoint: Endpoint) -> None:
        self.profile, self.endpoint = profile, endpoint
        self._news = ""
        is_tls = endpoint.access == "https" and not endpoint.login
        try:
            self.tls: ssl.SSLContext | bool = profile.tls(endpoint) if is_tls else True
        except (ssl.SSLError, KeyError):
            raise GpunodeError("the profile's certificates are damaged; ask for another") from None
        self._tunnel = None
        if endpoint.login:
            self._tunnel = Tunnel(endpoint.login, endpoint.port, 0, self._note).__enter__()

    def _note(self, news: str) -> None:
        self._news = news

    def close(self) -> None:
        if self._tunnel:
            self._tunnel.__exit__()

    def origin(self, seconds: float = _LOGIN_SECONDS) -> str:
        """Returns the URL without its final /v1. Ask before each request, which carries a key."""
        if not self._tunnel:
            return self.endpoint.origin
        if not self._tunnel.wait(seconds, or_problem=True):
            raise Unreachable(self._tunnel.problem or "its SSH connection is not open yet")
        return f"http://127.0.0.1:{self._tunnel.local_port}"

    def failure(self, error: Exception) -> str:
        """Says why a request got no answer, and what to do."""
        is_told = isinstance(error, GpunodeError)
        cause = str(error) if is_told else self._news or f"no answer ({error})"
        fix = "see gpunode status" if self.profile.is_operators else _ADVICE[self.endpoint.access]
        # A cause with a fix of its own needs no second one.
        return f"{self.endpoint.title}: {cause}" + ("" if "; " in cause else f"; {fix}")

    @contextlib.contextmanager
    def http(self, seconds: float) -> Iterator[httpx.Client]:
        """Yields a client with the profile's key, which waits `seconds` for a silent server."""
        self._news = ""
        with httpx.Client(
            base_url=self.origin(),
            verify=self.tls,
            headers={"Authorization": f"Bearer {self.profile.api_key}"},
            timeout=httpx.Timeout(seconds, connect=10),
            trust_env=False,  # a proxy must not see the key
        ) as http:
            yield http
