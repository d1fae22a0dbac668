import itertools
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.errors import GpunodeError
from gpunode.router.api.dialects import Dialect
from gpunode.router.api.metering import Meter
from gpunode.router.usage import Usage
from tests.router.rig import chunk, question, sse


def named(*events):
    return [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events]


ZEROS = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
COUNTS = {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 9}}
CACHED = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 0}
STREAMS = [
    (
        Dialect.OPENAI,
        sse(chunk('"usage": é') | ZEROS, chunk("b") | {"usage": None}, COUNTS, "[DONE]"),
    ),
    (
        Dialect.ANTHROPIC,
        named(
            {"type": "message_start", "message": {"usage": CACHED}},
            {"type": "message_delta", "usage": {"output_tokens": 9}},
            {"type": "message_stop"},
        ),
    ),
    (
        Dialect.RESPONSES,
        named(
            {"type": "response.created", "response": {"usage": None}},
            {
                "type": "response.incomplete",
                "response": {"usage": {"input_tokens": 30, "output_tokens": 9}},
            },
        ),
    ),
    (
        Dialect.OLLAMA,
        [
            b'{"response": "a", "done": false}\n',
            b'{"response": "", "done": true, "prompt_eval_count": 30, "eval_count": 9}\n',
        ],
    ),
    (
        Dialect.LLAMACPP,
        sse({"stop": False}, {"stop": True, "tokens_evaluated": 30, "tokens_predicted": 9}),
    ),
]


@given(st.sampled_from(STREAMS), st.sets(st.integers(0, 400)), st.booleans(), st.booleans())
def test_a_stream_is_counted_and_kept_wherever_it_is_split(stream, cuts, hides_usage, has_cr):
    dialect, events = stream
    meter, whole = Meter(dialect, 1000, hides_usage), b"".join(events)
    sent = whole.replace(b"\n", b"\r\n") if has_cr else whole
    passed = b""
    for start, end in itertools.pairwise([0, *sorted(cuts), len(sent)]):
        passed += meter.feed(sent[start:end])
        assert meter.has_ended == (max(start, end) >= len(sent))
    assert passed == (whole.replace(sse(COUNTS)[0], b"") if hides_usage else whole)
    assert meter.tokens == (30, 9)


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        ({"usage": {"prompt_tokens": 5, "total_tokens": 5}, "data": []}, (5, 0)),
        ({"usage": {"total_tokens": 5}}, (5, 0)),
        ({"type": "message", "usage": CACHED | {"output_tokens": 2}}, (30, 2)),
        ([{"embedding": []}], (250, 0)),
    ],
)
def test_a_whole_answer_is_counted_or_else_estimated(answer, tokens):
    meter = Meter(Dialect.OTHER, 1000, False)
    meter.read_whole(json.dumps(answer).encode())
    assert meter.tokens == tokens


def test_only_a_client_that_asked_sees_the_usage_and_each_reads_only_its_own(rig):
    rig.add_engine("a")
    rig.add_client("bo")
    asks = {"stream_options": {"include_usage": True}}
    assert "usage" not in rig.ask(question(stream=True)).text
    assert "usage" in rig.ask(question(stream=True, **asks)).text
    rig.ask(client="bo")
    rig.ask(client="bo", path="/v1/messages/count_tokens")

    def rows(client, since=0):
        found = rig.http.get("/_router/usage", params={"since": since}, headers=rig.key(client))
        return [tuple(row.values()) for row in found.json()]

    assert rows("_router") == [("ann", "smol", 2, 14, 6), ("bo", "smol", 1, 7, 3)]
    assert (rows("bo"), rows("bo", 4e9)) == ([("bo", "smol", 1, 7, 3)], [])
    assert rig.metric('tokens_total{client="ann",kind="output",model="smol",node="a"}') == 6
    assert b"Hello" not in b"".join(path.read_bytes() for path in rig.folder.iterdir())


def test_counts_that_cannot_be_written_are_kept_for_later(tmp_path):
    usage = Usage(tmp_path / "usage")
    usage._database.execute("PRAGMA busy_timeout = 0")
    other = sqlite3.connect(tmp_path / "usage", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    usage.add(60, "ann", "m", "n", (1, 2))
    assert (usage.rows(0), usage.tokens("ann", 0)) == ([], 3)
    other.execute("ROLLBACK")
    usage.add(120, "ann", "m", "n", (10, 20))
    assert [list(row.values())[2:] for row in usage.rows(0) + usage.rows(120)] == [
        [2, 11, 22],
        [1, 10, 20],
    ]


def test_a_damaged_or_newer_file_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "damaged").write_text("not a database" * 100)
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2").connection.close()
    for name, told in [("damaged", "repair or move it"), ("newer", "upgrade gpunode")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(GpunodeError, match=told):
            Usage(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
