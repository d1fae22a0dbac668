"""Takes the routers' requests over HTTP on loopback. No client can hold the watchdog up."""

from __future__ import annotations

import contextlib
import http.server
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any

from gpunode.common.scaling import leases
from gpunode.common.scaling.leases import Ask
from gpunode.node.layout import Layout
from gpunode.node.limits import intake, router_key
from gpunode.node.limits.desk import Desk

_LARGEST_BODY = 1 << 20
_MOST_CLIENTS = 64
_SECONDS = 10  # for a client to send its request, or to take its answer
_LONGEST_HOLDER = 200


def _ask(body: bytes) -> Ask:
    given = json.loads(body)
    holder = given["holder"]
    if not isinstance(holder, str) or not 0 < len(holder) <= _LONGEST_HOLDER:
        raise ValueError("holder is no name")
    intervals = [
        intake.checked(one["start"], one["end"], one["running"], one["usd_per_hour"])
        for one in given["intervals"]
    ]
    return {"holder": holder, "seconds": intake.amount(given["seconds"]), "intervals": intervals}


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Listener
    timeout = _SECONDS

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_POST(self) -> None:
        status, answer = self._answer()
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _answer(self) -> tuple[int, object]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return 411, {"error": "Content-Length is needed"}
        if len(length) > 10 or int(length) > _LARGEST_BODY:
            return 413, {"error": "the body is too long"}
        body, server = self.rfile.read(int(length)), self.server
        scheme, _, key = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not router_key.matches(server.layout, key):
            return 401, {"error": "the router's API key is needed"}
        if self.path not in (leases.LEASE, leases.PARK, leases.RESUME):
            return 404, {"error": "there is no such request"}
        try:
            ask = _ask(body)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            return 400, {"error": f"the body is malformed: {error!r}"}
        server.deadlines[self.connection] = float("inf")  # a drain takes its time
        try:
            return 200, server.desk.answer(self.path, ask)
        except Exception as error:
            server.log(f"a router's {self.path} failed: {error!r}")
            return 500, {"error": repr(error)}


class _Listener(socketserver.ThreadingTCPServer):
    """It is no `HTTPServer`, which would wait for a name server when it starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MOST_CLIENTS

    def __init__(self, layout: Layout, port: int, desk: Desk, log: Callable[[str], None]) -> None:
        self.layout, self.desk, self.log = layout, desk, log
        self.deadlines: dict[socket.socket, float] = {}  # of each open connection
        super().__init__(("127.0.0.1", port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self.deadlines[request] = time.monotonic() + _SECONDS
        return len(self.deadlines) <= _MOST_CLIENTS

    def shutdown_request(self, request: Any) -> None:
        self.deadlines.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        """Hangs up on those that send a byte now and then, which no timeout would catch."""
        for connection, deadline in self.deadlines.copy().items():
            if time.monotonic() > deadline:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Says nothing of a client that has left."""


class Server:
    """Listens in a thread of its own, and keeps trying if it cannot."""

    def __init__(self, layout: Layout, port: int, desk: Desk, log: Callable[[str], None]) -> None:
        self._layout, self._port, self._desk, self._log = layout, port, desk, log
        self.failure: str | None = None
        threading.Thread(target=self._run, args=(self._listen(),), daemon=True).start()

    def _listen(self) -> _Listener | None:
        try:
            listener = _Listener(self._layout, self._port, self._desk, self._log)
        except OSError as error:
            self.failure = f"it cannot listen for the router on port {self._port}: {error}"
            return None
        self.failure = None
        return listener

    def _run(self, listener: _Listener | None) -> None:
        while True:
            if listener:
                try:
                    with listener:
                        listener.serve_forever()
                except Exception as error:
                    self._log(f"it has stopped listening for the router: {error!r}")
            time.sleep(1)
            listener = self._listen()
