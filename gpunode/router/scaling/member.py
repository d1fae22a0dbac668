"""Knows how one node of a pool stands, from its cloud and from its watchdog."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import aiohttp

from gpunode.common.errors import GpunodeError
from gpunode.common.params import pools
from gpunode.common.scaling import leases, spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.router.scaling.machine import CloudKeys, Machine
from gpunode.router.scaling.watchdog import Watchdog
from gpunode.spec.addresses import moved

_ASK_SECONDS, _DRAIN_SECONDS, _SAVE_SECONDS = 10, 3600, 30
_KNOCK_SECONDS = 0.2

Found = Literal["unknown", "parked", "starting", "stopping", "running", "gone"]

_log = logging.getLogger("gpunode.router")


@dataclass
class Surroundings:
    """Holds what all members share."""

    session: aiohttp.ClientSession
    folder: Path
    cloud_keys: CloudKeys
    holder: str  # this router's name in its leases
    changed: Callable[[], None]
    node_key: str = ""


def at_place(login: Mapping[str, object], place: tuple[str, int] | None) -> Mapping[str, object]:
    """Returns the login with a machine's present address. Its pinned host key stays."""
    return {**login, "address": moved(str(login["address"]), place)} if place else login


async def _await_sshd(host: str, port: int) -> None:
    """Knocks often, since TCP's own tries at a machine that boots soon lie many seconds apart."""
    patience = 0.5  # it grows, for a link that is slower than that
    while True:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(patience := patience * 1.01):
                reader, writer = await asyncio.open_connection(host, port)
            with contextlib.closing(writer):
                async with asyncio.timeout(_ASK_SECONDS):
                    if await reader.read(1):  # a port that is only forwarded closes without a word
                        return
        await asyncio.sleep(_KNOCK_SECONDS)


