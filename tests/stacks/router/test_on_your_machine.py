"""`gpunode router` in the project, before Ollama on a host and llama.cpp on a local node."""

import contextlib
import http.client
import json
import signal
import urllib.parse

import httpx
import pytest

from gpunode.node.serving import loopback
from tests.support import assets
from tests.support.clients import browser, official, steady
from tests.support.machines.visitors import QUESTION
from tests.support.ports import free_port
from tests.support.stacks import ONE_THREAD, answer, eventually

ANN = "ann+ci@example.com"
CLIENTS = {"default": {}, "counted": {}, ANN: {"requests_per_minute": 2}}
CLIENTS |= {"former": {"expires": "2020-01-01"}, "narrow": {"models": ["smol"]}}
ENGINE_OF = {
    "olla": "ollama",
    "olla-vectors": "ollama",
    "smol": "llamacpp",
    "smol-vectors": "vectors",
}

MESSAGES = {"messages": [{"role": "user", "content": QUESTION}]}
SHORT = {"temperature": 0, "max_tokens": 6}
OLLAMAS_SHORT = {"options": {"temperature": 0, "num_predict": 6}}
PLAIN, STREAMED = {"stream": False}, {"stream": True}
OPENAIS_WAYS = [STREAMED | {"stream_options": {"include_usage": asks}} for asks in (True, False)]
OPENAIS_WAYS += [PLAIN, STREAMED]
RESPONSE = {"input": QUESTION, "temperature": 0, "max_output_tokens": 16}
# The models, a route, a request that always gets the same answer, and the ways to ask for it.
COUNTED = [
    ("olla smol", "/v1/chat/completions", MESSAGES | SHORT, OPENAIS_WAYS),
    ("olla smol", "/v1/completions", {"prompt": "One, two,"} | SHORT, OPENAIS_WAYS),
    ("olla smol", "/v1/responses", RESPONSE, [PLAIN, STREAMED]),
    ("olla smol", "/v1/messages", MESSAGES | SHORT, [PLAIN, STREAMED]),
    ("olla-vectors smol-vectors", "/v1/embeddings", {"input": [QUESTION, "Paris"]}, [{}]),
    ("olla", "/api/chat", MESSAGES | OLLAMAS_SHORT, [PLAIN, {}]),
    ("olla", "/api/generate", {"prompt": QUESTION} | OLLAMAS_SHORT, [PLAIN, {}]),
    ("olla-vectors", "/api/embed", {"input": QUESTION}, [{}]),
    ("smol", "/chat/completions", MESSAGES | SHORT, [PLAIN, STREAMED]),
    ("smol", "/completion", {"prompt": "One, two,"} | SHORT, [PLAIN, STREAMED]),
]


class Team:
    def __init__(self, stack, hosts, downloads, site):
        self.stack, self.host = stack, hosts.start()
        vectors = downloads.add_makers().add_file("vectors.gguf", assets.embedding_model())
        ollama = {"device": "cpu", "context": 512}
        ollama["models"] = [{"hf": "test/smol", "name": "olla"}, vectors | {"name": "olla-vectors"}]
        llamacpp = {"type": "llamacpp", "device": "cpu", "args": ONE_THREAD}
        llamacpp["install"] = {"path": str(assets.conda("llamacpp") / "bin/llama-server")}
        local = {
            "llamacpp": llamacpp | {"model": {"hf": "test/smol", "name": "smol"}, "context": 8192},
            "vectors": llamacpp | {"model": vectors | {"name": "smol-vectors"}, "context": 512},
        }
        self.groups = {
            "far": {"machine": hosts.machine(gpu=self.host), "engines": {"ollama": ollama}},
            "near": {"machine": "local", "engines": local},
        }
        for group in self.groups.values():
            group["access"] = {"cors": site.origin}
        stack.configure(self.groups, router={}, clients=CLIENTS).up()
        self.outputs, self.url = stack.outputs(), stack.raw_outputs()["url"]

    def url_of_the_node(self, model):
        return self.outputs.endpoint(engine=ENGINE_OF[model]).url

    def call(self, url, path, body=None, client="default"):
        return httpx.request(
            "POST" if body else "GET",
            url.removesuffix("/v1") + path,
            json=body,
            headers={"Authorization": f"Bearer {self.outputs.api_key(client)}"},
            timeout=120,
        )

    def usage(self):
        return json.loads(self.stack.gpunode("usage", "--json"))


