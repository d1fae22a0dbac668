"""Records when the node runs, and holds that against its budget."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import NamedTuple

from gpunode.common import files
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Interval, Spent
from gpunode.node.limits import clock
from gpunode.node.limits.clock import Clock, Moment, Settings
from gpunode.node.limits.ledger import Ledger

_SAVE_SECONDS = 300  # meanwhile the clock's file, which each tick writes anyway, has the rest
_NEWS_SECONDS = 10  # so much running that only a router knew of is saved at once
_JITTER = 1  # between the two clocks of a moment
_LONGEST_PARKING = 1000 * spending.DAY  # a longer one is more likely a wrong clock
_PERIODS = {"hours_per_day": spending.day_of, "usd_per_month": spending.month_of}


def whole_budgets(settings: Settings) -> dict[str, float]:
    """Returns for how many seconds each budget lasts at most."""
    budget, prices = settings.get("budget", {}), settings.get("prices", spending.FREE)
    found = {}
    if hours := budget.get("hours_per_day"):
        found["hours_per_day"] = hours * spending.HOUR
    if usd := budget.get("usd_per_month"):
        price = prices["running"]
        found["usd_per_month"] = usd / price * spending.HOUR if price else math.inf
    return found


def _since_the_last_tick(
    before: Clock, now: Moment, settings: Settings, was_asked: bool, is_running: bool
) -> list[Interval]:
    """Their length is by the clock that cannot be set, and only their place by the time of day."""
    prices, is_rented = settings.get("prices", spending.FREE), settings["is_rented"]
    if not before:
        return [spending.interval(now.time - now.age, now.time, True, prices)] if is_rented else []
    is_same_boot = before["boot"] == now.boot
    start = now.time - now.age + (before["age"] if is_same_boot else 0)
    if abs(start - before["time"]) < _JITTER:
        start = before["time"]
    found = [spending.interval(start, now.time, is_running, prices)]
    if not is_same_boot and start - before["time"] < _LONGEST_PARKING:
        has_billed = is_rented and not clock.was_resumed(before, now, was_asked)
        found.append(spending.interval(before["time"], start, has_billed, prices))
    return found


class _Allowance(NamedTuple):
    """What is left of a budget. Until its period ends it only falls, however the clock is set."""

    seconds: float
    ends: float  # as `Moment.age`


class Meter:
    """The watchdog counts with it, while the threads that answer routers tell and ask it."""

    def __init__(self, stored: Ledger, settings: Settings, unsaved: list[Interval]) -> None:
        self._ledger, self._settings = stored, settings
        self._budget = settings.get("budget", {})
        self._prices = settings.get("prices", spending.FREE)
        self._lock = threading.Lock()  # never held while the disk is used
        self._now = Moment.now()
        self._stamp = files.stamp(stored.path)
        self._known = spending.merged([*stored.read(), *unsaved])
        self._allowances: dict[str, _Allowance] = {}
        self._next_save = -math.inf
        self.unsaved = unsaved

    def count(self, before: Clock, now: Moment, was_asked: bool, is_parked: bool) -> None:
        """Records the time since the last tick. `was_asked` says that parking was asked for."""
        is_running = not (is_parked and before.get("is_parked", True))
        new = _since_the_last_tick(before, now, self._settings, was_asked, is_running)
        self.unsaved = spending.merged([*self.unsaved, *new])
        if (stamp := files.stamp(self._ledger.path)) != self._stamp:
            self._stamp, new = stamp, [*new, *self._ledger.read()]
        with self._lock:
            ran = now.age - self._now.age if is_running else 0
            self._now = now
            # A clock that is put right may lead back into the month before.
            since = spending.month_of(now.time)[0] - 31 * spending.DAY
            self._known = spending.until([*self._known, *new], math.inf, since)
            self._allow(ran)
            known, is_due = self._known, now.age >= self._next_save
            if is_due:
                self._next_save = now.age + _SAVE_SECONDS
        if is_due:
            with contextlib.suppress(OSError):  # a full disk must not keep a node billing
                self._ledger.add([*known, *self.unsaved])
                self.unsaved = []
                self._ledger.copy_soon()

    def _counted(self) -> list[Interval]:
        """Adds the guesses, which are neither stored nor told to anyone."""
        return [*self._known, *self._settings.get("assumed", [])]

    def _allow(self, ran: float) -> None:
        now = self._now
        found = spending.left(self._budget, self._counted(), now.time, self._prices)
        for name, seconds in found.items():
            former = self._allowances.get(name)
            if former and now.age < former.ends:
                left = max(min(seconds, former.seconds - ran), 0)
                self._allowances[name] = _Allowance(left, former.ends)
            else:
                ends = now.age + _PERIODS[name](now.time)[1] - now.time
                self._allowances[name] = _Allowance(seconds, ends)

    def exchange(self, told: list[Interval]) -> list[Interval]:
        """Takes in a router's intervals, and returns this month's."""
        with self._lock:
            now = self._now.time
            start = spending.month_of(now)[0]
            before = spending.totals(self._known, start, now)
            self._known = spending.merged([*self._known, *spending.until(told, now)])
            after = spending.totals(self._known, start, now)
            if after.running_seconds - before.running_seconds > _NEWS_SECONDS:
                self._next_save = -math.inf
            self._allow(0)
            return spending.until(self._known, now, start)

    def left(self) -> dict[str, float]:
        with self._lock:
            return {name: allowance.seconds for name, allowance in self._allowances.items()}

    def spent(self) -> Spent | None:
        """Names the budget that has nothing left, or only the last seconds, for draining."""
        with self._lock:
            now, found = self._now, []
            nearly = spending.spent(self._budget, self._counted(), now.time, self._prices)
            for name, (seconds, ends) in self._allowances.items():
                is_low = not seconds or (nearly is not None and nearly.limit == name)
                if is_low and seconds < ends - now.age:  # else the next period comes first
                    found.append(Spent(name, round(now.time + ends - now.age)))
            return max(found, key=lambda one: one.until, default=None)

    def respite(self, limit: str) -> float:
        """Returns for how long a node that starts although spent waits for an `up` to log in."""
        return min(max(whole_budgets(self._settings)[limit] / 10, 30), 180)
