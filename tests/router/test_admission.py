import time

import httpx
import ollama
import openai
import pytest

from gpunode.router.api.errors import Refusal
from gpunode.router.clients import Clients, key_digest
from gpunode.router.usage import Usage
from tests.router.rig import CHAT, NODE_KEY, question
from tests.support.calendar_days import one_day_for
from tests.support.stacks import PLAIN_HTTP, eventually

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_key_comes_in_any_usual_header_and_never_reaches_an_engine(rig):
    engine = rig.add_engine("a")
    for headers, status in [
        ({"Authorization": "BEARER gn-ann"}, 200),
        ({"x-api-key": "gn-ann", "Cookie": "a=gn-ann"}, 200),
        ({"Authorization": "Bearer other", "x-api-key": "gn-ann"}, 200),
        ({"Authorization": "Basic gn-ann"}, 401),
        ({"Authorization": f"Bearer {NODE_KEY}x"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({}, 401),
    ]:
        answer = httpx.post(rig.url + CHAT, json=question(), headers=headers, **PLAIN_HTTP)
        assert answer.status_code == status, headers
    assert len(engine.requests) == 3
    assert "gn-ann" not in str([dict(headers) for _, headers, _ in engine.requests])


def test_without_a_key_only_the_health_is_told(rig):
    rig.add_engine("a")
    with httpx.Client(base_url=rig.url, **PLAIN_HTTP) as http:
        assert (http.get("/healthz").text, http.head("/").status_code) == ("ok", 200)
        assert http.get("/healthz").headers["Server"] == "gpunode"
        for path in ("/v1/models", "/v1/models/smol", "/api/tags", "/api/ps", "/metrics", "/x"):
            assert http.get(path).status_code == 401
        assert http.get("/_router/usage").status_code == 401
    assert rig.http.get("/_router/status").status_code == 403


@pytest.mark.slow("the makers' clients")
def test_each_official_client_shows_the_models_that_exist(rig):
    import anthropic  # it takes seconds, which every worker would pay

    rig.add_engine("a", ["smol", "Coder:latest"])
    told = "no model smal; the models are: Coder:latest, smol"
    chat = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="gn-ann", max_retries=0)
    with pytest.raises(openai.NotFoundError, match=told) as caught:
        chat.chat.completions.create(model="smal", messages=HELLO)
    assert caught.value.code == "model_not_found"
    claude = anthropic.Anthropic(base_url=rig.url, api_key="gn-ann", max_retries=0)
    with pytest.raises(anthropic.NotFoundError, match=told) as caught:
        claude.messages.create(model="smal", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"
    llama = ollama.Client(rig.url, headers=rig.key("ann"))
    with pytest.raises(ollama.ResponseError, match=f"^there is {told}"):
        llama.chat("smal", HELLO)
    names = ["Coder:latest", "smol"]
    assert [m.id for m in chat.models.list()] == [m.id for m in claude.models.list()] == names
    assert [model.model for model in llama.list().models] == names
    assert chat.models.retrieve("coder").id == "Coder:latest"


def test_a_route_leads_only_to_engines_that_have_it(rig):
    chat_only = rig.add_engine("a", ["smol", "big"], routes=[f"POST {CHAT}"])
    native = rig.add_engine("b", routes=[f"POST {CHAT}", "POST /api/chat", "/extra/*"])
    for _ in range(5):
        assert rig.ask(question(stream=False), path="/api/chat").status_code == 200
    assert rig.ask({"prompt": "the only model"}, path="/extra/x?a=%20b").status_code == 200
    assert native.requests[-1][::2] == (
        "/extra/x?a=%20b",
        {"prompt": "the only model", "model": "smol"},
    )
    refused = rig.ask(question(model="big"), path="/api/chat")
    assert refused.json()["error"].endswith("has no POST /api/chat; the models that do: smol")
    assert rig.ask(path="/api/delete").status_code == 403
    assert rig.ask({"messages": []}).json()["error"]["message"] == "model must be one of: big, smol"
    assert not chat_only.requests


def test_a_client_gets_only_its_own_models_however_it_spells_the_field(rig):
    engine = rig.add_engine("a", ["smol:latest", "big"])
    rig.add_client("ci", models=["SMOL"])
    listed = rig.http.get("/v1/models", headers=rig.key("ci")).json()["data"]
    assert [model["id"] for model in listed] == ["smol:latest"]
    assert rig.ask(question(model="big"), "ci").status_code == 403
    assert rig.ask(question(MODEL="big"), "ci").status_code == 403
    assert rig.ask({"name": "big"}, "ci", "/api/show").status_code == 403
    assert rig.http.get("/props?model=big", headers=rig.key("ci")).status_code == 403
    assert rig.http.get("/metrics", headers=rig.key("ci")).status_code == 403
    doubled = b'{"Model": "big", "model": "big", "metadata": {"model": "big"}, "model": "smol"}'
    assert rig.http.post(CHAT, content=doubled, headers=rig.key("ci")).status_code == 200
    sent = {"model": "smol:latest", "metadata": {"model": "big"}}
    assert [body for _, _, body in engine.requests] == [sent]


def test_no_client_can_unload_or_reload_a_model(rig):
    engine = rig.add_engine("a")
    options = {"num_ctx": 99999, "NUM_GPU": 0, "temperature": 0.5}
    kelvin = "\N{KELVIN SIGN}eep_Alive"  # which Go's JSON takes for keep_alive
    body = {"model": "smol", "stream": False, "keep_alive": 0, kelvin: 0, "Options": options}
    assert rig.ask(body, path="/api/generate").status_code == 200
    kept = {"model": "smol", "stream": False, "options": {"temperature": 0.5}}
    assert engine.requests[0][2] == kept


def test_keys_come_and_go_while_it_runs(rig):
    rig.add_engine("a")
    rig.add_client("bo@example.com", expires=time.time() + 3600)
    assert rig.answerer(client="bo@example.com") == "a"
    rig.add_client("old", expires=1767225600)
    assert "expired on 2026-01-01 at 00:00 UTC" in rig.ask(client="old").text
    del rig.table["clients"]["bo@example.com"]
    eventually(lambda: rig.ask(client="bo@example.com").status_code == 401)


def test_a_spent_quota_is_a_429_that_reaches_no_node_and_outlasts_a_restart(rig):
    one_day_for(30)
    engine = rig.add_engine("a")
    rig.add_client("ci", tokens_per_day=15)
    assert [rig.ask(client="ci").status_code for _ in range(3)] == [200, 200, 429]
    rig.stop()
    rig.start()
    refused = rig.ask(client="ci", path="/v1/messages")
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 0 < int(refused.headers["Retry-After"]) <= 86400
    assert len(engine.requests) == 2


def test_each_limit_tells_exactly_how_long_to_wait(tmp_path):
    now, usage = 10 * 86400 + 100.0, Usage(tmp_path / "usage")
    clients = Clients(usage, lambda: now)
    limits = {"requests_per_minute": 3, "concurrent": 2, "tokens_per_day": 10}
    clients.follow({"ci": {"key_sha256": key_digest("k"), "limits": limits}})

    def attempt():
        try:
            with clients.admitted(clients.find(["k"])):
                return None
        except Refusal as refusal:
            return refusal.code, refusal.retry_after

    with clients.admitted(clients.find(["k"])), clients.admitted(clients.find(["k"])):
        assert attempt() == ("concurrent", 1)
    now += 20
    assert [attempt(), attempt()] == [None, ("requests_per_minute", 40)]
    now += 40
    assert [attempt(), attempt(), attempt()] == [None, None, ("requests_per_minute", 20)]
    now += 60
    usage.add(now - 86400, "ci", "m", "n", (50, 50))
    usage.add(now, "ann", "m", "n", (50, 50))
    assert attempt() is None
    usage.add(now, "ci", "m", "n", (4, 6))
    assert attempt() == ("tokens_per_day", 86400 - 220)
    now += 86400 - 220
    assert attempt() is None


def test_only_listed_pages_may_read_the_answers(rig):
    rig.table["cors"] = ["https://chat.example.com"]
    rig.add_engine("a")
    asked = {"Access-Control-Request-Headers": "authorization,x-stainless-os"}
    for origin, allowed in [("https://chat.example.com", True), ("https://example.com", False)]:
        page = {"Origin": origin}
        preflight = httpx.options(rig.url + CHAT, headers=page | asked, **PLAIN_HTTP)
        assert preflight.status_code == (204 if allowed else 403)
        stream = rig.http.post(CHAT, json=question(stream=True), headers=page)
        refusal = rig.http.post(CHAT, headers=page | rig.key("nobody"))
        for answer in (preflight, stream, refusal):
            assert answer.headers.get("Access-Control-Allow-Origin") == (
                origin if allowed else None
            )


def test_a_router_without_keys_leaves_the_decision_to_the_nodes(rig):
    rig.table["passes_keys_on"] = True
    engine = rig.add_engine("a")
    engine.keys |= {"gn-bo"}
    assert rig.answerer(client="bo") == "a"
    assert engine.requests[0][1]["Authorization"] == "Bearer gn-bo"
    assert rig.ask(client="ann").json()["error"]["message"] == "no such key"
    assert rig.http.get("/v1/models", headers=rig.key("nobody")).status_code == 401
    assert rig.usage() == [("_other", "smol", 1, 7, 3)]


def test_the_key_for_the_status_opens_nothing_else(rig):
    engine, key = rig.add_engine("a"), rig.key("_status")
    rig.add_client("_status", models=[])
    assert rig.http.get("/_router/status", headers=key).json()["replicas"]
    assert rig.ask(client="_status").status_code == 403
    for path in ("/_router/intervals", "/metrics", "/props"):
        assert rig.http.get(path, headers=key).status_code == 403
    assert not engine.requests
