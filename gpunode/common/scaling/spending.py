"""Sums up when a node ran and what it cost, and holds that against its budget.

All moments are as `time.time()`. Days and months are those of UTC.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

HOUR, DAY = 3600, 86_400
GLANCE = 0.001  # seconds; the length of the interval that stands for one look at a machine
_LEAST_RUN = 60  # seconds; a node with less left than this is not worth starting


class Interval(TypedDict):
    """A time in which a node had a machine. It is a stored format."""

    start: float
    end: float
    running: bool  # else it was parked; where the two overlap, running counts
    usd_per_hour: float  # 0 if it is free, or if nobody knows


class Budget(TypedDict, total=False):
    hours_per_day: float
    usd_per_month: float


class Prices(TypedDict):
    """What a node's present machine bills, in dollars an hour."""

    running: float
    parked: float


FREE: Prices = {"running": 0, "parked": 0}


class Totals(NamedTuple):
    running_seconds: float
    parked_seconds: float
    usd: float


def interval(start: float, end: float, running: bool, prices: Prices) -> Interval:
    price = prices["running"] if running else prices["parked"]
    return {"start": start, "end": end, "running": running, "usd_per_hour": price}


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    """Joins several witnesses' accounts into one, in order and without overlaps.

    Where they differ, the dearer one counts. So merging the same account twice changes nothing.
    """
    edges = sorted(
        (moment, step, (one["running"], one["usd_per_hour"]))
        for one in intervals
        if one["end"] > one["start"]
        for moment, step in ((one["start"], 1), (one["end"], -1))
    )
    found: list[Interval] = []
    covering: dict[tuple[bool, float], int] = {}
    since = 0.0
    for moment, step, kind in edges:
        if covering and moment > since:
            running, price = max(covering)
            last = found[-1] if found else None
            if last and (last["end"], last["running"], last["usd_per_hour"]) == (
                since,
                running,
                price,
            ):
                last["end"] = moment
            else:
                found.append(
                    {"start": since, "end": moment, "running": running, "usd_per_hour": price}
                )
        since, covering[kind] = moment, covering.get(kind, 0) + step
        if not covering[kind]:
            del covering[kind]
    return found


def until(intervals: Iterable[Interval], now: float, since: float = -math.inf) -> list[Interval]:
    """Merges the intervals that end after `since`, and cuts off what a wrong clock put ahead."""
    recent = (one for one in intervals if one["end"] > since)
    return merged({**one, "end": min(one["end"], now)} for one in recent)


def parked_until(intervals: Iterable[Interval], now: float, prices: Prices) -> list[Interval]:
    """Adds that a machine which still exists has been parked since it was last heard of."""
    known = merged(intervals)
    return merged([*known, interval(known[-1]["end"], now, False, prices)]) if known else []


def totals(intervals: Iterable[Interval], since: float, until: float) -> Totals:
    running = parked = usd = 0.0
    for one in merged(one for one in intervals if one["end"] > since):
        seconds = max(min(one["end"], until) - max(one["start"], since), 0)
        usd += one["usd_per_hour"] * seconds / HOUR
        running += seconds if one["running"] else 0
        parked += 0 if one["running"] else seconds
    return Totals(running, parked, usd)


def day_of(now: float) -> tuple[float, float]:
    start = now // DAY * DAY
    return start, start + DAY


def month_of(now: float) -> tuple[float, float]:
    today = datetime.datetime.fromtimestamp(day_of(now)[0], datetime.timezone.utc)
    first = today.replace(day=1)
    return first.timestamp(), (first + datetime.timedelta(days=32)).replace(day=1).timestamp()


def _seconds_for(usd: float, prices: Prices) -> float:
    """Returns for how long this money pays for running in place of being parked."""
    extra = prices["running"] - prices["parked"]
    return max(usd, 0) / extra * HOUR if extra > 0 else math.inf


def left(
    budget: Budget, intervals: Iterable[Interval], now: float, prices: Prices
) -> dict[str, float]:
    """Returns, for each key of the budget, how many more seconds the node may run.

    The month's money also has to pay for the parked machine until the month ends.
    """
    known, found = parked_until(intervals, now, prices), {}
    if hours := budget.get("hours_per_day"):
        used = totals(known, day_of(now)[0], now).running_seconds
        found["hours_per_day"] = max(hours * HOUR - used, 0)
    if usd := budget.get("usd_per_month"):
        start, end = month_of(now)
        usd -= totals(known, start, now).usd + prices["parked"] * (end - now) / HOUR
        found["usd_per_month"] = min(_seconds_for(usd, prices), 31 * DAY)
    return found


class Spent(NamedTuple):
    limit: str  # the key of the budget
    until: float  # when the node may run again

    def __str__(self) -> str:
        moment = datetime.datetime.fromtimestamp(self.until, datetime.timezone.utc)
        return f"its {self.limit} is spent until {moment:%Y-%m-%d %H:%M} UTC"


def spent(
    budget: Budget, intervals: Iterable[Interval], now: float, prices: Prices
) -> Spent | None:
    """Says which budget keeps a node from being started, if any does."""
    whole = {
        "hours_per_day": budget.get("hours_per_day", 0) * HOUR,
        "usd_per_month": _seconds_for(budget.get("usd_per_month", 0), prices),
    }
    ends = {"hours_per_day": day_of(now)[1], "usd_per_month": month_of(now)[1]}
    found = [
        Spent(name, ends[name])
        for name, seconds in left(budget, intervals, now, prices).items()
        if seconds <= min(_LEAST_RUN, whole[name] / 10)
        # What lasts until the budget starts anew is enough. The second allows for rounding.
        and (not seconds or seconds + 1 < ends[name] - now)
    ]
    return max(found, key=lambda one: one.until, default=None)
