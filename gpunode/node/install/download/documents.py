"""Single requests: for small documents, and to see whether a server answers."""

from __future__ import annotations

import http.client

from gpunode.common.step_errors import SourceUnavailable
from gpunode.common.urls import shown
from gpunode.node.install.download.connection import NETWORK_ERRORS, Address, Connection
from gpunode.node.install.download.retries import HttpRefusal, Retries
from gpunode.node.job.context import Job


def open_url(url: str, token: str | None = None, timeout: float = 20) -> http.client.HTTPResponse:
    connection = Connection(url, timeout)
    response = connection.get(Address.of(url, token), {"Connection": "close"})
    connection.leave_to_response()
    return response


def why_unreachable(url: str) -> str | None:
    """Returns why the server cannot be reached, or None. Any HTTP status counts as reached."""
    try:
        open_url(url, timeout=8).close()
    except HttpRefusal:
        pass
    except SourceUnavailable as error:
        return str(error)
    return None


def read(
    url: str, token: str | None = None, job: Job | None = None
) -> tuple[str, http.client.HTTPMessage]:
    """Returns a small document and its headers. It tries again after a server's error."""
    retries = Retries(job.note if job else lambda text: None)
    while True:
        try:
            with open_url(url, token) as response:
                return response.read().decode(errors="replace"), response.headers
        except HttpRefusal as error:
            retries.wait_or_raise(error)
        except NETWORK_ERRORS as error:
            raise SourceUnavailable(f"cannot read {shown(url)}: {error}") from None
