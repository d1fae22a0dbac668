import time

import pytest

from gpunode.node.install.download import lanes
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from tests.support.ranged_files import RANGE


@pytest.fixture(autouse=True)
def short_ranges(monkeypatch):
    for name in ("FIRST_RANGE", "SHORTEST_RANGE", "LONGEST_RANGE"):
        monkeypatch.setattr(lanes, name, RANGE)


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


@pytest.fixture
def notes():
    return []


@pytest.fixture
def job(tmp_path, notes):
    layout = Layout("user", tmp_path / "node", tmp_path / "models")
    return Job(layout, "test", {}, {}, {}, {}, lambda stream, text: notes.append(text))


@pytest.fixture
def target(tmp_path):
    return tmp_path / "models" / "a"
