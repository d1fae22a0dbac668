"""Keeps the counts of requests and tokens in SQLite. Its file is a stored format."""

import logging
import sqlite3
from pathlib import Path
from typing import TypedDict

from gpunode.common.errors import GpunodeError
from gpunode.common.params.router import USAGE_FILE

FILE, FORMAT = USAGE_FILE, 1

_SCHEMA = """
CREATE TABLE IF NOT EXISTS usage (
    client TEXT NOT NULL,
    minute INTEGER NOT NULL,  -- since 1970, in UTC
    model TEXT NOT NULL,
    node TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    PRIMARY KEY (client, minute, model, node)
) WITHOUT ROWID
"""
_ADD = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (client, minute, model, node) DO UPDATE SET
    requests = requests + excluded.requests,
    input_tokens = input_tokens + excluded.input_tokens,
    output_tokens = output_tokens + excluded.output_tokens
"""
_ROWS = """
SELECT client, model, sum(requests), sum(input_tokens), sum(output_tokens) FROM usage
WHERE minute >= :minute AND (:client IS NULL OR client = :client)
GROUP BY client, model ORDER BY client, model
"""
_TOKENS = "SELECT total(input_tokens + output_tokens) FROM usage WHERE client = ? AND minute >= ?"

_log = logging.getLogger("gpunode.router")


class Row(TypedDict):
    client: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int


class Usage:
    """Holds one open file. Each count is written at once, so that a kill loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: dict[tuple[str, int, str, str], tuple[int, int, int]] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._database = sqlite3.connect(path, timeout=2)
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise GpunodeError(f"{path} has format {version}; upgrade gpunode to read it")
            if not version:
                self._database.execute("PRAGMA journal_mode = WAL")
                self._database.execute(_SCHEMA)
                self._database.execute(f"PRAGMA user_version = {FORMAT}")
            # A sync for each request would hold up every stream.
            self._database.execute("PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            raise GpunodeError(f"{path} cannot be opened ({error}); repair or move it") from None

    def add(self, when: float, client: str, model: str, node: str, tokens: tuple[int, int]) -> None:
        """Counts one request. If the disk is full, the count is written with a later one."""
        key, was_written = (client, int(when // 60), model, node), not self._unwritten
        requests, inputs, outputs = self._unwritten.get(key, (0, 0, 0))
        self._unwritten[key] = (requests + 1, inputs + tokens[0], outputs + tokens[1])
        try:
            with self._database:
                self._database.executemany(_ADD, (k + v for k, v in self._unwritten.items()))
        except sqlite3.Error as error:
            if was_written:
                _log.warning("%s cannot be written (%s); usage is kept in memory", self.path, error)
        else:
            self._unwritten.clear()

    def tokens(self, client: str, since: float) -> int:
        minute = int(since // 60)
        unwritten = sum(
            inputs + outputs
            for key, (_, inputs, outputs) in self._unwritten.items()
            if key[0] == client and key[1] >= minute
        )
        return int(self._database.execute(_TOKENS, (client, minute)).fetchone()[0]) + unwritten

    def rows(self, since: float, client: str | None = None) -> list[Row]:
        """Sums the counts by client and model, from the minute in which `since` lies."""
        found = self._database.execute(_ROWS, {"minute": since // 60, "client": client})
        return [
            Row(client=name, model=model, requests=n, input_tokens=inputs, output_tokens=outputs)
            for name, model, n, inputs, outputs in found
        ]

    def close(self) -> None:
        self._database.close()
