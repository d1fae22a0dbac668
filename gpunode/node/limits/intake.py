"""Checks and trims intervals that come from others. The operator uses this too, also on Windows."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Interval


def checked(start: object, end: object, running: object, price: object) -> Interval:
    """Makes an interval of values from outside, or raises ValueError."""
    if not isinstance(running, bool):
        raise ValueError("running is neither true nor false")
    return {
        "start": amount(start),
        "end": amount(end),
        "running": running,
        "usd_per_hour": amount(price),
    }


def amount(value: object) -> float:
    if not isinstance(value, (int, float)) or not 0 <= value < 1e12:
        raise ValueError("a number is missing or out of range")
    return value


def until(intervals: Iterable[Interval], now: float, since: float = -math.inf) -> list[Interval]:
    """Merges the intervals that end after `since`, and cuts off what a wrong clock put ahead."""
    recent = (one for one in intervals if one["end"] > since)
    return spending.merged({**one, "end": min(one["end"], now)} for one in recent)
