import asyncio
import gzip
import json
import tracemalloc

import pytest
from aiohttp import web

from gpunode.router.api import body, buffers, reply
from gpunode.router.api.dialects import Dialect
from gpunode.router.api.errors import Refusal
from tests.router.rig import CHAT, chunk, question, sse, streamed
from tests.support.stacks import eventually

MB = 1 << 20


def status_of(connection):
    with connection:
        return int(connection.recv(12).split()[1])


def test_a_body_may_have_32_mb_however_it_is_sent(rig):
    engine = rig.add_engine("a")
    padding = 32 * MB - len(json.dumps(question("")))
    assert status_of(rig.send_json(question("x" * padding))) == 200
    assert len(engine.requests.pop()[2]["messages"][0]["content"]) == padding
    assert status_of(rig.send(f"Content-Length: {32 * MB + 1}")) == 413  # before any of it is sent
    assert rig.http.post(CHAT, content=iter([b" " * MB] * 33)).status_code == 413
    packed = {"content": gzip.compress(b" " * 33 * MB, 1), "headers": {"Content-Encoding": "gzip"}}
    assert rig.http.post(CHAT, **packed).json()["error"]["type"] == "request_too_large"
    assert not engine.requests


def test_held_bodies_have_a_budget_that_vanished_clients_give_back(rig, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_HELD_BYTES", 3 * MB)
    engine = rig.add_engine("a")
    engine.status, large = 503, question("x" * MB)
    held = [rig.send_json(large) for _ in range(2)]
    eventually(lambda: rig.metric("held_requests") == 2)
    refused = rig.ask(large)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
    for connection in held:
        connection.close()
    eventually(lambda: rig.metric("held_requests") == 0)
    engine.status = 200
    assert rig.answerer(question("x" * (3 * MB - 1000))) == "a"
    assert len(engine.requests) == 1


def test_a_stalled_upload_is_ended(rig, monkeypatch):
    monkeypatch.setattr(body, "STALL_SECONDS", 0.1)
    rig.add_engine("a")
    assert status_of(rig.send("Content-Length: 100", b"{")) == 408


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"", "must be a JSON object"),
        (b'{"model": "smol",}', "must be a JSON object"),
        (b"[1]", "must be a JSON object"),
        (b'{"\xff": 1}', "must be a JSON object"),
        (b'{"a": ' + b"[" * 100_000, "must be a JSON object"),
        (b'{"model": 5}', "model must be a model's name"),
        (b'{"model": "smol", "stream": "yes"}', "stream must be true or false"),
        (b'{"model": "smol", "stream": true, "stream_options": 1}', "stream_options must be"),
        (json.dumps(dict.fromkeys(range(1000))).encode(), "more than 500 fields"),
    ],
    ids=range(9),
)
def test_bad_json_gets_the_apis_own_error(rig, content, told):
    rig.add_engine("a")
    answer = rig.http.post(CHAT, content=content)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert told in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    "text",
    [
        b'{"messages": [%s{}]}' % (b"{}," * 500_000),
        b'{"messages": [{"role": "user", "content": [%s{}]}]}' % (b"{}," * 500_000),
        b'{"options": {%s"": 0}}' % b"".join(b'"%d":0,' % n for n in range(150_000)),
    ],
    ids=["messages", "parts", "keys"],
)
def test_no_shape_of_json_unfolds_in_memory(text):
    data = bytearray(text)
    tracemalloc.start()
    try:
        body.Body(data, CHAT, Dialect.OPENAI).opening()
    except Refusal as refusal:
        assert "more than 500 fields" in refusal.message
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < len(data) / 4


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request_and_pays_an_estimate(rig, stream):
    async def never_ends(request, body):
        if stream:
            await streamed(request, sse(chunk("one"), chunk("two")))
        await asyncio.Event().wait()

    engine = rig.add_engine("a")
    engine.answer, asked = never_ends, question("x" * 4000, stream=stream)
    with rig.send_json(asked) as connection:
        eventually(lambda: engine.requests)
        received = b""
        while stream and b"two" not in received:
            received += connection.recv(1000)
    eventually(lambda: engine.cancelled and rig.usage())
    assert rig.usage() == [("ann", "smol", 1, len(json.dumps(asked)) // 4, 2 * stream)]
    assert rig.metric('requests_total{client="ann",model="smol",node="a",status="499"}') == 1


def test_a_client_that_stops_reading_holds_the_engine_back_and_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(reply, "STALL_SECONDS", 0.5)
    sent, piece = [], sse(chunk("x" * 10_000))[0]

    async def floods(request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while len(sent) < 20_000:
            await response.write(piece)
            sent.append(1)
        return response

    engine = rig.add_engine("a")
    engine.answer = floods
    with rig.send_json(question(stream=True)):
        eventually(rig.usage)
        assert rig.replicas()["a"]["running"] == 0
    assert len(sent) * len(piece) < 50 * MB  # what the kernel's buffers take, of 200 MB