@contextlib.contextmanager
def router(stack, url, *arguments):
    port = urllib.parse.urlsplit(url).port
    with stack.running("gpunode", "router", *arguments) as (process, log):
        eventually(lambda: process.poll() is not None or loopback.status_of(port, "/healthz"))
        assert process.poll() is None, log.read_text()
        yield
        process.send_signal(signal.SIGTERM)
        eventually(lambda: process.poll() is not None)
        assert url in log.read_text() and "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def site():
    with browser.Site() as site:
        yield site


def test_a_team_uses_two_engines_through_one_url(stack, hosts, downloads, site):
    team = Team(stack, hosts, downloads, site)
    with stack.tunnel():
        with router(stack, team.url):
            the_official_clients_need_only_what_env_prints(team)
            only_a_listed_page_may_call_from_a_browser(team, site)
            usage_equals_the_engines_own_counts(team)
            only_the_router_admits_a_client_with_limits(team)
            nobody_unloads_ollamas_model_or_raises_its_context(team)
            a_request_whose_client_leaves_is_cancelled_at_the_engine(team)
            it_follows_an_up_and_holds_requests_meanwhile(team)
            a_restart_fails_no_request(team)
            before = team.usage()
        with router(stack, team.url):
            assert team.usage() == before
    a_router_runs_from_a_profile(team)


def the_official_clients_need_only_what_env_prints(team):
    for model, more in {"olla": ["ollama"], "smol": []}.items():
        for endpoint, url in (([], team.url), ([ENGINE_OF[model]], team.url_of_the_node(model))):
            exports = team.stack.gpunode("env", *endpoint, "-m", model)
            assert url in exports
            for client in ("openai", "anthropic", *more):
                assert "Paris" in official.streamed_answer(client, exports), (client, exports)


def only_a_listed_page_may_call_from_a_browser(team, site):
    def printed(*endpoint):
        return json.loads(team.stack.gpunode("env", *endpoint, "--json"))

    of_the_router = printed()
    settings = [of_the_router | {"OPENAI_MODEL": model} for model in ("olla", "smol")]
    settings += [printed("ollama"), printed("llamacpp")]
    calls = [call for variables in settings for call in browser.calls(variables)]
    keyless = [call | {"headers": {}} for call in calls]
    results = site.visit(calls + keyless)
    assert all("Paris" in result for result in results[: len(calls)]), results
    assert set(results[len(calls) :]) == {"HTTP 401"}
    with browser.Site() as other:
        assert set(other.visit(calls)) == {browser.BLOCKED}


def own_counts(reply):
    """Reads the tokens in and out from an engine's answer that was not streamed."""
    if "tokens_evaluated" in reply:
        return reply["tokens_evaluated"], reply["tokens_predicted"]
    if "prompt_eval_count" in reply:
        return reply["prompt_eval_count"], reply.get("eval_count", 0)
    usage = reply["usage"]
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage.get("completion_tokens", 0)
    return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]


def totals(rows):
    """Gives the requests and the tokens in and out of each model that `counted` has used."""
    return {
        row["model"].removesuffix(":latest"): (
            row["requests"],
            row["input_tokens"],
            row["output_tokens"],
        )
        for row in rows
        if row["client"] == "counted"
    }


def usage_equals_the_engines_own_counts(team):
    expected = {}

    def recorded():
        return totals(team.call(team.url, "/_router/usage?since=0", client="counted").json())

    def check(model, path, body, ways):
        own = team.call(team.url_of_the_node(model), path, body | PLAIN).raise_for_status()
        for way in ways:
            reply = team.call(team.url, path, body | way, "counted")
            assert reply.is_success, (model, path, way, reply.text)
            is_asked_for = way.get("stream_options", {}).get("include_usage")
            assert '"usage":' in reply.text if is_asked_for else '"choices":[]' not in reply.text
            sums = zip(expected.get(model, (0, 0, 0)), (1, *own_counts(own.json())), strict=True)
            expected[model] = tuple(map(sum, sums))
            eventually(lambda: recorded().get(model, [0])[0] == expected[model][0])
            assert recorded() == expected, (model, path, way, own.text, reply.text)

    for models, path, body, ways in COUNTED:
        for model in models.split():
            check(model, path, body | {"model": model}, ways)
    assert totals(team.usage()) == expected


