"""One budget of connections for all of a node's downloads, whichever steps they belong to.

The downloads meet in one file. Several times a second each locks it, reports how it is doing, and
reads its share. One that was killed drops out by its silence.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpunode.node.install.download.tuning import Tuning

_SILENT_SECONDS = 3  # after which a download no longer counts
_MEMORY_SECONDS = 60  # for which the next download starts with what the last has found
_SETTLING_SECONDS = 0.5  # for new connections to get up to speed
_MEASURING_SECONDS = 1


@dataclass
class Claim:
    host: str
    wanted: int  # the connections that it could use
    open: int
    seen: float = 0
    received: int = 0  # in the current measurement, and so are the seconds
    seconds: float = 0


def divided(limit: int, claims: Mapping[str, Claim], ceilings: Mapping[str, int]) -> dict[str, int]:
    """Deals out connections in turn. Each download gets one, whatever the limits."""
    shares = dict.fromkeys(claims, 1)
    by_host = Counter(claim.host for claim in claims.values())
    spare = limit - len(claims)
    for _ in range(spare):
        for name, claim in claims.items():
            has_room = by_host[claim.host] < ceilings.get(claim.host, limit)
            if spare and has_room and shares[name] < claim.wanted:
                shares[name] += 1
                by_host[claim.host] += 1
                spare -= 1
    return shares


@dataclass
class Budget:
    tuning: Tuning = field(default_factory=Tuning)
    claims: dict[str, Claim] = field(default_factory=dict)
    ceilings: dict[str, tuple[int, float]] = field(default_factory=dict)  # by host, and until when
    measuring_from: float = 0
    seen: float = 0

    def report(self, name: str, claim: Claim, refused_for: float) -> int:
        """Takes a download's news since its last report, and returns its share."""
        self.seen = now = claim.seen
        before = self.claims.get(name)
        if before and before.seen >= self.measuring_from:
            claim.received += before.received
            claim.seconds = before.seconds + now - before.seen
        else:
            claim.received = 0
        self.claims[name] = claim
        self.claims = {n: c for n, c in self.claims.items() if abs(now - c.seen) < _SILENT_SECONDS}
        self.ceilings = {host: one for host, one in self.ceilings.items() if now < one[1]}
        if refused_for:
            served = sum(other.open for other in self.claims.values() if other.host == claim.host)
            self.ceilings[claim.host] = (served, now + refused_for)
        self._tune(now)
        ceilings = {host: most for host, (most, _) in self.ceilings.items()}
        return divided(self.tuning.limit, self.claims, ceilings)[name]

    def _tune(self, now: float) -> None:
        claims, limit = self.claims.values(), self.tuning.limit
        if sum(claim.open for claim in claims) != max(limit, len(claims)):
            self._measure_from(now + _SETTLING_SECONDS)  # the speed says nothing about the limit
        elif all(claim.seconds >= _MEASURING_SECONDS for claim in claims):
            speed = sum(claim.received / claim.seconds for claim in claims)
            self.tuning = self.tuning.after(speed, fewest=len(claims))
            self._measure_from(now + (_SETTLING_SECONDS if self.tuning.limit != limit else 0))

    def _measure_from(self, moment: float) -> None:
        self.measuring_from = moment
        for claim in self.claims.values():
            claim.received, claim.seconds = 0, 0


def _now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # the same in every process, on macOS too


def _parsed(text: bytes) -> Budget:
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # new, or torn
        budget = Budget(**(stored := json.loads(text)))
        budget.tuning = Tuning(*stored["tuning"])
        budget.claims = {name: Claim(**claim) for name, claim in stored["claims"].items()}
        if 0 <= _now() - budget.seen < _MEMORY_SECONDS:
            return budget
    return Budget()


class Share:
    """One download's part of the budget in `path`."""

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, os.urandom(8).hex()
        self._has_joined = False

    def renew(self, claim: Claim, refused_for: float = 0) -> int:
        """Returns how many connections the download may have now.

        `refused_for` is how long its host should get no more connections than it is serving.
        """
        self._has_joined = True
        with self._budget() as budget:
            claim.seen = _now()
            return budget.report(self._name, claim, refused_for)

    def leave(self) -> None:
        if self._has_joined:
            with contextlib.suppress(OSError), self._budget() as budget:
                budget.claims.pop(self._name, None)

    @contextlib.contextmanager
    def _budget(self) -> Iterator[Budget]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            budget = _parsed(file.read())
            try:
                yield budget
            finally:
                file.seek(0)
                file.write(json.dumps(asdict(budget)).encode())
                file.truncate()
