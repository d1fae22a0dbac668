import asyncio
import threading
import time

import ollama
import openai
import pytest
from aiohttp import web

from gpunode.router import relay
from gpunode.router.api import reply
from gpunode.router.nodes import replica
from tests.router.rig import CHAT, chunk, question, sse, streamed
from tests.support.stacks import eventually

HELLO = [{"role": "user", "content": "Hello"}]


async def closes(request, body):
    request.transport.abort()
    return web.Response()


async def closes_after_its_headers(request, body):
    response = await streamed(request, [b'data: {"choi'])
    await asyncio.sleep(0.01)
    request.transport.abort()
    return response


def answers(status):
    async def answer(request, body):
        return web.json_response({"error": {"message": f"it is {status}"}}, status=status)

    return answer


def pauses(gate):
    """Returns an answer that sends one chunk, and the rest once the gate is set."""

    async def answer(request, body):
        response = await streamed(request, sse(chunk("one")))
        while not gate.is_set():
            await asyncio.sleep(0.01)
        await response.write(b"".join(sse(chunk("two"), "[DONE]")))
        return response

    return answer


def text_of(rig):
    client = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="gn-ann", max_retries=0)
    stream = client.chat.completions.create(model="smol", messages=HELLO, stream=True)
    return "".join(part.choices[0].delta.content for part in stream)


@pytest.mark.parametrize(
    "fault", [closes, closes_after_its_headers, answers(502), answers(503), answers(404)]
)
def test_until_the_first_byte_another_replica_takes_over(rig, fault):
    rig.add_engine("good")
    bad = rig.add_engine("bad")
    bad.answer, asked = fault, 0
    while not bad.requests:
        assert "good" in rig.ask(question(f"talk {asked}", stream=True)).text
        asked += 1
    assert rig.usage() == [("ann", "smol", asked, 7 * asked, 3 * asked)]


def test_a_replica_that_refuses_connections_is_passed_over(rig):
    rig.add_engine("good")
    rig.call(rig.add_engine("dead").stop())
    assert {rig.answerer(question(f"talk {n}")) for n in range(10)} == {"good"}


def test_an_engines_own_error_is_passed_on_and_counts_no_tokens(rig):
    engine = rig.add_engine("a")
    for status in (400, 404, 500):
        engine.answer = answers(status)
        answer = rig.ask(question(stream=True))
        assert (answer.status_code, answer.json()["error"]["message"]) == (
            status,
            f"it is {status}",
        )
    assert (len(engine.requests), rig.usage()) == (3, [])


def test_a_request_that_crashes_every_engine_is_given_up(rig):
    engine = rig.add_engine("a")
    engine.answer = closes
    assert rig.ask().json()["error"]["code"] == "engine_failed"
    assert len(engine.requests) == relay.MOST_BREAKS


def test_a_request_waits_through_a_drain_and_for_a_replica_that_is_added(rig, threads):
    first = rig.add_engine("a")
    first.status = 503
    held = threads.submit(rig.answerer)
    eventually(lambda: rig.metric("held_requests") == 1)
    first.status = 200
    assert held.result() == "a"
    first.status = 503
    held = threads.submit(rig.answerer)
    eventually(lambda: rig.metric("held_requests") == 1)
    rig.add_engine("b")
    assert (held.result(), rig.metric("held_requests")) == ("b", 0)


def test_a_key_that_is_revoked_during_the_wait_gets_nothing(rig, threads):
    engine = rig.add_engine("a")
    engine.status = 503
    rig.add_client("bo")
    held = threads.submit(rig.ask, client="bo")
    eventually(lambda: rig.metric("held_requests") == 1)
    del rig.table["clients"]["bo"]
    assert (held.result().status_code, engine.requests) == (401, [])


def test_a_held_stream_gets_its_status_and_then_fillers(rig, monkeypatch):
    monkeypatch.setattr(reply, "SILENT_SECONDS", 0.05)
    monkeypatch.setattr(reply, "FILLER_SECONDS", 0.05)
    engine = rig.add_engine("a")

    async def native(request, body):
        return await streamed(request, [b'{"done": true}\n'], "application/x-ndjson")

    for path, answer, filler, end in [
        (CHAT, engine.chat, b": waiting\n\n", b"data: [DONE]\n\n"),
        ("/api/chat", native, b" ", b' {"done": true}\n'),
        (CHAT, answers(400), b": waiting\n\n", b'"code":"engine_error"}}\n\n'),
    ]:
        engine.status, engine.answer, received = 503, answer, b""
        with rig.http.stream("POST", path, json=question(stream=True)) as stream:
            for piece in stream.iter_raw():
                received += piece
                engine.status = 200 if received.startswith(filler * 2) else 503
        assert stream.status_code == 200
        assert received.endswith(end)


def test_a_hold_ends_with_the_reason(rig, monkeypatch):
    monkeypatch.setattr(relay, "LONGEST_PLAIN_HOLD", 0.1)
    rig.add_engine("a").keys.clear()
    rig.await_state("a", "down")
    refused = rig.ask()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "10")
    assert "a/e: it does not admit the router's key" in refused.text
    rig.table["hold"] = 0.2
    monkeypatch.setattr(reply, "SILENT_SECONDS", 0)
    rig.replicas()
    with pytest.raises(openai.APIError, match="no node can answer for smol"):
        text_of(rig)


