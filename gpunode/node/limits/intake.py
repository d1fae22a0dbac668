"""Checks intervals that come from a file or from a router."""

from __future__ import annotations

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
