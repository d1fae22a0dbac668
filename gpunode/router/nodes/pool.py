"""Holds the replicas of the current table, and finds those that can take a request."""

import asyncio
import contextlib
import time
from typing import NamedTuple

import aiohttp

from gpunode.common import files
from gpunode.common.params import router as table
from gpunode.router.nodes import balance
from gpunode.router.nodes.replica import BROKEN, PROBE_SECONDS, Replica

_WAY = ("node", "engine", "url", "tls", "login", "port", "parked")
_TRUST_SECONDS = 60


class Wanted(NamedTuple):
    """Says what a request needs of a replica."""

    method: str
    path: str
    model: str | None  # its plain name


class Pool:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._by_way: dict[str, Replica] = {}
        self._watches: set[asyncio.Task[None]] = set()
        self._change = asyncio.Event()
        self._by_model: dict[str, dict[Replica, str]] | None = None
        self._trusted: dict[str, float] = {}

    @property
    def replicas(self) -> list[Replica]:
        return list(self._by_way.values())

    def follow(self, current: table.Table) -> None:
        """Takes over a table. A replica that is reached as before keeps its connections."""
        before, self._by_way = self._by_way, {}
        for entry in current["replicas"]:
            way = files.fingerprint([entry.get(key) for key in _WAY])
            if way in self._by_way:
                continue
            is_kept = way in before and (not before[way].is_retired or entry.get("leaving"))
            replica = self._by_way[way] = before.pop(way) if is_kept else self._start(entry)
            replica.entry, replica.key = entry, current["node_key"]
            replica.passes_keys_on = current["passes_keys_on"]
        for replica in before.values():
            replica.is_retired = True
        self._changed()

    def _start(self, entry: table.Replica) -> Replica:
        replica = Replica(entry, self._session, self._changed)
        if replica.state != "parked":
            self._watches.add(watch := asyncio.create_task(replica.watch()))
            watch.add_done_callback(self._watches.discard)
        return replica

    def _changed(self) -> None:
        self._by_model = None
        self._change.set()
        self._change = asyncio.Event()

    async def changed(self, seconds: float) -> None:
        """Waits until a replica or the table changes, but no longer than `seconds`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._change.wait(), seconds)

    async def probe_now(self) -> None:
        """Asks the ready engines for their models, since one may have just got another."""
        ready = [replica.probed() for replica in self.replicas if replica.state == "ready"]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*ready), PROBE_SECONDS)

    def by_model(self) -> dict[str, dict[Replica, str]]:
        """Returns, for each model's plain name, its replicas and what each of them calls it."""
        if self._by_model is None:
            self._by_model = {}
            for replica in self.replicas:
                for plain, name in replica.models().items():
                    self._by_model.setdefault(plain, {})[replica] = name
        return self._by_model

    def models(self, method: str = "", path: str = "") -> list[str]:
        """Lists the models' names; with a path, only those of engines that have this route."""
        return [
            next(iter(names.values()))
            for _, names in sorted(self.by_model().items())
            if not path or any(replica.has_route(method, path) for replica in names)
        ]

    def candidates(self, wanted: Wanted) -> list[Replica]:
        """Returns the replicas that serve a request, whether or not they are ready."""
        serving = self.replicas if wanted.model is None else self.by_model().get(wanted.model, ())
        return [replica for replica in serving if replica.has_route(wanted.method, wanted.path)]

    @staticmethod
    def choose(ready: list[Replica], conversation: bytes | None) -> Replica:
        named = {replica.name: replica for replica in ready}
        return named[balance.choose({n: r.running for n, r in named.items()}, conversation)]

    async def nodes_admit(self, key: str) -> bool:
        """Asks a node about a key, for a router that has none of its own."""
        now = time.monotonic()
        self._trusted = {known: end for known, end in self._trusted.items() if end > now}
        if key in self._trusted:
            return True
        headers = {"Authorization": f"Bearer {key}"}
        for replica in (replica for replica in self.replicas if replica.state == "ready"):
            with contextlib.suppress(*BROKEN, ValueError):
                async with (
                    asyncio.timeout(PROBE_SECONDS),
                    replica.request("GET", "/v1/models", headers) as answer,
                ):
                    if answer.status == 200:
                        self._trusted[key] = now + _TRUST_SECONDS
                    if answer.status in (200, 401):
                        return answer.status == 200
        return False

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)
