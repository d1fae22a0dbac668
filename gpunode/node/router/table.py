"""Writes the file from which the running router takes its nodes, keys and limits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar, cast

from gpunode.common import files
from gpunode.common.node_key import RouterKey
from gpunode.common.params.pools import Member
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
from gpunode.common.params.router_keys import rented_members
from gpunode.node import services
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import served
from gpunode.node.system import accounts

NAME = "router"  # of the service, of its step, and of the table's lock
_NEEDED = Table.__annotations__.keys() - {"pools"}

Entry = TypeVar("Entry", Replica, Member)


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


def _with_key(entry: Entry, secrets: RouterSecrets) -> Entry:
    entry = entry.copy()
    if (login := entry.get("login")) and (key := secrets.get("tunnel_key")):
        entry["login"] = {**login, "private_key": key}
    return entry


def _member(planned: Member, secrets: RouterSecrets, keys: Mapping[str, RouterKey]) -> Member:
    member = _with_key(planned, secrets)
    if machine := member.get("machine"):
        if key := keys.get(member["first_name"]):
            member["machine"] = {**machine, "credentials": key}
        else:
            member.setdefault("obstacle", "the router has no credential for it until a pulumi up")
    return member


def is_followed(replica: Replica) -> bool:
    """Says whether its login only stands in for the address that its cloud tells the router."""
    address = str(replica.get("login", {}).get("address", ""))
    return address.partition(":")[0].endswith(".invalid")


def _way(replica: Replica) -> tuple[object, ...]:
    login = replica.get("login", {})
    return replica.get("url"), login.get("jump"), login.get("address"), replica.get("port")


def build(
    params: RouterParams,
    secrets: RouterSecrets,
    answering: Iterable[Replica],
    cloud_keys: Mapping[str, RouterKey],
) -> Table:
    """Returns the table. `answering` are the replicas that the router uses at present.

    Those of them that the stack file no longer has stay, since their successors may yet fail.
    """
    planned, keys = params["replicas"], secrets["api_keys"]
    ways, parked = {_way(r) for r in planned}, {r["node"] for r in planned if r.get("parked")}
    # A rented node of a pool is reached through its member, and in no other way.
    settled = parked | {member["node"] for member in rented_members(params)}
    leaving: list[Replica] = [
        {**replica, "leaving": True}
        for replica in answering
        if _way(replica) not in ways and replica["node"] not in settled and not is_followed(replica)
    ]
    table: Table = {
        "format": TABLE_FORMAT,
        "replicas": [_with_key(replica, secrets) for replica in [*planned, *leaving]],
        "clients": _clients(params["clients"], keys),
        "node_key": keys[ROUTER_CLIENT],
        "passes_keys_on": False,
        "cors": params["cors"],
        "hold": params["hold"],
    }
    if pools := params.get("pools"):
        table["pools"] = [
            {**pool, "members": [_member(m, secrets, cloud_keys) for m in pool["members"]]}
            for pool in pools
        ]
    return table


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
