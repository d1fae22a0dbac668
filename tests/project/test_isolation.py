"""No test's result depends on another test, another worker or the time of day."""

import datetime
import sys
from types import SimpleNamespace

import pytest

from tests.support import assets, calendar_days, ports
from tests.support.stacks import REPOSITORY

_TWO_TESTS = """
import os
from unittest import mock

import pytest

@pytest.fixture
def server(monkeypatch):
    with mock.patch.dict(os.environ, SOME_URL="of a server that ends with the test"):
        yield

def test_first(server, monkeypatch):
    monkeypatch.setenv("SOME_URL", "another")

def test_second():
    assert "SOME_URL" not in os.environ
"""


@pytest.mark.slow("starts pytest")
def test_a_variable_that_two_fixtures_have_set_is_gone_afterwards(tmp_path):
    (file := tmp_path / "test_two.py").write_text(_TWO_TESTS)
    said = assets.run(sys.executable, "-m", "pytest", "-p", "tests.conftest", file, cwd=REPOSITORY)
    assert "2 passed" in said


@pytest.mark.slow("starts Python")
def test_a_port_that_nobody_listens_on_yet_is_given_to_no_other_process():
    ours = ports.free_port()
    script = f"""
from tests.support import ports
print(*(ports.free_port() == {ours} for _ in ports._PORTS))
"""
    assert set(assets.run(sys.executable, "-c", script, cwd=REPOSITORY).split()) == {"False"}


@pytest.mark.parametrize(
    ("moment", "seconds"), [("12:00:00", 0), ("23:58:59", 0), ("23:59:30", 40), ("00:00:04", 6)]
)
def test_a_budgets_test_waits_only_around_midnight(monkeypatch, moment, seconds):
    now, slept = datetime.datetime.fromisoformat(f"2026-12-31T{moment}Z").timestamp(), []
    clock = SimpleNamespace(time=lambda: now, sleep=slept.append)
    monkeypatch.setattr(calendar_days, "time", clock)
    calendar_days.one_day_for(60)
    assert slept == [seconds]