def test_nothing_waits_for_a_parked_or_leaving_replica(rig):
    rig.table["hold"] = 1000
    parked = rig.add_engine("a", parked=True)
    assert "a/e: it is parked" in rig.ask().text
    leaving = rig.add_engine("b", ["old"], leaving=True)
    assert rig.answerer(question(model="old")) == "b"
    leaving.status = 503
    assert rig.ask(question(model="old")).status_code in (404, 503)
    assert parked.probes == 0


def test_a_replica_that_has_left_is_forgotten_until_it_is_planned_again(rig, monkeypatch):
    engine = rig.add_engine("a", leaving=True)
    monkeypatch.setattr(replica, "LEAVING_SECONDS", 0)
    rig.call(engine.stop())
    rig.await_state("a", "down")
    time.sleep(0.5)
    probes = engine.probes
    rig.call(engine.start())
    time.sleep(0.5)
    assert engine.probes == probes
    del rig.table["replicas"][0]["leaving"]
    assert rig.answerer() == "a"


def test_the_engines_own_list_overrules_the_plan(rig):
    """So a node that went back to its former model keeps its clients."""
    engine = rig.add_engine("a", ["new"])
    engine.models = ["former:latest"]
    assert rig.answerer(question(model="former")) == "a"
    assert rig.ask(question(model="new")).status_code == 404


@pytest.mark.slow("the makers' clients")
@pytest.mark.parametrize("is_clean", [True, False])
def test_a_broken_stream_raises_in_each_official_client(rig, is_clean):
    import anthropic  # it takes seconds, which every worker would pay

    async def breaks(request, body):
        first = {
            CHAT: sse(chunk("one"))[0],
            "/v1/responses": sse({"type": "response.output_text.delta", "delta": "one"})[0],
            "/v1/messages": b'event: content_block_stop\ndata: {"type": "content_block_stop"}\n\n',
            "/api/chat": b'{"message": {"role": "assistant", "content": "one"}, "done": false}\n',
        }[request.path]
        kind = "application/x-ndjson" if request.path == "/api/chat" else "text/event-stream"
        response = await streamed(request, [first, first[:20]], kind)
        await asyncio.sleep(0.05)
        if not is_clean:
            request.transport.abort()
        return response

    engine = rig.add_engine("a")
    engine.answer = breaks
    chat = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="gn-ann", max_retries=0)
    claude = anthropic.Anthropic(base_url=rig.url, api_key="gn-ann", max_retries=0)
    llama, same = ollama.Client(rig.url, headers=rig.key("ann")), {"model": "smol", "stream": True}
    for start, error in [
        (lambda: chat.chat.completions.create(messages=HELLO, **same), openai.APIError),
        (lambda: chat.responses.create(input="Hello", **same), openai.APIError),
        (lambda: claude.messages.create(messages=HELLO, max_tokens=9, **same), anthropic.APIError),
        (lambda: llama.chat(messages=HELLO, **same), ollama.ResponseError),
    ]:
        stream = iter(start())
        next(stream)
        with pytest.raises(error, match="the answer from a/e broke off"):
            next(stream)
    assert len(engine.requests) == 4


def test_a_silent_node_fails_only_the_answers_that_had_begun(rig, threads, monkeypatch):
    monkeypatch.setattr(replica, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(replica, "PROBE_SECONDS", 0.5)
    silent = rig.add_engine("silent")
    silent.answer = pauses(threading.Event())
    begun = threads.submit(text_of, rig)
    eventually(lambda: rig.metric("first_byte_seconds_count") == 1)
    silent.answer = lambda request, body: asyncio.Event().wait()
    waiting = threads.submit(rig.answerer)
    eventually(lambda: len(silent.requests) == 2)
    rig.add_engine("good")
    silent.is_silent = True
    assert waiting.result() == "good"
    with pytest.raises(openai.APIError, match="broke off"):
        begun.result()


def test_an_engine_that_is_too_busy_for_probes_keeps_its_streams(rig, threads, monkeypatch):
    engine, gate = rig.add_engine("a"), threading.Event()
    monkeypatch.setattr(replica, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(replica, "PROBE_SECONDS", 0.5)
    engine.answer = pauses(gate)
    running = threads.submit(text_of, rig)
    eventually(lambda: engine.requests)
    engine.list_hangs = True
    threading.Timer(1.5, gate.set).start()
    assert running.result() == "onetwo"
    assert rig.replicas()["a"]["state"] == "ready"


def test_neither_a_new_table_nor_the_routers_end_cuts_a_stream(rig, threads):
    engine, gate = rig.add_engine("a"), threading.Event()
    engine.answer = pauses(gate)
    running = threads.submit(text_of, rig)
    eventually(lambda: engine.requests)
    rig.table["replicas"].clear()
    rig.add_engine("b")
    assert (list(rig.replicas()), rig.answerer()) == (["b"], "b")
    rig.end()
    assert rig.answerer() == "b"
    threading.Timer(0.5, gate.set).start()
    assert running.result() == "onetwo"
    rig.serving.result(30)


def test_all_turns_of_a_conversation_go_to_one_replica(rig):
    for name in "abc":
        rig.add_engine(name)
    homes = set()
    for number in range(20):
        opening = [
            {"role": "system", "content": "Be brief."},
            *question(f"No. {number}")["messages"],
        ]
        in_parts = [{"role": "user", "content": [{"type": "text", "text": f"No. {number}"}]}]
        later = [{"role": "assistant", "content": None}, {"role": "user", "content": "And?"}]
        talks = (opening, opening + later, in_parts + later * 3)
        (home,) = {rig.answerer({"model": "smol", "messages": turns}) for turns in talks}
        homes.add(home)
    assert homes == {"a", "b", "c"}
