"""Wakes and parks one node of a pool, or a cluster as a whole, as its pool's decision says."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from gpunode.common.errors import GpunodeError
from gpunode.common.params.pools import Scale
from gpunode.common.scaling import pauses, spending
from gpunode.router.scaling.member import Member
from gpunode.router.scaling.policy import Fitness

FIRST_BACKOFF, LONGEST_BACKOFF = 10.0, 300.0
AILING_SECONDS = 60.0
_SHORTEST_LEASE, _LONGEST_LEASE = 10.0, 60.0
_LOOK_IF_PARKED, _LOOK_IF_UNSURE = 15.0, 2.0

State = Literal["unknown", "parked", "waking", "running", "parking", "gone"]

_log = logging.getLogger("gpunode.router")


async def _together(calls: Iterable[Awaitable[None]]) -> None:
    """Lets all calls end before it raises, so that no machine is still starting by then."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome:
            raise outcome


class Unit:
    """The scaler sets its public fields, and `run` acts on them."""

    def __init__(self, members: list[Member], changed: Callable[[], None]) -> None:
        self.members, self._changed = members, changed
        self.name = members[0].node
        self.scale: Scale | None = None
        self.is_chosen = False
        self.is_ready = False  # one of its engines answers
        self.pause = ""  # why it is left alone until `gpunode resume`
        self.is_frozen = False  # by an `up` or a `destroy`
        self.has_looked = False
        self._action: Literal["waking", "parking"] | None = None
        self._nudge = asyncio.Event()
        self._failure, self._failures, self._retry_at = "", 0, -math.inf
        self._refusal, self._park_at = "", math.inf
        self._due = math.inf  # when it should be ready, at the latest
        self._is_our_start = False  # we have started it, and it has not been ready since

    @property
    def state(self) -> State:
        found = {member.found for member in self.members}
        if self._action:
            return self._action
        if "gone" in found:
            return "gone"
        if "unknown" in found:
            return "unknown"
        if "stopping" in found or any(member.is_leaving for member in self.members):
            return "parking"
        if "parked" in found:
            return "parked"
        return "waking" if self._is_our_start or "starting" in found else "running"

    @property
    def spent(self) -> spending.Spent | None:
        found = (m.spent for m in self.members if m.spent and m.spent.until > time.time())
        return max(found, key=lambda spent: spent.until, default=None)

    @property
    def backoff(self) -> float:
        """Returns the seconds until it is tried again, after a start that failed."""
        return max(self._retry_at - time.monotonic(), 0)

    @property
    def bar(self) -> str:
        """Says why the pool cannot count on it. It is empty if the pool can."""
        if reason := str(self.spent or self.pause):
            return reason
        if any(member.is_held for member in self.members):
            return pauses.BY_HAND
        if self.state == "gone":
            return "its machine is gone; gpunode resume rents another"
        if self.state == "running" or self._action == "waking" or self._is_our_start:
            return ""
        obstacles = (member.entry.get("obstacle") for member in self.members)
        return next(filter(None, obstacles), self._failure if self.backoff else "")

    @property
    def doing(self) -> str:
        """Tells an operator or a waiting client what keeps it from answering, or from parking."""
        if bar := self.bar:
            return f"{bar}; next try in {self.backoff:.0f} s" if bar == self._failure else bar
        if self.is_frozen and self.state != "running":
            return "it waits for the end of pulumi up or destroy"
        problems = (member.problem for member in self.members)
        refusal = self._refusal if self.state == "running" and not self.is_chosen else ""
        return next(filter(None, problems), refusal and f"it is kept, since {refusal}")

    @property
    def fitness(self) -> Fitness:
        state = self.state
        if self.bar:
            return Fitness.BARRED
        if state == "unknown" or (state == "running" and time.monotonic() > self._due):
            return Fitness.AILING
        return Fitness[state.upper()]

    @property
    def _lease(self) -> float:
        after = self.scale["down_after"] if self.scale else 0
        return min(max(after, _SHORTEST_LEASE), _LONGEST_LEASE)

    @property
    def _boot_seconds(self) -> float:
        return max(member.entry["boot_seconds"] for member in self.members)

    def set_pause(self, reason: str) -> None:
        if self.pause and not reason:  # it was resumed, so the last look is out of date
            for member in self.members:
                member.is_held = False
            self._nudge.set()
        self.pause = reason

    def follow(self, is_chosen: bool, is_ready: bool) -> None:
        """Takes the pool's decision, and what the probes have found."""
        now = time.monotonic()
        if (is_chosen, is_ready) != (self.is_chosen, self.is_ready):
            self._nudge.set()
        self.is_chosen, self.is_ready = is_chosen, is_ready
        if not self._action and self._may_wake():
            self._nudge.set()
        if not any(member.found == "running" for member in self.members):
            self._park_at = self._due = math.inf
            return
        if is_ready:
            self._due, self._is_our_start, self._failures = now + AILING_SECONDS, False, 0
        self._due = self._due if self._due < math.inf else now + self._boot_seconds
        if is_chosen:
            self._park_at = now
        elif self._park_at == math.inf and self.scale:  # whoever started it may be about to use it
            self._park_at = now + self.scale["down_after"]

    async def run(self) -> None:
        try:
            while True:
                self._nudge.clear()
                try:
                    await self._step()
                # A fault must not end the loop, or the node would be neither woken nor parked.
                except Exception:
                    _log.exception("%s could not be handled", self.name)
                self.has_looked = True
                self._changed()
                await asyncio.sleep(0.05)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._nudge.wait(), self._pause())
        finally:
            await asyncio.gather(*(member.close() for member in self.members))

    def _pause(self) -> float:
        if self.state in ("parked", "gone"):
            return _LOOK_IF_PARKED
        is_new = any(time.monotonic() - member.since < AILING_SECONDS for member in self.members)
        is_sure = self.state == "running" and self.is_ready
        return _LOOK_IF_UNSURE if is_new and not is_sure else self._lease / 4

    def _may_wake(self) -> bool:
        is_asleep = self.has_looked and any(member.found != "running" for member in self.members)
        return self.is_chosen and is_asleep and not (self.is_frozen or self.bar)

    async def _step(self) -> None:
        if not self._may_wake():  # a wake takes its own look
            lease = self._lease if self.is_chosen else 0
            await _together(member.observe(lease) for member in self.members)
            if self._may_wake():  # it was chosen as a running one, so the pool must choose again
                self.is_chosen = False
        runs = any(member.found == "running" for member in self.members)
        self._is_our_start = self._is_our_start and runs
        if not self.scale or self.is_frozen or self.pause:
            return
        if self._may_wake():
            await self._act("waking", self._wake)
        elif self._is_our_start and time.monotonic() > self._due:
            await self._act("parking", lambda: self._give_up("its engine did not answer in time"))
        elif runs and not self.is_chosen and (self.spent or time.monotonic() >= self._park_at):
            await self._park()

    async def _act(
        self, action: Literal["waking", "parking"], work: Callable[[], Awaitable[None]]
    ) -> None:
        self._action = action
        self._changed()
        try:
            await work()
        finally:
            self._action = None

    async def _wake(self) -> None:
        _log.info("waking %s", self.name)
        try:
            await _together(member.wake(self._lease) for member in self.members)
        except GpunodeError as error:
            await self._give_up(error.message)
        else:
            self._is_our_start = not self.is_ready

    async def _give_up(self, reason: str) -> None:
        """Parks what has started of it, since that bills for nothing, and waits before a retry."""
        _log.warning("%s cannot be woken: %s", self.name, reason)
        self._action, self._is_our_start = "parking", False
        backoff = min(FIRST_BACKOFF * 2 ** min(self._failures, 10), LONGEST_BACKOFF)
        self._failure, self._failures = reason, self._failures + 1
        self._retry_at = time.monotonic() + backoff
        self._changed()
        for member in (member for member in self.members if member.has_started):
            refusal = ""
            with contextlib.suppress(GpunodeError):  # without a watchdog nothing else would park it
                refusal = await member.drain()
            try:
                if not refusal:
                    await member.switch_off()
            except GpunodeError as error:
                _log.warning("%s could not be parked again: %s", member.node, error)

    async def _drain(self, running: list[Member]) -> str:
        try:
            for member in running:  # the head first, which needs its workers until it has drained
                if refusal := await member.drain():
                    return refusal
        except GpunodeError as error:
            return error.message
        return ""

    async def _park(self) -> None:
        running = [member for member in self.members if member.found == "running"]
        # It counts as running until the watchdog agrees, or a refusal would wake another node.
        draining = asyncio.create_task(self._drain(running))
        try:
            while not (await asyncio.wait([draining], timeout=0.2))[0]:
                if self.is_chosen:  # a new request must not wait for a long answer to end
                    # It may have parked by now, and another would be woken if it looked so.
                    await self._act("waking", lambda: running[0].stay(self._lease))
        finally:
            draining.cancel()
        refusal = draining.result()
        is_wanted_again = self.is_chosen or self.is_frozen
        if not refusal and not (is_wanted_again and running[0].found == "running"):
            _log.info("parking %s", self.name)
            try:
                await self._act("parking", lambda: _together(m.switch_off() for m in running))
                self._refusal = ""
                return
            except GpunodeError as error:
                refusal = error.message
        if refusal and refusal != self._refusal:
            _log.info("%s is kept, since %s", self.name, refusal)
        self._refusal, self._park_at = refusal, time.monotonic() + self._lease / 2
        for member in (member for member in running if member.is_drained):
            await member.stay(self._lease if self.is_chosen else 0)
