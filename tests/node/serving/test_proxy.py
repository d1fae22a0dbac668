import contextlib
import http.server
import json
import subprocess
import threading

import httpx
import pytest

from gpunode.node.access import gateway
from gpunode.node.serving import proxy
from tests.support import assets
from tests.support.ports import free_port
from tests.support.stacks import eventually

KEY, PAGE = "a-clients.key", "https://chat.example.com"
WITH_KEY = {"x-api-key": KEY}


def test_every_server_may_answer_while_it_still_reads_the_request():
    counting = proxy.configuration(1000, "127.0.0.1:1001", ["POST /v1/x"], ["key"], True)
    params = {"port": 443, "inner_port": 1002, "metrics": {}}
    outer = gateway.configuration(params, {"api_keys": {"ann": "key"}}, [], {"llm": 1000})
    texts = (counting[0], outer[0])
    servers = [s for text in texts for s in json.loads(text)["apps"]["http"]["servers"].values()]
    assert [server["enable_full_duplex"] for server in servers] == [True] * 5


class _Engine(http.server.BaseHTTPRequestHandler):
    """Answers with the headers that it got, and with the status that the query names."""

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        wish = self.path.partition("?")[2] or "200"
        if wish == "break":
            return
        self.send_response(200 if wish == "cut" else int(wish))
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Access-Control-Allow-Credentials", "true")
        if wish == "cut":
            self.send_header("Content-Length", "9999")
        self.end_headers()
        self.wfile.write(str(self.headers).encode())


@contextlib.contextmanager
def proxied(folder, keys=(KEY,), **options):
    """Yields a client of a real Caddy, and the engine behind that."""
    engine = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Engine)
    threading.Thread(target=engine.serve_forever, args=(0.05,), daemon=True).start()
    port, routes = free_port(), ["POST /chat", "GET /v1/models/*"]
    text, revision = proxy.configuration(port, engine.server_port, routes, list(keys), **options)
    (folder / "caddy.json").write_text(text)
    command = [assets.conda("caddy") / "bin/caddy", "run", "--config", "caddy.json"]
    with (folder / "log").open("w") as log:
        caddy = subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stderr=log)
    try:
        eventually(lambda: proxy.running_revision(port) == revision, 30)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            eventually(lambda: client.post("/chat", headers=WITH_KEY).status_code != 503)
            yield client, engine
    finally:
        caddy.kill()
        caddy.wait()
        engine.shutdown()


@pytest.mark.slow("Caddy")
@pytest.mark.parametrize("counts_use", [False, True])
def test_no_request_follows_one_whose_body_an_engine_may_have_left_unread(tmp_path, counts_use):
    with proxied(tmp_path, counts_use=counts_use) as (client, _):
        for status, told in {200: None, 404: "close", 500: "close"}.items():
            reply = client.post(f"/chat?{status}", headers=WITH_KEY)
            assert (reply.status_code, reply.headers.get("Connection")) == (status, told)


@pytest.mark.slow("Caddy")
def test_a_key_is_taken_in_each_usual_form_and_goes_no_further(tmp_path):
    with proxied(tmp_path, described=["org/a.b{env.HOME}"]) as (client, _):
        good = [{"Authorization": f"{word} {KEY}"} for word in ("Bearer", "bearer", "BEARER")]
        for headers in [*good, WITH_KEY, WITH_KEY | {"Authorization": "Bearer unused"}]:
            reply = client.post("/chat", headers=headers)
            assert reply.status_code == 200 and KEY not in reply.text
        wrong = [KEY.upper(), KEY[:-1], f"{KEY}x", f"x{KEY}", KEY.replace(".", "x"), ""]
        bad = [{"x-api-key": key} for key in wrong] + [{"Authorization": KEY}, {}]
        bad += [{"Authorization": f"Bearer {key}".strip()} for key in wrong]
        assert {client.post("/chat", headers=headers).status_code for headers in bad} == {401}

        # Now and then, the unread body would break the connection's next request.
        assert client.post("/admin", headers=WITH_KEY, json=[]).headers["Connection"] == "close"
        assert client.post("/chat", content=b"x" * (8 << 20)).status_code == 401

        for reply in (client.get("/healthz"), client.head("/")):
            assert (reply.status_code, reply.text) == (200, "")
        assert client.get("/_running/answers").status_code == 401
        assert client.get("/_running/answers", headers=WITH_KEY).status_code == 403
        model = client.get("/v1/models/org%2Fa.b{env.HOME}", headers=WITH_KEY)
        assert model.json()["id"] == "org/a.b{env.HOME}"

        with pytest.raises(httpx.RemoteProtocolError):
            client.post("/chat?cut", headers=WITH_KEY)
        eventually(lambda: "incomplete response" in (tmp_path / "log").read_text(), 30)
        assert KEY not in (tmp_path / "log").read_text()


@pytest.mark.slow("Caddy")
def test_a_proxy_without_clients_admits_nobody(tmp_path):
    with proxied(tmp_path, keys=()) as (client, _):
        tries = [{"x-api-key": ""}, {"Authorization": "Bearer"}, WITH_KEY]
        assert {client.post("/chat", headers=headers).status_code for headers in tries} == {401}


@pytest.mark.slow("Caddy")
@pytest.mark.parametrize(("counts_use", "origin"), [(False, PAGE), (True, PAGE), (False, "*")])
def test_only_listed_pages_may_read_answers_and_refusals(tmp_path, counts_use, origin):
    def cors(reply):
        return {k: v for k, v in reply.headers.items() if k.startswith("access-control-")}

    with proxied(tmp_path, counts_use=counts_use, origins=[origin]) as (client, engine):
        page = {"Origin": PAGE}
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a,b"}
        preflight = client.options("/chat", headers=page | asks)
        assert preflight.status_code == 204
        always = {
            "access-control-allow-origin": PAGE,
            "access-control-expose-headers": "Retry-After",
        }
        assert cors(preflight) == always | {
            "access-control-allow-methods": "POST",
            "access-control-allow-headers": "x-a,b",
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        }
        if origin != "*":
            other = {"Origin": f"{PAGE}.other.example"}
            assert client.options("/chat", headers=other | asks).status_code == 401
            assert cors(client.post("/chat", headers=other | WITH_KEY)) == {}

        paths = ("/chat", "/admin", "/chat?503", "/chat?break")
        replies = [client.post(path, headers=page | WITH_KEY) for path in paths]
        engine.shutdown()
        engine.server_close()
        replies += [client.post("/chat", headers=page | key) for key in (WITH_KEY, {})]
        assert [reply.status_code for reply in replies] == [200, 403, 503, 502, 503, 401]
        assert [cors(reply) for reply in replies] == [always] * 6
        assert [replies[n].headers["Retry-After"] for n in (2, 4)] == ["2", "2"]
        kinds = [replies[n].json()["error"]["type"] for n in (3, 4)]
        assert kinds == ["bad_gateway", "service_unavailable"]
        assert client.get("/healthz").status_code == 200
