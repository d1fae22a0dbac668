import contextlib
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import FORMAT, IntervalStore
from tests.common.scaling.test_spending import PRICES, some_intervals


def ran(start, end):
    return spending.interval(start, end, True, PRICES)


@given(st.lists(some_intervals, max_size=4))
def test_it_holds_the_merge_of_all_that_was_added(accounts):
    with tempfile.TemporaryDirectory() as folder:
        for account in accounts:
            IntervalStore(Path(folder)).add("chat-0", account)
        stored = IntervalStore(Path(folder)).read().get("chat-0", [])
    assert stored == spending.merged(one for account in accounts for one in account)


def test_nodes_are_kept_apart_and_read_from_a_moment_on(tmp_path):
    store = IntervalStore(tmp_path / "new")
    assert store.read() == {} and not store.path.parent.exists()
    store.add("a", [ran(0, 1), ran(5, 9)])
    store.add("b'; --", [ran(2, 7)])
    assert store.read(6) == {"a": [ran(5, 9)], "b'; --": [ran(2, 7)]}


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: IntervalStore(tmp_path).add("a", [ran(n, n + 1)]), range(24)))
    assert IntervalStore(tmp_path).read() == {"a": [ran(0, 24)]}


def test_a_damaged_or_later_file_is_named_and_left_alone(tmp_path):
    store = IntervalStore(tmp_path)
    store.add("a", [ran(0, 1)])
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(GpunodeError, match="upgrade gpunode"):
        store.add("a", [ran(1, 2)])
    store.path.write_text(text := "no database " * 50)
    with pytest.raises(GpunodeError, match=r"intervals\.sqlite cannot be used"):
        store.read()
    assert store.path.read_text() == text
