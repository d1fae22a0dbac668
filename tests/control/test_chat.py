"""`chat` against servers on loopback that answer as nodes' proxies do."""

import contextlib
import http.server
import json
import threading

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.control.profile import Profile
from gpunode.control.using import chat
from tests.support.profiles import endpoint

DEAD = 1  # a port


def stream(*parts):
    return "".join(
        f"data: {json.dumps({'choices': [{'delta': {'content': p}}]})}\n\n" for p in parts
    )


HELLO = stream("He", "llo") + "data: [DONE]\n\n"


@pytest.fixture
def requests():
    return []


@pytest.fixture
def server(requests):
    """Starts a server with one answer, and returns its port."""

    def start(text=HELLO, status=200, name="Caddy"):
        class Handler(http.server.BaseHTTPRequestHandler):
            def version_string(self):
                return name

            def do_GET(self):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                requests.append((self.server.server_port, body))
                self.do_GET()

        made = servers.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        servers.callback(made.shutdown)
        return made.server_port

    with contextlib.ExitStack() as servers:
        yield start


def answers(*ports, prompts=("one",), name=None, **more):
    nodes = [endpoint(f"n{number}", port) for number, port in enumerate(ports)]
    profile = Profile(stack="s", client="c", api_key="k", endpoints=nodes, **more)
    with chat.conversation(profile, name, None, chat.Sampling(temperature=0)) as talk:
        return ["".join(talk.ask(prompt)) for prompt in prompts]


def test_a_prompt_goes_with_all_that_was_said(server, requests):
    assert answers(server(), prompts=("one", "two")) == ["Hello"] * 2
    _, last = requests[1]
    assert [message["content"] for message in last.pop("messages")] == ["one", "Hello", "two"]
    assert last == {"model": "smol", "temperature": 0, "stream": True}


@pytest.mark.parametrize(
    ("end", "error"), [("", "broke off"), ('data: {"error": "no memory"}\n\n', "failed: no memory")]
)
def test_a_begun_answer_never_ends_early_in_silence(server, end, error):
    with pytest.raises(GpunodeError, match=f"n0: .*{error}"):
        answers(server(stream("He") + end), server())


def test_a_dead_or_draining_node_is_passed_over(server, requests):
    draining, ready = server("{}", 503), server()
    assert answers(DEAD, draining, ready, prompts=("one", "two")) == ["Hello"] * 2
    assert [port for port, _ in requests] == [draining, ready, ready]


def test_without_any_answer_each_node_is_named(server):
    with pytest.raises(GpunodeError, match=r"n0: no answer .*allow_from.*\nn1: HTTP 503 wait; ask"):
        answers(DEAD, server('{"error": {"message": "wait"}}', 503))


def test_a_refused_request_goes_to_no_other_node(server):
    with pytest.raises(GpunodeError, match="n0: HTTP 400 too long"):
        answers(server("too long", 400), server())


def test_the_operators_router_is_used_if_it_runs_and_no_endpoint_is_named(server, requests):
    node, running, stranger = server(), server(name="gpunode"), server()
    for port, name in ((running, None), (running, "n0"), (stranger, None), (DEAD, None)):
        answers(node, name=name, router=endpoint("", port))
    assert [port for port, _ in requests] == [running, node, node, node]
    with pytest.raises(GpunodeError, match="only the router admits it; start gpunode router"):
        answers(router=endpoint("", DEAD), is_limited=True)
