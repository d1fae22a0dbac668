"""Asks the running router which table it has, and how it sees its replicas."""

from __future__ import annotations

from typing import TypedDict, cast

from gpunode.common import files
from gpunode.common.params.router import Replica
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node import services
from gpunode.node.layout import Layout
from gpunode.node.router import table
from gpunode.node.serving import loopback
from gpunode.node.system import processes


class Seen(TypedDict):
    node: str
    engine: str
    state: str
    reason: str


class Status(TypedDict):
    table: str  # the file's checksum
    replicas: list[Seen]


def status(layout: Layout, port: int) -> Status | None:
    """Returns None if the router does not answer. A call also makes it read its table."""
    # While it is stopped, another program may have the port, and would get the key.
    if not (current := table.read(layout)) or not services.manager(layout).pid(table.NAME):
        return None
    try:
        found = loopback.call(port, "/_router/status", key=current["node_key"], timeout=5)
    except Stopped:
        raise
    except (StepError, ValueError):
        return None
    return cast(Status, found)


def has_table(layout: Layout, port: int) -> bool:
    found = status(layout, port)
    return found is not None and found["table"] == files.checksum_if_present(table.path(layout))


def await_table(layout: Layout, port: int, seconds: float) -> bool:
    return processes.wait_until(lambda: has_table(layout, port), seconds)


def replicas(layout: Layout, port: int) -> list[tuple[Replica, Seen]]:
    """Returns each replica of the table, with what the router says of it."""
    found, current = status(layout, port), table.read(layout)
    if not found or not current:
        return []
    # An engine that moves is there twice, and the better state counts.
    ordered = sorted(found["replicas"], key=lambda seen: seen["state"] != "down")
    by_name = {(seen["node"], seen["engine"]): seen for seen in ordered}
    named = ((replica, (replica["node"], replica["engine"])) for replica in current["replicas"])
    return [(replica, by_name[name]) for replica, name in named if name in by_name]


def answering(layout: Layout, port: int) -> list[Replica]:
    found = replicas(layout, port)
    return [replica for replica, seen in found if seen["state"] in ("ready", "draining")]
