"""HTTP from the operator's machine, through the proxy that its environment names.

The libraries' own readings of the variables differ, and fail on usual values such as `socks://` and
`fd00::/8`, even for requests that need no proxy.
"""

import contextlib
import functools
import ipaddress
import os
import re
import socket
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx
import socksio

# With the h, the proxy resolves names. GNOME writes a plain `socks`.
_SCHEMES = {"http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5h"
)


class ProxyProblem(httpx.ConnectError):
    """The proxy failed before anything was sent. The text gives the fix, and no password."""


class Proxy(NamedTuple):
    variable: str
    url: str

    def problem(self, reason: object) -> ProxyProblem:
        place = urllib.parse.urlsplit(self.url).netloc.rpartition("@")[2]
        return ProxyProblem(
            f"there is no connection through the proxy {place} of {self.variable} ({reason}); "
            f"start it, correct or unset {self.variable}, or add the host to no_proxy"
        )


def _is_exempt(host: str, port: int, entry: str) -> bool:
    """Says whether an entry of `no_proxy` covers a host.

    An entry is `*`, an address, a network, or a domain with all below it. It may have a port.
    """
    entry = entry.lower().rpartition("://")[2]
    if found := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        if int(found[2]) != port:
            return False
        entry = found[1]
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(re.sub(r"[][]", "", entry), False)
    return entry == "*" or f".{host}".endswith(f".{entry.strip('*./')}")


def proxy_for(url: str) -> Proxy | None:
    """Returns the proxy for a URL. Loopback gets none, since it would mean the proxy's host."""
    parts = urllib.parse.urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if any(_is_exempt(host, port, entry) for entry in ("127.0.0.0/8", "localhost", "::1")):
        return None
    named = urllib.request.getproxies()
    exempt = re.findall(r"[^,\s]+", named.get("no", ""))
    kind = next((kind for kind in (parts.scheme, "all") if named.get(kind, "").strip()), None)
    if not kind or any(_is_exempt(host, port, entry) for entry in exempt):
        return None
    variables = (f"{kind}_proxy", f"{kind}_proxy".upper())
    variable = next(filter(os.environ.get, variables), "the system's proxy setting")
    scheme, _, place = named[kind].strip().rpartition("://")
    with contextlib.suppress(KeyError, ValueError, httpx.InvalidURL):
        address = f"{_SCHEMES[scheme.lower() or 'http']}://{place.rstrip('/')}"
        if httpx.URL(address).host and urllib.parse.urlsplit(address).port != 0:
            return Proxy(variable, address)
    raise ProxyProblem(
        f"{variable} names no proxy that can be used; "
        "write http://HOST:PORT or socks5://HOST:PORT, or unset it"
    )


@contextlib.contextmanager
def _bounded_handshake(request: httpx.Request) -> Iterator[None]:
    """Hangs up on a silent SOCKS proxy, for which httpcore would wait for ever."""
    timers: list[threading.Timer] = []

    def hang_up(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("setup_socks5_connection.started"):
            connection = details["stream"].get_extra_info("socket")
            seconds = request.extensions["timeout"]["connect"]
            timers.append(threading.Timer(seconds, hang_up, [connection]))
            timers[-1].start()
        elif timers:
            timers.pop().cancel()

    request.extensions["trace"] = trace
    try:
        yield
    finally:
        trace("ended", {})


class _Transport(httpx.BaseTransport):
    """Chooses a proxy for each request anew, since a redirect may lead to another host."""

    def __init__(self, verify: ssl.SSLContext | bool) -> None:
        self._verify = verify
        self._ways: dict[tuple[Proxy | None, bool], httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def _way(self, proxy: Proxy | None, is_plain: bool) -> httpx.HTTPTransport:
        with self._lock:
            if (proxy, is_plain) not in self._ways:
                # Reading the authorities is slow, so plain HTTP gets a context that trusts none.
                verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else self._verify
                url = proxy.url if proxy else None
                self._ways[proxy, is_plain] = httpx.HTTPTransport(verify=verify, proxy=url)
            return self._ways[proxy, is_plain]

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy = proxy_for(str(request.url))
        way = self._way(proxy, request.url.scheme == "http")
        if not proxy:
            return way.handle_request(request)
        try:
            with _bounded_handshake(request):
                reply = way.handle_request(request)
        except socksio.ProtocolError:
            raise proxy.problem("it does not speak SOCKS 5") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise proxy.problem(str(error) or "no answer") from None
        if reply.status_code == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
            reply.close()
            raise proxy.problem("it wants a login")
        return reply

    def close(self) -> None:
        for way in self._ways.values():
            way.close()


def client(verify: ssl.SSLContext | bool = True, **options: Any) -> httpx.Client:
    return httpx.Client(transport=_Transport(verify), **options)


def route(session: Any) -> None:
    """Makes a session of `requests` choose its proxies in the same way."""
    import requests

    def send(original: Any, request: requests.PreparedRequest, **options: Any) -> Any:
        proxy = proxy_for(str(request.url))
        try:
            return original(request, **options | {"proxies": {"all": proxy.url} if proxy else {}})
        except requests.exceptions.SSLError:
            raise
        except requests.ConnectionError as error:
            # urllib3 wraps only what failed before the request was sent. The rest may have arrived.
            if proxy and hasattr(error.args[0], "reason"):
                raise proxy.problem("it does not answer, or refuses") from None
            raise

    for adapter in set(session.adapters.values()):
        adapter.send = functools.partial(send, adapter.send)
