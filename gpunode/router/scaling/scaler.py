"""Measures the load of each pool, and hands the decisions of the policy to its nodes."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import aiohttp

from gpunode.common import files
from gpunode.common.params import pools
from gpunode.common.params import router as table
from gpunode.common.scaling import pauses, spending
from gpunode.router.nodes.pool import Pool as Replicas
from gpunode.router.scaling import policy, schedule
from gpunode.router.scaling.machine import CloudKeys
from gpunode.router.scaling.member import Member, Surroundings, at_place
from gpunode.router.scaling.unit import Unit

_TICK_SECONDS, _LEAST_PAUSE = 0.5, 0.02

_log = logging.getLogger("gpunode.router")


@dataclass(eq=False)
class Demand:
    """One request that is load: it runs on one node, or waits for any of several."""

    nodes: list[str] = field(default_factory=list)


class Prospect(NamedTuple):
    """Says what a request can expect of a node that does not answer now."""

    is_awaited: bool
    reason: str  # empty if the replica knows better
    retry_after: float
    spent: spending.Spent | None


@dataclass
class _Group:
    entry: pools.Pool
    units: list[Unit]
    decision: policy.Decision = field(default_factory=policy.Decision)
    load: int = 0


def _identity(members: list[pools.Member]) -> str:
    """Returns what makes a unit another one. Its budget or its obstacle may change as it runs."""
    keys = ("node", "first_name", "port", "login", "machine")
    return files.fingerprint([[member.get(key) for key in keys] for member in members])


class Scaler:
    def __init__(
        self,
        replicas: Replicas,
        session: aiohttp.ClientSession,
        folder: Path,
        cloud_keys: CloudKeys,
        read_now: Callable[[], Awaitable[None]],
    ) -> None:
        self._replicas, self._read_now = replicas, read_now
        self._nudge = asyncio.Event()
        holder = secrets.token_hex(8)
        self._around = Surroundings(session, folder, cloud_keys, holder, self._nudge.set)
        self._groups: dict[str, _Group] = {}
        self._units: dict[str, tuple[Unit, asyncio.Task[None]]] = {}  # by identity
        self._by_node: dict[str, tuple[_Group, Unit, Member]] = {}
        self._demands: set[Demand] = set()
        self._used: set[str] = set()  # the nodes of requests that ended since the last decision
        self._is_frozen = False
        self._published: object = None
        self._tasks = {asyncio.create_task(self._run())}

    def follow(self, current: table.Table) -> None:
        """Takes over a table, and passes its replicas on as their nodes now stand."""
        self._table, self._around.node_key = current, current["node_key"]
        before, self._units = self._units, {}
        groups = {}
        for entry in current.get("pools", ()):
            members = entry["members"]
            parts = [members] if entry["is_cluster"] else [[member] for member in members]
            units = [self._unit(part, entry, before) for part in parts if part]
            group = groups[entry["group"]] = _Group(entry, units)
            if known := self._groups.get(entry["group"]):
                group.decision = known.decision
        for _, task in before.values():
            task.cancel()
        self._groups = groups
        self._by_node = {
            member.node: (group, unit, member)
            for group in groups.values()
            for unit in group.units
            for member in unit.members
        }
        self._published = None
        self._publish()
        self._nudge.set()

    def _unit(
        self,
        entries: list[pools.Member],
        pool: pools.Pool,
        before: dict[str, tuple[Unit, asyncio.Task[None]]],
    ) -> Unit:
        if not (known := before.pop(identity := _identity(entries), None)):
            unit = Unit([Member(entry, self._around) for entry in entries], self._nudge.set)
            known = unit, asyncio.create_task(unit.run())
            self._tasks.add(known[1])
            known[1].add_done_callback(self._tasks.discard)
        self._units[identity] = known
        known[0].scale = pool["scale"]
        for member, entry in zip(known[0].members, entries, strict=True):
            member.entry = entry
            member.judge_budget()
        return known[0]

    def _as_it_stands(self, replica: table.Replica) -> table.Replica:
        if replica["node"] not in self._by_node or replica.get("leaving"):
            return replica
        member = self._by_node[replica["node"]][2]
        if member.found == "unknown" and not member.machine:
            return replica
        found = replica.copy()
        if member.found != "running":
            found["parked"] = True
        elif "login" in found or "url" in found:
            found.pop("parked", None)
            if login := found.get("login"):
                found["login"] = at_place(login, member.place)
        return found

    def _publish(self) -> None:
        """Also lets the waiting requests look again, whenever their prospects have changed."""
        standing = [(m.found, m.place, u.state, u.bar) for _, u, m in self._by_node.values()]
        if standing != self._published:
            self._published = standing
            replicas = [self._as_it_stands(replica) for replica in self._table["replicas"]]
            self._replicas.follow({**self._table, "replicas": replicas})

    def can_wake(self, nodes: Iterable[str]) -> bool:
        return any(n in self._by_node and self._by_node[n][1].scale for n in nodes)

    def prospect(self, node: str, wakes: bool) -> Prospect | None:
        """Returns None for a node that is none of the scaler's."""
        if node not in self._by_node:
            return None
        unit = self._by_node[node][1]
        state, is_parked = unit.state, unit.state in ("parked", "parking")
        is_awaited = not unit.bar and (not is_parked or bool(unit.scale and wakes))
        reason = unit.doing or (f"it is {state}" if state not in ("running", "unknown") else "")
        return Prospect(is_awaited, reason, unit.backoff, unit.spent)

    @contextlib.contextmanager
    def demand(self) -> Iterator[Demand]:
        self._demands.add(demand := Demand())
        try:
            yield demand
        finally:
            self._demands.discard(demand)

    def note_waiting(self, demand: Demand, nodes: list[str]) -> None:
        demand.nodes = nodes
        self._nudge.set()

    def note_running(self, demand: Demand, node: str) -> None:
        demand.nodes = [node]
        self._used.add(node)

    def _loads(self) -> Counter[str]:
        """Counts each request once, in the group that could answer it soonest."""
        fitness = {node: unit.fitness for node, (_, unit, _) in self._by_node.items() if unit.scale}
        loads = Counter[str]()
        for demand in self._demands:
            if nodes := [node for node in demand.nodes if node in fitness]:
                loads[self._by_node[min(nodes, key=fitness.__getitem__)][0].entry["group"]] += 1
        # A short request may have come and gone unseen.
        loads |= Counter({self._by_node[n][0].entry["group"] for n in self._used if n in fitness})
        self._used.clear()
        return loads

    async def _take_pauses(self) -> None:
        paused = pauses.in_force(self._around.folder)
        if self._is_frozen and pauses.ALL_NODES not in paused:
            await self._read_now()  # the `up` may have revoked the key of a waiting request
            paused = pauses.in_force(self._around.folder)
        self._is_frozen = pauses.ALL_NODES in paused
        for unit, _ in self._units.values():
            unit.is_frozen = self._is_frozen
            reasons = (paused.get(member.first_name) for member in unit.members)
            unit.set_pause(next(filter(None, reasons), ""))

    def _decide(self) -> None:
        loads = self._loads()
        ready = {replica.node for replica in self._replicas.replicas if replica.state == "ready"}
        for name, group in self._groups.items():
            group.load, scale = loads[name], group.entry["scale"]
            # Until all have been looked at, a node that runs already might be passed over.
            if scale and all(unit.has_looked for unit in group.units):
                least = schedule.minimum(scale, time.time())
                nodes, now = [unit.fitness for unit in group.units], time.monotonic()
                group.decision = policy.decide(group.decision, scale, least, group.load, nodes, now)
                chosen = [index in group.decision.chosen for index in range(len(nodes))]
            else:
                chosen = [bool(scale) and unit.is_chosen for unit in group.units]
            for unit, is_chosen in zip(group.units, chosen, strict=True):
                unit.follow(is_chosen, unit.name in ready)

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_LEAST_PAUSE)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._nudge.wait(), _TICK_SECONDS if self._groups else None)
            self._nudge.clear()
            try:
                await self._take_pauses()
                self._publish()
                self._decide()
            # A fault must not end the loop, or no node would be woken or parked again.
            except Exception:
                _log.exception("the pools could not be scaled")
                await asyncio.sleep(5)

    def status(self) -> list[dict[str, object]]:
        return [
            {
                "group": name,
                "load": group.load,
                "wanted": group.decision.wanted,
                "count": len(group.units),
                "nodes": [
                    {"node": member.node, "state": unit.state, "doing": unit.doing}
                    for unit in group.units
                    for member in unit.members
                ],
            }
            for name, group in self._groups.items()
            if group.entry["scale"]
        ]

    async def close(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
