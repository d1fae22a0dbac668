"""Writes the file from which the running router takes its nodes, keys and limits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

from gpunode.common import files
from gpunode.common.params.router import (
    ROUTER_CLIENT,
    TABLE_FORMAT,
    ClientLimits,
    Replica,
    RouterMemory,
    RouterParams,
    RouterSecrets,
    Table,
    TableClient,
)
from gpunode.node import services
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import served
from gpunode.node.system import accounts

NAME = "router"  # of the service, of its step, and of the table's lock
_NEEDED = Table.__annotations__.keys() - {"pools"}


def path(layout: Layout) -> Path:
    return services.manager(layout).folder(NAME) / "table.json"


def read(layout: Layout) -> Table | None:
    """Returns the table, unless it is missing or damaged."""
    found = files.read_json(path(layout))
    return cast(Table, found) if found.keys() >= _NEEDED else None


def write(layout: Layout, table: Table) -> None:
    text = json.dumps(table, indent=1, sort_keys=True)
    services.manager(layout).write_private(path(layout), text, accounts.ROUTER)


def _clients(limits: Mapping[str, ClientLimits], keys: Mapping[str, str]) -> dict[str, TableClient]:
    return {
        name: {"key_sha256": hashlib.sha256(keys[name].encode()).hexdigest(), "limits": its}
        for name, its in {**limits, ROUTER_CLIENT: ClientLimits()}.items()
        if name in keys
    }


def _with_key(replica: Replica, secrets: RouterSecrets) -> Replica:
    if (login := replica.get("login")) and (key := secrets.get("tunnel_key")):
        return {**replica, "login": {**login, "private_key": key}}
    return replica


def _way(replica: Replica) -> tuple[object, ...]:
    login = replica.get("login", {})
    return replica.get("url"), login.get("jump"), login.get("address"), replica.get("port")


def build(params: RouterParams, secrets: RouterSecrets, answering: Iterable[Replica]) -> Table:
    """Returns the table. `answering` are the replicas that the router uses at present.

    Those of them that the stack file no longer has stay, since their successors may yet fail.
    """
    planned, keys = params["replicas"], secrets["api_keys"]
    ways, parked = {_way(r) for r in planned}, {r["node"] for r in planned if r.get("parked")}
    leaving: list[Replica] = [
        {**replica, "leaving": True}
        for replica in answering
        if _way(replica) not in ways and replica["node"] not in parked
    ]
    return {
        "format": TABLE_FORMAT,
        "replicas": [_with_key(replica, secrets) for replica in [*planned, *leaving]],
        "clients": _clients(params["clients"], keys),
        "node_key": keys[ROUTER_CLIENT],
        "passes_keys_on": False,
        "cors": params["cors"],
        "hold": params["hold"],
    }


def admit_only(
    job: Job, keys: Mapping[str, str], planned: Mapping[str, ClientLimits] | None = None
) -> bool:
    """Gives the clients today's keys and takes the others out. Says whether that was a change.

    `planned` has each client's limits, so that a new one need not wait for the router's own step.
    There are none once the router has left the stack file.
    """
    layout, stored = job.layout, StepFiles(job.layout, NAME)
    with job.exclusively(NAME):
        if not (before := read(layout)):
            return False
        limits = dict(recorded["clients"]) if (recorded := served.router(layout)) else {}
        limits |= {name: client["limits"] for name, client in before["clients"].items()}
        limits |= planned or {}
        table = before.copy()
        table["clients"] = _clients(limits, keys)
        table["node_key"] = keys.get(ROUTER_CLIENT, before["node_key"])
        if table == before:
            return False
        known = cast(RouterMemory, stored.read().get("memory", {})).get("table")
        was_intact = files.checksum(path(layout)) == known
        write(layout, table)
        if was_intact:  # so that our edit does not show as drift, and another's still does
            stored.amend_memory(RouterMemory(table=files.checksum(path(layout))))
    return True
