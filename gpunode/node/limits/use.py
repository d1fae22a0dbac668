"""Tells use from mere traffic.

The proxy passes each inference request through a second loopback address of its own, over a
connection that ends with the answer. So a connection there is a request in flight, and a line in
that address's log is a finished one.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import sys
from pathlib import Path
from typing import IO

from gpunode.node import Json, locks
from gpunode.node.layout import Layout
from gpunode.node.records import StepFiles

CONNECTIONS = Path("/proc/net/tcp")

_ADDRESS = "127.0.0.2"
_ESTABLISHED = "01"
_CLIENT_LEFT = 499
_LOGGER = "http.log.access.use"
_held: dict[Path, IO[bytes]] = {}


def count_in(document: Json, port: int) -> None:
    """Adds that to a proxy's configuration."""
    servers, inner = document["apps"]["http"]["servers"], f"{_ADDRESS}:{port}"
    outer = servers["proxy"]
    servers["use"] = {**outer, "listen": [inner], "logs": {"default_logger_name": "use"}}
    only_asks = [{"method": ["GET", "HEAD", "OPTIONS"]}, {"path": ["/api/show"]}]
    detour = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": inner}],
        "transport": {"protocol": "http", "keep_alive": {"enabled": False}, "compression": False},
    }
    demands_key, *others = outer["routes"]
    outer["routes"] = [demands_key, {"match": [{"not": only_asks}], "handle": [detour]}, *others]
    dropped = {field: {"filter": "delete"} for field in ("request", "resp_headers")}
    log = {
        "include": [_LOGGER],
        "writer": {"output": "file", "filename": _log(port), "roll_size_mb": 1, "roll_keep": 1},
        "encoder": {"format": "filter", "wrap": {"format": "json"}, "fields": dropped},
    }
    document["logging"] = {"logs": {"default": {"exclude": [_LOGGER]}, "use": log}}


def _log(port: int) -> str:
    return f"use-{port}.log"  # in the proxy's working folder


def _operator_lock(layout: Layout) -> Path:
    return layout.state / "locks" / "operator"


def hold(layout: Layout) -> None:
    """Until this process ends: the pauses between the steps of an `up` are no idleness."""
    if (path := _operator_lock(layout)) not in _held:
        path.parent.mkdir(parents=True, exist_ok=True)
        _held[path] = path.open("ab")
        fcntl.flock(_held[path], fcntl.LOCK_SH)


def _is_held_by_an_operator(layout: Layout) -> bool:
    if not _operator_lock(layout).exists():
        return False
    if lock := locks.try_lock(_operator_lock(layout)):
        lock.close()
    return not lock


def _has_a_login() -> bool:
    """A child of sshd with a terminal. Tunnels, commands and a detached tmux are none."""
    names, parents = {}, set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            name, _, rest = path.read_bytes().partition(b"(")[2].rpartition(b")")
            _, parent, _, _, terminal, *_ = rest.split()
            names[int(path.parent.name)] = name
            if int(terminal):
                parents.add(int(parent))
    return any(names.get(parent, b"").startswith(b"sshd") for parent in parents)


def _was_served(line: bytes) -> bool:
    try:
        return not 400 <= json.loads(line)["status"] < _CLIENT_LEFT
    except (ValueError, LookupError, TypeError):
        return False


class Use:
    def __init__(self, layout: Layout, ports: list[int]) -> None:
        self._layout = layout
        self._ports = ports
        self._read_to: dict[int, tuple[int, int]] = {}  # each log's inode and size
        self._connections: set[str] = set()
        self.look()

    def look(self) -> str:
        """What has used the node since the last look, or nothing."""
        found = {
            "a request": any([*map(self._has_finished_one, self._ports), self._has_one_running()]),
            "a step": any(step.is_running() for step in StepFiles.all(self._layout)),
            "pulumi up": _is_held_by_an_operator(self._layout),
            "a login": _has_a_login(),
        }
        return next((name for name, is_there in found.items() if is_there), "")

    def _has_one_running(self) -> bool:
        address = int.from_bytes(socket.inet_aton(_ADDRESS), sys.byteorder)
        ours = {f"{address:08X}:{port:04X}" for port in self._ports}
        rows = map(str.split, CONNECTIONS.read_text().splitlines())
        now = {row[2] for row in rows if row[1] in ours and row[3] == _ESTABLISHED}
        # One that is seen only once may be about to be refused. The log tells.
        lasting, self._connections = now & self._connections, now
        return bool(lasting)

    def _has_finished_one(self, port: int) -> bool:
        try:
            # The folder is the engines' own, so the name may lead anywhere.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._layout.engine_home / _log(port), flags), "rb") as file:
                status, (inode, start) = os.fstat(file.fileno()), self._read_to.get(port, (0, 0))
                is_same = inode == status.st_ino and start <= status.st_size
                start = file.seek(start if is_same else 0)
                data = file.read(1 << 21)
        except OSError:
            return False
        self._read_to[port] = (status.st_ino, start + data.rfind(b"\n") + 1)
        return any(map(_was_served, data.splitlines()))