def only_the_router_admits_a_client_with_limits(team):
    def ask(url, model, client=ANN):
        body = MESSAGES | {"model": model, "max_tokens": 1}
        return team.call(url, "/v1/chat/completions", body, client)

    for model in ("olla", "smol"):
        assert ask(team.url_of_the_node(model), model).status_code == 401
    assert ask(team.url, "smol", "former").status_code == 401
    replies = [ask(team.url, "smol") for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert 0 < int(replies[-1].headers["Retry-After"]) <= 60
    listed = team.call(team.url, "/v1/models", client="narrow").json()["data"]
    assert [model["id"] for model in listed] == ["smol"]
    assert [ask(team.url, model, "narrow").status_code for model in ("smol", "olla")] == [200, 403]
    [row] = [row for row in team.usage() if row["client"] == ANN]
    assert (row["model"], row["requests"], row["output_tokens"]) == ("smol", 2, 2)
    assert "router" in team.stack.gpunode("client", ANN, ok=False)


def nobody_unloads_ollamas_model_or_raises_its_context(team):
    node = team.url_of_the_node("olla")

    def loaded_after(url, path, body):
        team.call(url, path, body | {"model": "olla"}).raise_for_status()
        models = team.call(node, "/api/ps").json()["models"]
        # The stack keeps its models for ever, which for Ollama is about 292 years.
        found = [m for m in models if m["name"] == "olla:latest" and m["expires_at"] > "2200"]
        return [model["context_length"] for model in found]

    raising = MESSAGES | {"options": {"num_ctx": 1024, "num_predict": 1}}
    unloading = {"keep_alive": 0}
    assert loaded_after(team.url, "/api/chat", raising) == [512]
    assert loaded_after(team.url, "/api/chat", MESSAGES | OLLAMAS_SHORT | unloading) == [512]
    assert loaded_after(team.url, "/api/generate", unloading) == [512]
    # Ollama itself obeys both.
    assert loaded_after(node, "/api/chat", raising) == [1024]
    eventually(lambda: loaded_after(node, "/api/generate", unloading) == [])


def a_request_whose_client_leaves_is_cancelled_at_the_engine(team):
    [log] = team.stack.local("near-0").rglob("engine.llamacpp/log")

    def leave(way):
        known = len(log.read_text())
        body = MESSAGES | way | {"model": "smol", "ignore_eos": True}
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(team.url).netloc)
        with contextlib.closing(connection):
            key = {"Authorization": f"Bearer {team.outputs.api_key()}"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), key)
            eventually(lambda: "processing task" in log.read_text()[known:])
            if way["stream"]:
                assert connection.getresponse().readline()
        eventually(lambda: "cancel task" in log.read_text()[known:], 60)

    leave(STREAMED)
    leave(PLAIN)


def it_follows_an_up_and_holds_requests_meanwhile(team):
    engine = team.groups["near"]["engines"]["llamacpp"]
    engine["args"] = [*ONE_THREAD, "--chat-template", "chatml"]  # which has no system prompt
    clients = {name: limits for name, limits in CLIENTS.items() if name != "counted"}
    with steady.Loop(steady.client(team.url, team.outputs.api_key())) as loop:
        loop.go_on()
        team.stack.configure(team.groups, clients=clients | {"new": {"concurrent": 1}}).up()
    assert not loop.failed, loop.failed
    assert loop.requests[0].usage.prompt_tokens > loop.requests[-1].usage.prompt_tokens
    assert "Paris" in answer(team.url, team.stack.outputs().api_key("new"), "olla")
    assert team.call(team.url, "/v1/models", client="counted").status_code == 401


def a_restart_fails_no_request(team):
    with steady.Loop(steady.client(team.url, team.outputs.api_key())) as loop:
        loop.go_on()
        team.stack.gpunode("restart", "near", "llamacpp")
    assert not loop.failed, loop.failed
    assert f"router: {team.url}: 0 running, 0 held" in team.stack.gpunode("status", "near")


def a_router_runs_from_a_profile(team):
    stack, port = team.stack, free_port()
    stack.gpunode("client", "default", "-o", profile := stack.folder / "profile")
    url = f"http://127.0.0.1:{port}/v1"
    (stack.folder / "backend").rename(stack.folder / "out-of-reach")
    with router(stack, url, "--profile", profile, "--port", str(port)):
        for model in ("olla", "smol"):
            assert "Paris" in answer(url, team.outputs.api_key(), model)
        assert httpx.get(f"{url}/models").status_code == 401
