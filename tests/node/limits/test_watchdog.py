"""What the watchdog counts as use, behind a real proxy, and when it acts."""

import contextlib
import http.server
import json
import socket
import subprocess
import threading

import httpx
import pytest

from gpunode.common import files
from gpunode.node.layout import Layout
from gpunode.node.limits import self_stop, use, watchdog
from gpunode.node.limits.clock import Moment
from gpunode.node.limits.folder import Folder
from gpunode.node.serving import loopback, proxy
from tests.support import assets
from tests.support.ports import free_port
from tests.support.stacks import eventually

COUNT = "/v1/messages/count_tokens"
SETTINGS = {"idle": 600, "max_uptime": 3600, "life": "vast:1", "is_rented": True}


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setattr(use, "_has_a_login", lambda: False)  # the tester's own
    (tmp_path / "home").mkdir()
    return Layout("user", tmp_path, tmp_path / "models")


class _Engine(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.paths.append((self.path, self.headers["Authorization"]))
        self.send_response(404 if "unknown" in self.path else 200)
        self.end_headers()
        self.wfile.write(b"first\n")
        if "slow" in self.path:
            self.server.may_end.wait()
        with contextlib.suppress(ConnectionError):
            while "endless" in self.path:
                self.wfile.write(b"x" * 65536)

    do_GET = do_POST


@contextlib.contextmanager
def proxied(layout, counts_use=True):
    """An engine behind a real Caddy. Yields the engine, and the proxy's port."""
    engine = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Engine)
    engine.paths, engine.may_end, port = [], threading.Event(), free_port()
    threading.Thread(target=engine.serve_forever, args=(0.05,), daemon=True).start()
    routes = ["POST /chat", "GET /models", "POST /api/show", "GET /v1/models", f"POST {COUNT}"]
    text, revision = proxy.configuration(port, engine.server_port, routes, ["k3y"], counts_use)
    files.write(path := layout.services / "proxy.llm/caddy.json", text)
    command = [assets.conda("caddy") / "bin/caddy", "run", "--config", path]
    home = layout.engine_home
    caddy = subprocess.Popen(command, cwd=home, env={"HOME": str(home)}, stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: proxy.running_revision(port) == revision)
        eventually(lambda: not counts_use or use.Use(layout).look() == "")
        yield engine, port
    finally:
        engine.may_end.set()
        caddy.kill()
        caddy.wait()
        engine.shutdown()


@pytest.mark.slow("Caddy and real time")
def test_only_inference_counts_as_use(layout):
    with proxied(layout) as (engine, port):
        headers, log = {"Authorization": "Bearer k3y"}, layout.engine_home / f"use-{port}.log"
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False)
        watched = use.Use(layout)

        def looks():
            return [watched.look(), watched.look()]

        replies = [client.get("/models"), client.post("/api/show"), client.post("/admin")]
        replies += [
            client.post("/chat?unknown"),
            client.post("/chat", headers={"Authorization": ""}),
        ]
        assert [reply.status_code for reply in replies] == [200, 200, 403, 404, 401]
        probes = [client.get("/v1/models"), client.get("/healthz"), client.post(COUNT)]
        assert [reply.status_code for reply in probes] == [200] * 3
        assert loopback.status_of(engine.server_port, "/metrics") == 200
        eventually(lambda: log.read_text().count("\n") == 2)
        with client.stream("GET", "/models?slow"):
            assert looks() == ["", ""]

        client.post("/chat?q=private")
        eventually(lambda: log.read_text().count("\n") == 3)
        assert looks() == ["a request", ""] and "private" not in log.read_text()
        assert engine.paths[-1] == ("/chat?q=private", None)

        with client.stream("POST", "/chat?slow") as stream:
            lines = stream.iter_lines()
            assert next(lines) == "first" and looks()[1] == "a request"
            assert looks() == ["a request"] * 2  # the engine is silent, as while it thinks
        eventually(lambda: looks() == ["", ""])  # the client has left, and the engine has not ended
        for inner in ("127.0.0.2", "127.0.0.3"):
            assert httpx.post(f"http://{inner}:{port}/chat", trust_env=False).status_code == 401


