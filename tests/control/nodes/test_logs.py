import time

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.control.nodes import logs
from gpunode.remote.errors import Unreachable
from tests.support.reporting_nodes import ReportingNodes


@pytest.fixture
def nodes(state, monkeypatch):
    return ReportingNodes(state, monkeypatch)


def sending(*lines, ahead=0):
    """Returns a node's call. Each line is its age in seconds, and its text."""

    def call(wanted, count, follow, on_event, positions):
        now = time.time() + ahead
        records = [{"source": "s", "time": now - a, "is_exact": True, "text": t} for a, t in lines]
        on_event({"now": now, "records": [], "positions": {}})
        on_event({"now": now, "records": records, "positions": {"s": "end"} if lines else {}})

    return call


def read(state, *words, follow=False):
    lines, news = [], []
    chosen, sources = logs.split(state, words)
    logs.read(state, chosen, logs.Request(sources, 40, follow), lines.extend, news.append)
    return [line.text for line in lines], news


@pytest.mark.parametrize("step", ["agent.idle", "step.note"])
def test_the_secrets_of_the_users_programs_are_masked(state, nodes, step):
    state.nodes["own"].steps[step]["secrets"] = {"env": {"TOKEN": "s3cret-token"}}
    nodes.logs["own"] = sending((1, "joining with s3cret-token"))
    assert read(state, "own")[0] == ["joining with [secret]"]


def test_an_unknown_source_is_refused_with_the_known_ones(state, nodes):
    nodes.logs["docker-0"] = sending()
    with pytest.raises(GpunodeError, match=r"docker-0: .* use one of: base, step\.note, service"):
        read(state, "docker-0", "nothing")


def test_nodes_share_one_timeline_whatever_their_clocks_say(state, nodes):
    nodes.logs["own"] = sending((400, "1"), (200, "3"), ahead=3600)
    nodes.logs["vast-0"] = sending((300, "2"), (100, "4"))
    nodes.moved["vast-0"] = ("203.0.113.9", 22)
    assert read(state, "own", "vast") == (["1", "2", "3", "4"], [])


def test_a_parked_node_says_so(state, nodes):
    nodes.parked, nodes.logs["own"] = {"own", "vast-0"}, sending((1, "kept"))
    with pytest.raises(GpunodeError, match="vast-0 is parked; run gpunode resume"):
        read(state, "vast")
    lines, news = read(state, "own", "vast")
    assert lines == ["kept"] and [text.partition(";")[0] for text in news] == [
        "own is parked",
        "vast-0 is parked",
    ]


def test_following_goes_on_where_the_connection_was_lost(state, nodes, monkeypatch):
    monkeypatch.setattr(logs, "_FIRST_PAUSE", 0)

    def call(wanted, count, follow, on_event, positions):
        text = f"after {positions.get('s')}"
        sending((0, text))(wanted, count, follow, on_event, positions)
        raise Unreachable("lost") if text == "after None" else GpunodeError("the test ends")

    nodes.logs["own"], lines, news = call, [], []
    with pytest.raises(GpunodeError, match="the test ends"):
        logs.read(
            state, state.select(["own"]), logs.Request([], 9, True), lines.extend, news.append
        )
    assert [line.text for line in lines] == ["after None", "after end"]
    assert news == ["own: lost; still trying", "own answers"]
