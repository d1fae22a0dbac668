"""Sets of byte ranges, as sorted lists in which no two ranges touch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Range(NamedTuple):
    start: int
    end: int  # the first byte after it

    @property
    def length(self) -> int:
        return self.end - self.start


def merged(ranges: Iterable[Range]) -> list[Range]:
    found: list[Range] = []
    for one in sorted(ranges):
        if found and one.start <= found[-1].end:
            found[-1] = Range(found[-1].start, max(found[-1].end, one.end))
        elif one.length > 0:
            found.append(one)
    return found


def gaps(ranges: Sequence[Range], within: Range) -> list[Range]:
    """Returns the parts of `within` that the merged `ranges` leave out."""
    found, position = [], within.start
    for one in (*ranges, Range(within.end, within.end)):
        if position < (end := min(one.start, within.end)):
            found.append(Range(position, end))
        position = max(position, one.end)
    return found


def total(ranges: Iterable[Range]) -> int:
    return sum(one.length for one in ranges)
