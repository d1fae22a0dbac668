"""An HTTP connection that follows redirects, and stays open for the next request.

urllib closes its connection after each request, so every range would pay for a handshake and for
TCP's slow start.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple

from gpunode.common import rate_limits, urls
from gpunode.common.step_errors import SourceUnavailable
from gpunode.node.install.download.retries import HttpRefusal

NETWORK_ERRORS = (OSError, http.client.HTTPException)
STALL_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_SHORT_BODY = 1 << 16
_URL_CHARACTERS = "%/:?#[]@!$&'()*+,;="


class Address(NamedTuple):
    url: str  # with its real query, so it is never shown or stored
    login: Mapping[str, str]  # the headers that only this server may get

    @classmethod
    def of(cls, url: str, token: str | None) -> Address:
        real, login = urls.for_request(url)
        bearer = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        return cls(urllib.parse.quote(real, safe=_URL_CHARACTERS), bearer | login)

    @property
    def server(self) -> tuple[str, str]:
        parts = urllib.parse.urlsplit(self.url)
        return parts.scheme, parts.netloc.rpartition("@")[2]

    def redirected(self, location: str) -> Address:
        """Returns where a redirect leads. The login stays behind if that is another server."""
        quoted = urllib.parse.quote(location, safe=_URL_CHARACTERS, encoding="latin-1")
        new = Address(urllib.parse.urljoin(self.url, quoted), {})
        return new._replace(login=self.login) if new.server == self.server else new


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()  # reading the certificates takes longer than a handshake


def _proxy_for(scheme: str, host: str) -> Address | None:
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    url, login = urls.for_request(proxy if "://" in proxy else f"http://{proxy}")
    return Address(url, {f"Proxy-{name}": value for name, value in login.items()})


class Connection:
    """Serves one thread, though any may `interrupt` it. Errors name `url`, not its redirects."""

    def __init__(self, url: str, timeout: float = STALL_SECONDS) -> None:
        self._url, self._timeout = url, timeout
        self._http: http.client.HTTPConnection | None = None
        self._server: tuple[str, str] | None = None
        self._forwarder: Address | None = None  # a proxy that is sent whole URLs
        self._socket: socket.socket | None = None
        self._response: http.client.HTTPResponse | None = None

    def get(self, address: Address, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        return self._follow(address, headers, spare_resolvers=False)[0]

    def locate(
        self, address: Address, headers: Mapping[str, str]
    ) -> tuple[http.client.HTTPResponse, Address]:
        """Returns the answer, and an address that serves other ranges too.

        The Hub is not shown `headers`, since it would sign the address for that one range.
        """
        return self._follow(address, headers, spare_resolvers=bool(headers))

    def _follow(
        self, address: Address, headers: Mapping[str, str], spare_resolvers: bool
    ) -> tuple[http.client.HTTPResponse, Address]:
        try:
            for _ in range(_MOST_REDIRECTS):
                spared = spare_resolvers and "/resolve/" in urllib.parse.urlsplit(address.url).path
                response = self._send(address, {} if spared else headers)
                status, length = response.status, response.length
                is_short = length is not None and length < _SHORT_BODY
                if status in _REDIRECTS and (location := response.getheader("Location")):
                    address = address.redirected(location)
                elif spared and (status == 400 or (status == 200 and not is_short)):
                    spare_resolvers = False  # a mirror that has the file itself
                elif status < 300:
                    return response, address
                else:
                    break
                if is_short:
                    response.read()
        except (*NETWORK_ERRORS, ValueError) as error:
            self.close()
            # A ValueError may quote the token or a signature.
            reason = "a malformed address or token" if type(error) is ValueError else error
            raise SourceUnavailable(f"cannot reach {urls.shown(self._url)}: {reason}") from None
        self.close()
        wait = rate_limits.asked_wait(status, response.getheader)
        raise HttpRefusal(self._url, status, wait)

    def _send(self, address: Address, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        is_free = self._response is not None and self._response.isclosed()
        if is_free and address.server == self._server:
            with contextlib.suppress(ConnectionError, ssl.SSLError):  # the server hung up meanwhile
                return self._request(address, headers)
        self.close()
        self._connect(*address.server)
        return self._request(address, headers)

    def _connect(self, scheme: str, host: str) -> None:
        if scheme not in ("http", "https"):
            raise OSError(f"it leads to a URL that starts with {scheme}:")
        proxy = _proxy_for(scheme, host)
        next_scheme, next_host = proxy.server if proxy else (scheme, host)
        if "https" in (scheme, next_scheme):
            self._http = http.client.HTTPSConnection(
                next_host, timeout=self._timeout, context=_tls()
            )
        else:
            self._http = http.client.HTTPConnection(next_host, timeout=self._timeout)
        if proxy and scheme == "https":
            self._http.set_tunnel(host, headers=dict(proxy.login))
        self._server, self._forwarder = (scheme, host), proxy if scheme == "http" else None

    def _request(self, address: Address, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        assert self._http
        parts = urllib.parse.urlsplit(address.url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        sent = {"User-Agent": "gpunode", **address.login, **headers}
        if self._forwarder:
            target = f"http://{address.server[1]}{target}"
            sent.update(self._forwarder.login)
        self._http.request("GET", target, headers=sent)
        self._socket = self._http.sock
        self._response = self._http.getresponse()
        return self._response

    def interrupt(self) -> None:
        """Makes a read that waits for the server return at once."""
        if waiting := self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_RDWR)  # beneath any TLS

    def leave_to_response(self) -> None:
        """Lets the connection end when its last response is closed."""
        if self._socket:
            self._socket.close()

    def close(self) -> None:
        for part in (self._response, self._http):
            if part:
                part.close()
        self._http = self._response = self._socket = None
