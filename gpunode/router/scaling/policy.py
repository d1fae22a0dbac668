"""Decides which nodes of a pool should run. It is pure, and its caller tells it the time."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpunode.common.params.pools import Scale


class Fitness(enum.IntEnum):
    """Says how soon a node could answer. The pool takes its nodes in this order."""

    RUNNING = enum.auto()
    WAKING = enum.auto()
    PARKED = enum.auto()
    PARKING = enum.auto()
    AILING = enum.auto()  # it should answer and does not, so any other node is a better bet
    BARRED = enum.auto()  # its budget is spent, for example, or its GPU was just found taken


class _Level(NamedTuple):
    """Tells how the load has stood to one number of nodes."""

    pressure: float = 0  # the seconds in which it needed that many, less those in which it did not
    needed_at: float = -math.inf


class Decision(NamedTuple):
    """Holds what a pool wants, and all that the next decision must know of the past."""

    wanted: int = 0
    chosen: frozenset[int] = frozenset()  # the indexes of the nodes to keep or to wake
    time: float | None = None
    levels: tuple[_Level, ...] = ()  # for one node, for two, and so on
    needed: int = 0


def _levels(before: Decision, scale: Scale, count: int, needed: int, now: float) -> list[_Level]:
    passed = 0 if before.time is None else now - before.time
    found = []
    for n, level in enumerate([*before.levels, *[_Level()] * count][:count], 1):
        # A dip only takes back its own length, so that a restless load still adds a node.
        pressure = max(level.pressure + (passed if n <= before.needed else -passed), 0)
        needed_at = now if n <= needed else level.needed_at
        found.append(_Level(min(pressure, scale["up_after"]), needed_at))
    return found


def _choose(nodes: Sequence[Fitness], wanted: int, needed: int) -> frozenset[int]:
    """Every router ranks the nodes alike, so that two of them agree without a word."""
    ranked = sorted(range(len(nodes)), key=nodes.__getitem__)[:wanted]
    # A node is kept for a load that has passed, but is not started for one.
    return frozenset(
        index
        for place, index in enumerate(ranked)
        if place < needed or nodes[index] not in (Fitness.PARKED, Fitness.PARKING)
    )


def decide(
    before: Decision, scale: Scale, least: int, load: int, nodes: Sequence[Fitness], now: float
) -> Decision:
    """`least` is the `min` in force, and `load` the requests that run or wait at this moment."""
    needed = math.ceil(load / scale["target"])
    levels = _levels(before, scale, len(nodes), needed, now)
    numbered = list(enumerate(levels, 1))
    justified = [n for n, level in numbered[:needed] if level.pressure >= scale["up_after"]]
    recent = [n for n, level in numbered if now - level.needed_at < scale["down_after"]]
    kept = min(before.wanted, max(recent, default=0))
    most = sum(node is not Fitness.BARRED for node in nodes)
    wanted = min(max(least, min(needed, 1), kept, *justified), most)
    for n in range(wanted, min(before.wanted, len(levels))):
        levels[n] = levels[n]._replace(pressure=0)  # it has to earn its return in full
    chosen = _choose(nodes, wanted, max(least, needed))
    return Decision(wanted, chosen, now, tuple(levels), needed)
