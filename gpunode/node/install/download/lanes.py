"""Decides which range each of a download's connections fetches next."""

from __future__ import annotations

import time
from collections.abc import Sequence

from gpunode.node.install.download.connection import Connection
from gpunode.node.install.download.partial import Partial
from gpunode.node.install.download.ranges import Range, gaps, merged, total

FIRST_RANGE = 8 << 20  # so that most files need one request
SHORTEST_RANGE = 1 << 20
LONGEST_RANGE = 64 << 20  # the Hub's CDN is known to serve this much of any file
_RANGE_SECONDS = 3  # long beside a round trip, and short enough for the checksum to keep up
_SILENT_SECONDS = 10


class Lane:
    """A connection, and what remains of its range. Another lane may take the end of that."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.asked = Range(0, 0)
        self.position = self.end = 0
        self.speed = 0.0  # over its last range
        self.heard = time.monotonic()
        self.is_dropped = False

    @property
    def remaining(self) -> Range:
        position = self.position
        return Range(position, max(self.end, position))

    def assign(self, wanted: Range) -> None:
        self.asked = wanted
        self.position, self.end = wanted
        self.heard = time.monotonic()

    def drop(self) -> None:
        self.is_dropped = True
        self.connection.interrupt()


def next_range(partial: Partial, lanes: Sequence[Lane], speed: float) -> Range | None:
    """Returns the first range that nobody is fetching, or else takes one from another lane.

    The file thus fills from its front, and what reads it in order is never far behind.
    """
    # A lane writes before it moves on, so in this order no byte falls between the two.
    coming = [lane.remaining for lane in lanes]
    free = gaps(merged([*coming, *partial.held]), Range(0, partial.size or 0))
    if free:
        # Ranges get shorter towards the end, so that all lanes finish together.
        length = min(int(speed * _RANGE_SECONDS) or FIRST_RANGE, total(free) // (len(lanes) + 1))
        length = min(max(length, SHORTEST_RANGE), LONGEST_RANGE)
        return Range(free[0].start, min(free[0].start + length, free[0].end))
    for lane in sorted(lanes, key=lambda lane: -lane.remaining.length):
        taken = lane.remaining
        if taken.length >= 2 * SHORTEST_RANGE:
            taken = Range(taken.start + taken.length // 2, taken.end)
        elif not taken.length or time.monotonic() - lane.heard < _SILENT_SECONDS:
            continue
        lane.end = taken.start
        return taken
    return None