class Member:
    def __init__(self, entry: pools.Member, around: Surroundings) -> None:
        self.entry, self._around = entry, around
        self.node, self.first_name = entry["node"], entry["first_name"]
        self.found: Found = "unknown"
        self.place: tuple[str, int] | None = None  # of a rented one's SSH, while it runs
        self.problem = ""  # why its cloud or its watchdog could not be asked
        self.is_held = False
        self.is_leaving = False  # another router, or its own watchdog, is about to park it
        self.spent: spending.Spent | None = None
        self.has_started = False  # the last wake got so far that it bills
        self.is_drained = False  # at our request
        self.has_answered = False  # its watchdog, at the last try
        self._watchdog: Watchdog | None = None
        self._store = IntervalStore(around.folder)
        self._intervals: list[spending.Interval] = []
        self._has_news = True  # for the watchdog
        self._saved = 0.0
        self.since = time.monotonic()  # when `found` last changed
        self._running_at: float | None = None  # when it was last seen to run, unless it stopped

    @property
    def machine(self) -> Machine | None:
        handle, around = self.entry.get("machine"), self._around
        return Machine(self.node, handle, around.cloud_keys, around.folder) if handle else None

    async def _become(self, found: Found, place: tuple[str, int] | None = None) -> None:
        if place != self.place or (self.machine and found != "running"):
            await self.hang_up()
        if found == "running":
            self._note_running()
        elif found in ("parked", "gone"):
            self._running_at, self.is_leaving = None, False
        if found == "parked" and self.found != "parked":
            now = time.time()  # a parked second, so that no reader takes it to have run on
            self._merge([spending.interval(now, now + 1, False, self.entry["prices"])])
        was, self.found, self.place = self.found, found, place
        self.since = self.since if found == was else time.monotonic()
        if found != was or time.monotonic() - self._saved > _SAVE_SECONDS:
            await self._save()
        self.judge_budget()
        self._around.changed()

    def _note_running(self) -> None:
        """Adds our own account, which also covers a machine whose watchdog never answers."""
        now, since = time.time(), self._running_at
        if since and now - since < 2 * _SAVE_SECONDS:  # else this machine may have slept
            self._merge([spending.interval(since, now, True, self.entry["prices"])])
        self._running_at = now

    def _merge(self, intervals: list[spending.Interval]) -> None:
        month = spending.month_of(time.time())[0]
        whole = spending.merged([*self._intervals, *intervals])
        self._intervals = [one for one in whole if one["end"] > month]

    async def _save(self) -> None:
        """Exchanges intervals with the file, to which commands and other routers also write."""

        def exchange(ours: list[spending.Interval]) -> list[spending.Interval]:
            self._store.add(self.first_name, ours)
            return self._store.read(spending.month_of(time.time())[0]).get(self.first_name, [])

        self._saved, self._has_news = time.monotonic(), True
        try:
            self._merge(await asyncio.to_thread(exchange, self._intervals))
        except GpunodeError as error:
            _log.warning("%s", error)

    def judge_budget(self) -> None:
        budget, prices = self.entry["budget"], self.entry["prices"]
        self.spent = spending.spent(budget, self._intervals, time.time(), prices)

    async def _ask(self, path: str, lease: float, seconds: float = _ASK_SECONDS) -> leases.Standing:
        around = self._around
        if not self._watchdog:
            login = self.entry.get("login")
            login = login and at_place(login, self.place)
            self._watchdog = Watchdog(around.session, login, self.entry["port"])
        news = self._intervals if self._has_news else []
        ask: leases.Ask = {"holder": around.holder, "seconds": lease, "intervals": news}
        self.has_answered = False
        standing = await self._watchdog.ask(path, around.node_key, ask, seconds)
        self.has_answered, self._has_news, self.problem = True, False, ""
        self.is_held = standing["is_held"]
        self._merge(spending.until(standing["intervals"], time.time()))
        self.is_leaving = standing["is_leaving"]
        await self._become("parked" if standing["is_parked"] else "running", self.place)
        return standing

    async def observe(self, lease: float) -> None:
        """Finds out how it stands, and renews the lease if it runs."""
        entry, machine, unheard = self.entry, self.machine, ""
        if machine and not (self.found == "running" and self.has_answered):
            try:
                seen = await machine.look()
            except GpunodeError as error:
                unheard = error.message
                if self.found == "unknown":  # it may serve although its cloud is down
                    self.place = self.place or machine.last_place()
            else:
                # A cloud does not say which way a machine is going, but its last state does.
                way: Found = "stopping" if self.found in ("running", "stopping") else "starting"
                await self._become(way if seen.state == "changing" else seen.state, seen.place)
        self.problem = unheard
        is_set_up = entry["port"] and ("login" in entry or not entry.get("obstacle"))
        if is_set_up and (not machine or self.place):
            try:
                await self._ask(leases.LEASE, lease)
            except GpunodeError as error:
                self.problem = unheard or error.message

    async def wake(self, lease: float) -> None:
        """Returns once its watchdog has granted the lease, or raises."""
        self.has_started = self.is_drained = False
        await self._save()
        self.judge_budget()
        if self.spent:
            raise GpunodeError(str(self.spent))
        if machine := self.machine:
            seen = await machine.start()
            self.has_started = True
            self._note_running()
            try:
                async with asyncio.timeout(self.entry["boot_seconds"]):
                    standing = await self._greet(seen.place, lease)
            except TimeoutError:
                raise GpunodeError(f"it did not come up in time: {self.problem}") from None
        else:
            standing = await self._ask(leases.RESUME, lease)
        if standing["refusal"]:
            raise GpunodeError(standing["refusal"])
        self.has_started = True

    async def _greet(self, place: tuple[str, int] | None, lease: float) -> leases.Standing:
        """Waits for the watchdog of a machine that its cloud has just started."""
        if place and not self.entry.get("login", {}).get("jump"):
            self.problem = "its machine runs, and its SSH has not answered the router yet"
            await _await_sshd(*place)
        await self._become("running", place)
        while True:
            try:
                return await self._ask(leases.RESUME, lease)
            except GpunodeError as error:
                self.problem = error.message
            await asyncio.sleep(_KNOCK_SECONDS)

    async def drain(self) -> str:
        """Asks the watchdog to let it go, and returns the reason if that refuses."""
        self.is_drained = False
        refusal = (await self._ask(leases.PARK, 0, _DRAIN_SECONDS))["refusal"]
        self.is_drained = not refusal
        return refusal

    async def stay(self, lease: float) -> None:
        """Lets requests through again, after a drain that no parking followed."""
        self.is_drained = False
        if self.found == "stopping":  # its cloud has refused
            await self.observe(0)
        if self.found == "running":
            with contextlib.suppress(GpunodeError):  # the watchdog does so itself after a while
                await self._ask(leases.RESUME, lease)

    async def switch_off(self) -> None:
        if machine := self.machine:
            await self._become("stopping")
            await machine.park()
            await self._become("parked")
        self.is_drained = False

    async def hang_up(self) -> None:
        watchdog, self._watchdog, self.has_answered = self._watchdog, None, False
        if watchdog:
            await watchdog.close()

    async def close(self) -> None:
        await self.hang_up()
        await self._save()
