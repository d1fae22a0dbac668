"""Keeps the nodes' intervals in SQLite, beside a router's usage. Its file is a stored format."""

from __future__ import annotations

import contextlib
import math
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Interval

FILE, FORMAT = "intervals.sqlite", 1

_SCHEMA = """
CREATE TABLE IF NOT EXISTS intervals (
    node TEXT NOT NULL,  -- its first name
    ended REAL NOT NULL,
    started REAL NOT NULL,
    running INTEGER NOT NULL,
    usd_per_hour REAL NOT NULL,
    PRIMARY KEY (node, ended)
) WITHOUT ROWID
"""
_SINCE = "FROM intervals WHERE node = ? AND ended >= ?"


def _read(database: sqlite3.Connection, node: str, since: float) -> list[Interval]:
    query = f"SELECT started, ended, running, usd_per_hour {_SINCE} ORDER BY ended"
    rows = database.execute(query, (node, since))
    return [
        {"start": start, "end": end, "running": bool(running), "usd_per_hour": price}
        for start, end, running, price in rows
    ]


class IntervalStore:
    """Opens its file for each call, so that any thread and several processes can use it."""

    def __init__(self, router_folder: Path) -> None:
        self.path = router_folder / FILE

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with contextlib.closing(sqlite3.connect(self.path, timeout=10)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                version = database.execute("PRAGMA user_version").fetchone()[0]
                if version > FORMAT:
                    raise GpunodeError(f"{self.path} has format {version}; upgrade gpunode")
                if not version:
                    database.execute(_SCHEMA)
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise GpunodeError(f"{self.path} cannot be used ({error}); repair or move it") from None

    def read(self, since: float = -math.inf) -> dict[str, list[Interval]]:
        """Returns, by node, the intervals that have not ended before `since`."""
        if not self.path.exists():
            return {}
        with self._transaction() as database:
            nodes = database.execute("SELECT DISTINCT node FROM intervals").fetchall()
            return {node: _read(database, node, since) for (node,) in nodes}

    def add(self, node: str, intervals: Iterable[Interval]) -> None:
        """Merges the intervals into those that are stored."""
        if not (new := spending.merged(intervals)):
            return
        with self._transaction() as database:
            since = new[0]["start"]
            known = _read(database, node, since)
            if (whole := spending.merged([*known, *new])) == known:
                return  # as with most of a watchdog's answers
            database.execute(f"DELETE {_SINCE}", (node, since))
            database.executemany(
                "INSERT INTO intervals VALUES (?, ?, ?, ?, ?)",
                ((node, i["end"], i["start"], i["running"], i["usd_per_hour"]) for i in whole),
            )
