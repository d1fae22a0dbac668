"""A test leaves nothing in its worker that could decide a later test's result."""

import sys

import pytest

from tests.support import assets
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
