"""Tells whether a node is in use, as opposed to merely getting traffic.

The proxy passes each inference request through two further loopback addresses of its own, over
connections that end with the answer. The first takes the body, and passes it on once it is whole.
So a connection to the first is a request in flight, one to the second is a request that the engine
has been given, and a line in the first one's log is a finished request.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import threading
from pathlib import Path
from typing import IO

from gpunode.common import Json, files
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.limits import connections
from gpunode.node.serving import replies
from gpunode.node.system import locks

UNSEEN = "a proxy that does not count use"

_OUTER, _RECEIVING, _ANSWERING = "127.0.0.1", "127.0.0.2", "127.0.0.3"
_BUFFER = 32 << 20  # of a longer body, the rest is passed on as it comes
_CLIENT_LEFT = 499
_LOGGER = "http.log.access.use"
_held: dict[Path, IO[bytes]] = {}
_looking = threading.Lock()


def _detour(address: str, **more: object) -> Json:
    return {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": address}],
        "transport": {"protocol": "http", "keep_alive": {"enabled": False}, "compression": False},
        "headers": {"response": replies.CLOSE_AFTER_AN_ERROR},
        **more,
    }


def _after_the_key_check(routes: list[Json]) -> int:
    return 1 + [route["handle"][0].get("status_code") for route in routes].index(401)


def count_in(document: Json, port: int) -> None:
    """Adds the two detours and the log, by which use is counted, to a proxy's configuration."""
    servers = document["apps"]["http"]["servers"]
    outer, receiving, answering = servers["proxy"], f"{_RECEIVING}:{port}", f"{_ANSWERING}:{port}"
    place = _after_the_key_check(outer["routes"])
    admitting, others = outer["routes"][:place], outer["routes"][place:]
    servers["answer"] = {**outer, "listen": [answering]}
    servers["use"] = {
        **outer,
        "listen": [receiving],
        "routes": [*admitting, {"handle": [_detour(answering, request_buffers=_BUFFER)]}],
        "logs": {"default_logger_name": "use"},
    }
    only_asks = [
        {"method": ["GET", "HEAD", "OPTIONS"]},
        {"path": ["/api/show", "/v1/messages/count_tokens"]},
    ]
    # With its Origin, a request would get the CORS headers from each of the three servers.
    inwards = _detour(receiving)
    inwards["headers"]["request"] = {"delete": ["Origin"]}
    outer["routes"] = [*admitting, {"match": [{"not": only_asks}], "handle": [inwards]}, *others]
    dropped = {field: {"filter": "delete"} for field in ("request", "resp_headers")}
    logs = document.setdefault("logging", {}).setdefault("logs", {})
    logs.setdefault("default", {})["exclude"] = [_LOGGER]
    logs["use"] = {
        "include": [_LOGGER],
        "writer": {"output": "file", "filename": _log(port), "roll_size_mb": 1, "roll_keep": 1},
        "encoder": {"format": "filter", "wrap": {"format": "json"}, "fields": dropped},
    }


def set_counting(is_wanted: bool, document: Json) -> None:
    """Makes the configuration of a proxy count use or not, whatever it did before."""
    servers = document["apps"]["http"]["servers"]
    if servers.pop("use", None):
        servers.pop("answer", None)
        routes, logs = servers["proxy"]["routes"], document["logging"]["logs"]
        del routes[_after_the_key_check(routes)], logs["use"], logs["default"]["exclude"]
    if is_wanted:
        count_in(document, _port(document))


def _port(document: Json) -> int:
    return int(document["apps"]["http"]["servers"]["proxy"]["listen"][0].rpartition(":")[2])


def _proxy_ports(layout: Layout) -> set[int]:
    """Returns the ports of the proxies that exist. After a failed `up` the plan names others."""
    ports = set()
    for path in layout.services.glob("proxy.*/caddy.json"):
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
            ports.add(_port(files.read_json(path)))
    return ports


