"""What a row shows, where each update of it is a line."""

import pytest

from dynamic_providers._pulumi import display
from dynamic_providers._shared import resource_log
from dynamic_providers._shared.resource_log import ResourceLog
from tests.support.stacks import eventually

PROPS = {"title": "gpu: serve.e", "context": {"urn": "urn"}}


@pytest.fixture(autouse=True)
def without_a_terminal(monkeypatch):
    monkeypatch.setattr(display, "redraws_rows", lambda: False)


def test_a_short_operation_shows_no_progress(said):
    with resource_log.operation(PROPS):
        for second in range(100):
            ResourceLog(PROPS).progress(f"waiting ({second} s)")
    assert said == []


def test_a_long_one_shows_its_last_word_and_does_not_keep_it(said, monkeypatch):
    monkeypatch.setattr(resource_log, "_FIRST_SILENCE", 0.01)
    with resource_log.operation(PROPS):
        ResourceLog(PROPS).progress("compiling")
        eventually(lambda: said)
    assert said == ["compiling", " "]


def test_a_result_stays_on_the_row(said):
    with resource_log.operation(PROPS):
        for _ in range(2):
            ResourceLog(PROPS).note("testing")
        ResourceLog(PROPS).tell("it answers")
    assert said == ["testing", "it answers"]
