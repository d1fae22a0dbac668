"""The times of lines in plain files, and their order among a step's own."""

import os

import pytest

from gpunode.node.job.journal import JournalWriter
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.logs import sources, timeline, times


@pytest.fixture
def layout(tmp_path):
    made = Layout("user", tmp_path, tmp_path)
    for service in ("engine.e", "liveness"):
        (made.services / service).mkdir(parents=True)
    return made


def write(layout, text, moment):
    with (path := layout.services / "engine.e/log").open("a", newline="") as file:
        file.write(text)
    os.utime(path, (moment, moment))


def read(layout, count=40, positions=None):
    events = []
    args = {"wanted": ["e"], "count": count, "follow": False, "positions": positions or {}}
    timeline.stream(layout, args, events.append)
    lines = [(line["text"], line["time"], line["is_exact"]) for line in events[-1]["records"]]
    return lines, events[-1]["positions"]


def test_a_line_that_nobody_saw_being_written_gets_the_latest_time_it_can_have(layout):
    write(layout, "one\ntwo\n", 100)
    recorder = times.Recorder(layout)
    recorder.look()
    write(layout, "three\n1%\r100%\r\nhal", 200)
    recorder.look()
    write(layout, "f\nsix\n", 300)
    assert read(layout)[0] == [
        ("one", 100, False),
        ("two", 100, True),
        ("three", 200, True),
        ("100%", 200, True),
        ("half", 300, False),
        ("six", 300, True),
    ]


def test_times_outlast_the_recorder_but_not_their_file(layout):
    for text, moment in (("one\n", 100), ("two\n", 200)):
        write(layout, text, moment)
        times.Recorder(layout).look()
    lines, positions = read(layout)
    assert [moment for _, moment, _ in lines] == [100, 200]
    (layout.services / "engine.e/log").rename(layout.services / "engine.e/log.1")
    write(layout, "new\nand longer\n", 300)
    assert read(layout, positions=positions)[0] == [("new", 300, False), ("and longer", 300, True)]
    times.Recorder(layout).look()
    assert len(times.read(times.index_of(layout, "engine.e"))) == 1


def test_a_trimmed_index_claims_no_time_that_it_has_forgotten(layout, monkeypatch):
    monkeypatch.setattr(times, "_MOST_BYTES", 300)
    recorder = times.Recorder(layout)
    for moment in range(1, 41):
        write(layout, f"{moment}\n", moment)
        recorder.look()
    lines = read(layout)[0]
    assert times.index_of(layout, "engine.e").stat().st_size <= 300
    assert all(m == int(text) if is_exact else m > int(text) for text, m, is_exact in lines)
    assert not lines[0][2] and lines[-2][2]


def test_steps_and_services_interleave_and_go_on_from_a_position(layout, monkeypatch):
    journal = JournalWriter(StepFiles(layout, "serve.e").new_run("a", "apply", ""))
    recorder = times.Recorder(layout)

    def note(text, moment):
        with monkeypatch.context() as patch:
            patch.setattr(sources.time, "time", lambda: moment)
            journal.write("note", text)

    for text, moment in (("loading", 20), ("asked", 40), ("the clock was set back", 5)):
        write(layout, f"{text}\n", moment)
        recorder.look()
    note("starting", 10)
    note("testing", 30)
    lines, positions = read(layout)
    order = ["starting", "loading", "testing", "asked", "the clock was set back"]
    assert [text for text, _, _ in lines] == order
    assert len(read(layout, count=1)[0]) == 2
    note("done", 50)
    note("really", 51)
    journal.close()
    assert [text for text, _, _ in read(layout, 1, positions)[0]] == ["done", "really"]


def test_a_link_in_an_agents_folder_is_not_followed(tmp_path):
    (tmp_path / "secret").write_text("text\n")
    (tmp_path / "agent.log").symlink_to(tmp_path / "secret")
    assert sources.FileLog("agent", tmp_path / "agent.log").read(10) == []
