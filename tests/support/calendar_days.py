"""Keeps a test of a budget or a quota away from midnight in UTC, when those start anew."""

import time

from gpunode.common.scaling import spending

_PAST = 10  # seconds; how far back a test may date what it has spent


def one_day_for(seconds):
    """Waits for the next day if this one has fewer seconds left."""
    start = spending.day_of(time.time() + seconds)[0]
    time.sleep(max(start + _PAST - time.time(), 0))