def _is_unseen(ports: set[int], sockets: list[connections.Socket]) -> bool:
    listening = {(s.address, s.port) for s in sockets if s.state == connections.LISTENING}
    return any(
        (_OUTER, p) in listening and not listening.issuperset({(_RECEIVING, p), (_ANSWERING, p)})
        for p in ports
    )


def is_unseen(layout: Layout) -> bool:
    """Says whether a proxy runs whose requests the watchdog would miss."""
    return _is_unseen(_proxy_ports(layout), list(connections.sockets()))


def _log(port: int) -> str:
    return f"use-{port}.log"  # in the proxy's working folder


def _operator_lock(layout: Layout) -> Path:
    return layout.state / "locks" / "operator"


def hold(layout: Layout) -> None:
    """Counts as use until this process ends, so that the pauses in an `up` are no idleness."""
    if (path := _operator_lock(layout)) not in _held:
        path.parent.mkdir(parents=True, exist_ok=True)
        _held[path] = path.open("ab")
        fcntl.flock(_held[path], fcntl.LOCK_SH)


def _is_held_by_an_operator(layout: Layout) -> bool:
    if not _operator_lock(layout).exists():
        return False
    with _looking:  # or one thread would take another's look for an operator
        if lock := locks.try_lock(_operator_lock(layout)):
            lock.close()
    return not lock


def _has_a_login() -> bool:
    """Looks for a child of sshd with a terminal. Tunnels, commands and a detached tmux are none."""
    names, parents = {}, set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            name, _, rest = path.read_bytes().partition(b"(")[2].rpartition(b")")
            _, parent, _, _, terminal, *_ = rest.split()
            names[int(path.parent.name)] = name
            if int(terminal):
                parents.add(int(parent))
    return any(names.get(parent, b"").startswith(b"sshd") for parent in parents)


def deployment(layout: Layout) -> str:
    """Names the step or the `up` that works on the node, or returns an empty string."""
    if any(step.is_running() for step in StepFiles.all(layout)):
        return "a step"
    return "pulumi up" if _is_held_by_an_operator(layout) else ""


def visitor(layout: Layout) -> str:
    """Does as `deployment`, and also names a login."""
    return deployment(layout) or ("a login" if _has_a_login() else "")


def _was_served(line: bytes) -> bool:
    try:
        return not 400 <= json.loads(line)["status"] < _CLIENT_LEFT
    except (ValueError, LookupError, TypeError):
        return False


class Use:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ports: set[int] = set()
        self._read_to: dict[int, tuple[int, int]] = {}  # each log's inode and size
        self._moved: dict[int, int] = {}  # each connection's traffic at the last look
        self.look()

    def look(self) -> str:
        """Names what has used the node since the last look, or returns an empty string."""
        sockets = list(connections.sockets())
        # A proxy whose file is lost goes on serving, so its port is kept while it counts there.
        self._ports &= {s.port for s in sockets if s.address == _ANSWERING}
        self._ports |= _proxy_ports(self._layout)
        requests = [*map(self._has_finished_one, self._ports), self._has_one_running(sockets)]
        if any(requests):
            return "a request"
        return visitor(self._layout) or (UNSEEN if _is_unseen(self._ports, sockets) else "")

    def _has_one_running(self, sockets: list[connections.Socket]) -> bool:
        """Says whether a request waits for the engine or moves. A stalled one does not count."""
        ours = {(address, port) for address in (_RECEIVING, _ANSWERING) for port in self._ports}
        open_ = [s for s in sockets if s.state == connections.ESTABLISHED]
        requests = [s for s in open_ if (s.address, s.port) in ours]
        moved = connections.bytes_moved() if requests else {}
        # Where the kernel does not tell the traffic, the queue at least shows a slow reader.
        now = {s.inode: moved.get(s.inode, s.unsent) for s in requests}
        before, self._moved = self._moved, now
        return any(
            now[s.inode] != before[s.inode]
            or (s.address == _ANSWERING and not s.unsent and now[s.inode] < _BUFFER)
            for s in requests
            if s.inode in before  # one that is seen only once may be refused. The log tells
        )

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
