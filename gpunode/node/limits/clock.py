"""Counts uptime and idleness across reboots. Setting the time of day changes neither."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

from gpunode.common.host import LayoutRecord
from gpunode.common.params.limits import LimitsParams, seconds_by_limit
from gpunode.common.protocol import LimitsReport
from gpunode.common.scaling.spending import Interval, Prices

LONGEST_REBOOT = 900  # a node that was off for longer had been parked
STARTING_SECONDS = 300  # for engines to load, and for the `up` that resumes a node to log in


class _Spending(LimitsParams, total=False):
    prices: Prices
    assumed: list[Interval]


class Settings(_Spending):
    """What the limits step stores for the watchdog."""

    layout: LayoutRecord
    life: str  # changes with each resume
    uuid: str  # the machine's, where that is also its id in the cloud, and else empty


class Clock(LimitsReport, total=False):
    """What the watchdog stores at each tick. It is empty before the first."""

    boot: str
    age: float
    time: float
    uptime: float
    idle: float  # negative while the node is given time to start
    life: str
    max_uptime: float | None  # as it was set then
    listens: bool  # on `router_port`
    respite: float  # for how much longer a node that started although spent waits for an `up`
    unsaved: list[Interval]  # those that are not in the ledger yet


class Moment(NamedTuple):
    boot: str
    age: float  # seconds since then
    time: float

    @classmethod
    def now(cls) -> Moment:
        # Imported late, since the operator's side imports this module too, also on Windows.
        from gpunode.node.system import machine

        # A container has its host's boot id and clock, so its first process marks its start.
        ticks = int(Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return cls(f"{machine.boot_id()}/{ticks}", age, time.time())


def was_resumed(clock: Clock, now: Moment, was_parked: bool) -> bool:
    """Says whether a node that has booted since `clock` was parked, and not merely rebooted."""
    return was_parked or now.time - now.age - clock["time"] > LONGEST_REBOOT


def advanced(clock: Clock, settings: Settings, now: Moment, was_parked: bool) -> Clock:
    """Returns the clock as of `now`. `was_parked` says that parking was asked for since it ran."""
    if clock.get("boot") == now.boot:
        passed = now.age - clock["age"]
        uptime, idle = clock["uptime"] + passed, clock["idle"] + passed
    elif not clock:
        uptime, idle = now.age if settings["is_rented"] else 0, 0
    else:
        is_resumed = was_resumed(clock, now, was_parked)
        uptime, idle = now.age + (0 if is_resumed else clock["uptime"]), -STARTING_SECONDS
    if clock.get("life") != settings["life"]:
        uptime = min(uptime, now.age)
    longest = settings.get("max_uptime")
    if longest and longest != clock.get("max_uptime") and uptime >= longest:
        uptime = 0  # or the `up` that sets a limit would end the node under itself
    moment: Clock = {"boot": now.boot, "age": now.age, "time": now.time, "life": settings["life"]}
    return {**clock, **moment, "uptime": uptime, "idle": idle, "max_uptime": longest}


def left(clock: Clock, settings: Settings) -> dict[str, float]:
    """Returns the seconds until each limit, and 0 for one that is reached."""
    counted = {"max_uptime": clock["uptime"], "idle": clock["idle"]}
    return {
        name: max(limit - counted[name], 0) for name, limit in seconds_by_limit(settings).items()
    }


def span(seconds: float) -> str:
    """Writes a duration as a stack file would, in its two largest units."""
    parts: list[str] = []
    rest = round(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
