"""Keeps the digest of the router's API key, by which the watchdog knows the router."""

from __future__ import annotations

import hashlib
import hmac
from pathlib import Path

from gpunode.common import files
from gpunode.node.layout import Layout


def _file(layout: Layout) -> Path:
    return layout.state / "router-key.json"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def keep(layout: Layout, key: str | None) -> None:
    if key:
        files.write_json(_file(layout), {"sha256": _digest(key)})
    else:
        _file(layout).unlink(missing_ok=True)


def matches(layout: Layout, key: str) -> bool:
    return hmac.compare_digest(files.read_json(_file(layout)).get("sha256", ""), _digest(key))
