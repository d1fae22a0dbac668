"""What the simulators share: routing, switches for faults, and interrupting any one call."""

import collections
import contextlib
import http.server
import json
import re
import threading
import time
import urllib.parse
from dataclasses import dataclass

from tests.support import servers
from tests.support.machines.guests import Guest

ALWAYS = float("inf")
TIME_SCALE = 0.05  # for the tests that go through Pulumi


class Answer(Exception):
    """Any reply but a plain 200."""

    def __init__(self, status, body, **headers):
        self.status, self.body, self.headers = status, body, headers


class Dropped(Exception):
    """The connection ends without a reply."""


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: object


def route(method, pattern):
    def decorate(function):
        function.route = (method, re.compile(pattern))
        return function

    return decorate


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = dict(urllib.parse.parse_qsl(url.query))
        request = Request(self.command, url.path, query, self.headers, json.loads(data or "null"))
        try:
            answer = Answer(200, self.server.simulator.serve(request))
        except Answer as other:
            answer = other
        except Dropped:
            self.close_connection = True
            return
        is_text = isinstance(answer.body, str)
        body = (answer.body if is_text else json.dumps(answer.body)).encode()
        usual = {"Content_Type": "text/plain" if is_text else "application/json"}
        usual["Content_Length"] = len(body)
        if answer.status == 204:
            body, usual = b"", {}
        self.send_response(answer.status)
        for name, value in (usual | answer.headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


class Simulator:
    """With `hosts`, machines are real hosts. Without, `log_in` says what a login would meet."""

    FAULTS: tuple

    def __init__(self, hosts=None, clock=lambda: time.monotonic() / TIME_SCALE):
        self.hosts, self.clock = hosts, clock
        self.lock = threading.RLock()
        self._routes = [
            (*function.route, getattr(self, name))
            for name, function in vars(type(self)).items()
            if hasattr(function, "route")
        ]
        self._threads, self._guests = [], []
        self.reset()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.simulator = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        servers.close(self._server)
        for thread in self._threads:
            thread.join()
        for guest in self._guests:
            guest.delete()

    def new_guest(self, kind):
        self._guests.append(Guest(self.hosts, kind, [self._server.server_port]))
        return self._guests[-1]

    def reset(self):
        self.accounts = {"key": 1}  # by API key; all that is simulated belongs to account 1
        self.listing_delay = 0
        self.calls, self.throttled, self.created = [], 0, 0
        self.starts = collections.Counter()  # the calls that asked for one, by the machine's id
        self.charged = {}  # dollars by the machine's id, in place of what it has run up
        self._run_up, self._metered = collections.Counter(), self.clock()
        self.interruptions = {}  # by the number of a call
        self.after_call = lambda request: None
        self._faults = {}

    def switch_on(self, name, times=ALWAYS):
        assert name in self.FAULTS
        self._faults[name] = times

    def switch_off(self, name):
        del self._faults[name]

    def strikes(self, name):
        assert name in self.FAULTS
        struck = self._faults.get(name, 0) > 0
        if struck:
            self._faults[name] -= 1
        return struck

    def meter(self, prices):
        """Charges each machine, at its price an hour, for the time since the last call of this."""
        before, self._metered = self._metered, self.clock()
        for number, price in prices.items():
            self._run_up[number] += price * (self._metered - before) / 3600

    def charges(self):
        """Returns each machine's whole cost, since no test lasts longer than a cloud's period."""
        return {**self._run_up, **self.charged}

    def in_background(self, work):
        self._threads.append(thread := threading.Thread(target=work))
        thread.start()

    def changes(self):
        """The calls that asked for a change."""
        return [
            f"{c.method} {c.path}"
            for c in self.calls
            if c.method != "GET" and "bundles" not in c.path
        ]

    def serve(self, request):
        with self.lock:
            interruption = self.interruptions.get(len(self.calls))
            self.calls.append(request)
            if interruption == "429":
                raise Answer(429, "too many requests")
            if interruption == "500 before":
                raise Answer(500, {"message": "Internal Server Error"})
            try:
                self.advance()
                reply = self._dispatch(request)
            except Answer as answer:
                if not interruption and answer.status not in (201, 204):
                    raise
                reply = answer
        self.after_call(request)
        if interruption == "500 after":
            raise Answer(500, {"message": "Internal Server Error"})
        if interruption:
            raise Dropped
        if isinstance(reply, Answer):
            raise reply
        return json.loads(json.dumps(reply))

    def _dispatch(self, request):
        request.account = self.admit(request)
        for method, pattern, function in self._routes:
            if method == request.method and (found := pattern.fullmatch(request.path)):
                return function(request, *(int(g) if g.isdigit() else g for g in found.groups()))
        raise Answer(404, "Not Found")