@pytest.mark.slow("Caddy and real time")
def test_a_request_counts_while_it_moves_and_not_while_it_has_stalled(layout):
    with proxied(layout) as (_, port), socket.create_connection(("127.0.0.1", port), 60) as client:
        watched = use.Use(layout)

        def moves(action):
            action()
            return watched.look() == "a request"

        def is_idle():
            return not any(watched.look() for _ in range(3))

        size, sent = 1 << 20, []
        head = "POST /chat?endless HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k3y\r\n"
        client.sendall(f"{head}Content-Length: {size}\r\n\r\n".encode())
        for _ in ("it stalls", "and goes on, and stalls again"):
            eventually(lambda: moves(lambda: sent.append(client.send(b"x"))), 30)
            eventually(is_idle, 30)

        client.sendall(b"x" * (size - sum(sent)))
        assert client.recv(12) == b"HTTP/1.1 200"
        eventually(is_idle, 30)  # it has stopped reading the answer
        eventually(lambda: moves(lambda: client.recv(1 << 20)), 30)


@pytest.mark.slow("Caddy and real time")
@pytest.mark.parametrize("kernel_tells", [True, False])
def test_a_body_that_stalls_is_no_use(layout, monkeypatch, kernel_tells):
    """It may be too long for the proxy's buffer, or the kernel may not tell what has moved."""
    monkeypatch.setattr(use, "_BUFFER", 4096)
    if not kernel_tells:
        monkeypatch.setattr(use.connections, "bytes_moved", dict)
    with proxied(layout) as (_, port), socket.create_connection(("127.0.0.1", port), 60) as client:
        watched, address = use.Use(layout), "127.0.0.3" if kernel_tells else "127.0.0.2"
        head = "POST /chat HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k3y\r\n"
        client.sendall(f"{head}Content-Length: 99999\r\n\r\n{'x' * 50000 * kernel_tells}".encode())
        open_ = (address, port, use.connections.ESTABLISHED)
        eventually(lambda: open_ in [s[:3] for s in use.connections.sockets()], 30)
        eventually(lambda: not any(watched.look() for _ in range(3)), 30)
        client.sendall(b"x" * (99999 - 50000 * kernel_tells))
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow("Caddy and real time")
def test_a_node_whose_use_is_unseen_is_never_idle(layout, monkeypatch):
    monkeypatch.setattr(watchdog.parking, "park", lambda layout: pytest.fail("it parked"))
    settings = SETTINGS | {"is_rented": False, "enforced_by": "node", "then": "park", "idle": 1e-9}
    with proxied(layout, counts_use=False):
        dog = watchdog.Watchdog(Folder(layout), settings)
        dog.tick()
        dog.tick()
    assert "cannot see whether it is idle" in files.read_json(Folder(layout).clock)["failure"]


def test_counting_is_switched_on_and_off_in_place():
    def document(counts_use):
        text, revision = proxy.configuration(
            1, 2, ["POST /chat"], ["k3y"], counts_use, own_key="own"
        )
        return json.loads(text.replace(revision, ""))

    edited = document(False)
    for is_wanted in (True, True, False, False):
        use.set_counting(is_wanted, edited)
        assert edited == document(is_wanted)


@pytest.mark.parametrize(
    ("outcomes", "is_a_resume"),
    [
        ([None], True),
        ([None, self_stop.StepError("it is being shelved")], True),
        ([self_stop.OutcomeUnknown("no reply")], True),
        ([self_stop.KeyRefused("no")], False),
    ],
)
def test_a_boot_is_a_resume_only_after_a_call_that_may_have_worked(
    layout, monkeypatch, outcomes, is_a_resume
):
    def call(key, name):
        if error := outcomes.pop(0):
            raise error

    def tick(dog, *now):
        monkeypatch.setattr(Moment, "now", lambda: Moment(*now))
        dog._next_call = 0
        dog.tick()
        return files.read_json(folder.clock)["left"]["max_uptime"]

    monkeypatch.setattr(self_stop, "call", call)
    monkeypatch.setattr("os.sync", lambda: None)
    folder = Folder(layout)
    settings = SETTINGS | {"enforced_by": "node", "then": "park", "idle": 1e6}
    dog = watchdog.Watchdog(folder, settings)
    assert tick(dog, "a", 100, 100) == 3500
    while outcomes:
        assert tick(dog, "a", 3700, 3700) == 0
    monkeypatch.setattr(self_stop, "call", lambda key, name: None)
    assert tick(watchdog.Watchdog(folder, settings), "b", 10, 3800) == (3590 if is_a_resume else 0)
