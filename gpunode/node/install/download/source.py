"""A file on a server: where it is now, and what each answer says of it."""

from __future__ import annotations

import http.client
import re
import threading
from typing import NamedTuple

from gpunode.common.urls import shown
from gpunode.node.install.download.connection import Address, Connection
from gpunode.node.install.download.ranges import Range
from gpunode.node.install.download.retries import HttpRefusal

_EXPIRED = (400, 401, 403, 404, 410)  # each store has its own status for an old signature
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")


class StartOver(Exception):
    """What has arrived cannot be joined to what the server sends now."""


class RangesUnusable(StartOver):
    """The file has to come in one answer."""


class Answer(NamedTuple):
    body: http.client.HTTPResponse
    start: int
    end: int | None  # None, like the size, if the server does not say how much will come
    size: int | None  # of the whole file
    version: str | None  # changes with the file's content

    @property
    def is_range(self) -> bool:
        return self.body.status == 206


def _version(response: http.client.HTTPResponse) -> str | None:
    tag = response.getheader("ETag")
    return tag if tag and not tag.startswith("W/") else response.getheader("Last-Modified")


class Source:
    """Asks for a file's address once, and again when it expires. The Hub counts each request."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self._origin = Address.of(url, token)
        self._located: Address | None = None
        self._locating = threading.Lock()

    @property
    def host(self) -> str:
        return (self._located or self._origin).server[1]

    def forget_address(self) -> None:
        self._located = None

    def open(self, connection: Connection, wanted: Range | None) -> Answer:
        """Asks for a range, or for all. The server may send all in any case."""
        headers = {"Range": f"bytes={wanted.start}-{wanted.end - 1}"} if wanted else {}
        response = self._get(connection, headers)
        if response.status != 206:
            return Answer(response, 0, response.length, response.length, _version(response))
        if found := _CONTENT_RANGE.fullmatch(response.getheader("Content-Range", "").strip()):
            start, last, size = map(int, found.groups())
            fits = last < size and response.length in (None, last + 1 - start)
            if fits and start <= (wanted.start if wanted else 0) <= last:
                return Answer(response, start, last + 1, size, _version(response))
        raise RangesUnusable(f"{shown(self.url)} did not send the range that was asked for")

    def _get(self, connection: Connection, headers: dict[str, str]) -> http.client.HTTPResponse:
        while True:
            if located := self._located:
                try:
                    return connection.get(located, headers)
                except HttpRefusal as error:
                    if located == self._origin or error.wait or error.status not in _EXPIRED:
                        raise
            with self._locating:
                if self._located is located:  # otherwise another connection has just asked
                    # A new tuple tells the others, even if the address is the same.
                    response, found = connection.locate(self._origin, headers)
                    self._located = Address(*found)
                    return response
