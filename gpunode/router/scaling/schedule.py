"""Reads a pool's schedule by the clocks on the wall, so that office hours follow summer time."""

import datetime
import zoneinfo

from gpunode.common.params.pools import Scale, Window


def is_open(window: Window, now: float) -> bool:
    local = datetime.datetime.fromtimestamp(now, zoneinfo.ZoneInfo(window["zone"]))
    day, minute = local.weekday(), 60 * local.hour + local.minute
    has_opened = day in window["days"] and minute >= window["start"]
    if window["start"] < window["end"]:
        return has_opened and minute < window["end"]
    return has_opened or ((day - 1) % 7 in window["days"] and minute < window["end"])


def minimum(scale: Scale, now: float) -> int:
    """Returns the `min` of the window that is open, the highest of several, or else the pool's."""
    return max((w["min"] for w in scale["schedule"] if is_open(w, now)), default=scale["min"])
