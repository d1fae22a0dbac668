"""A week of an office's requests on a pretend clock, under each way to run three nodes."""

import datetime
import heapq
import random
import statistics
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect
from tests.support import pretend_pool
from tests.support.pretend_pool import Pool

_MONDAY = datetime.datetime.fromisoformat("2027-01-04T00:00+01:00").timestamp()
_HOUR, _DAY, _WEEK = 3600, 86_400, 604_800
_NODES, _BOOT, _IDLE, _TARGET = 3, 120, 900, 8
_SLOTS = 2 * _TARGET  # a node works on this many requests at once, and the rest wait
_PEOPLE = 40


class _Request(NamedTuple):
    arrives: float  # in seconds since Monday's start
    takes: float


def _sitting(draw: random.Random, start: float, minutes: float, pause: float) -> Iterator[_Request]:
    moment = start
    while moment < start + 60 * minutes:
        yield (request := _Request(moment, min(draw.lognormvariate(2.3, 0.7), 120)))
        moment += request.takes + draw.expovariate(1 / pause)


def _traffic() -> list[_Request]:
    draw, found = random.Random(1), list[_Request]()
    for day in range(7):
        midnight = day * _DAY
        for _ in range(_PEOPLE * 4 if day < 5 else 0):
            hour = min(max(draw.gauss(draw.choice((10.5, 15)), 1.3), 7.5), 19)
            found += _sitting(draw, midnight + hour * _HOUR, draw.uniform(5, 30), 30)
        if day < 5:  # a batch job with 16 workers
            start = midnight + draw.uniform(9, 17) * _HOUR
            found += (request for _ in range(16) for request in _sitting(draw, start, 25, 0.1))
        for _ in range(2):  # someone outside office hours
            hour = draw.uniform(20, 23) if day < 5 else draw.uniform(10, 22)
            found += _sitting(draw, midnight + hour * _HOUR, 10, 30)
    return sorted(found)


class _AlwaysOn(Pool):
    def choose(self, load: int) -> set[int]:
        return set(range(len(self.nodes)))


class _IdleAlone(_AlwaysOn):
    """Whoever finds the nodes parked resumes the group, and loses no second over it."""

    used = float("-inf")

    def choose(self, load: int) -> set[int]:
        self.used = self.now if load else self.used
        return super().choose(load) if self.now - self.used < _IDLE else set()


def _waits(pool: Pool, requests: list[_Request]) -> list[float]:
    coming, waiting, ends, waits = deque(requests), deque[_Request](), list[float](), list[float]()
    for second in range(_WEEK):
        while ends and ends[0] <= second:
            heapq.heappop(ends)
        while coming and coming[0].arrives < second + 1:
            waiting.append(coming.popleft())
        pool.tick(1, len(waiting) + len(ends))
        while waiting and len(ends) < _SLOTS * pool.ready:
            request = waiting.popleft()
            waits.append(second - int(request.arrives))
            heapq.heappush(ends, second + request.takes)
    expect(len(waits) == len(requests), "a request was never answered")
    return waits


def run(lab: Lab) -> Iterator[Figure]:
    requests, usual = _traffic(), pretend_pool.scale(target=_TARGET, down_after=_IDLE)
    office = usual | {"schedule": [pretend_pool.window(range(5), 7, 19, "Europe/Berlin")]}
    for name, kind, scale, boot in (
        ("always on", _AlwaysOn, usual, 0),
        ("`idle` alone", _IdleAlone, usual, _BOOT),
        ("`scale`", Pool, usual, _BOOT),
        ("`scale` with a schedule", Pool, office, _BOOT),
    ):
        pool = kind(scale, _NODES, _MONDAY, boot)
        waits, what = _waits(pool, requests), f"An office's week, {name}"
        yield Figure(f"{what}: GPU time", pool.hours, "h")
        yield Figure(f"{what}: of {len(waits)} requests waited", sum(map(bool, waits)), "requests")
        yield Figure(f"{what}: the mean wait", statistics.mean(waits))
        yield Figure(f"{what}: the longest wait", max(waits))
