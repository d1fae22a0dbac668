"""Finds the critical path of an `up`, and puts it into one line."""

from collections import defaultdict
from collections.abc import Awaitable, Collection, Sequence

import pulumi

from dynamic_providers._shared.timeline import spans
from dynamic_providers._shared.timeline.spans import LOGIN, MACHINE, Span

_WAITING = "waiting"  # for Pulumi, or for another node
_LEAST_SECONDS = 0.05


def _critical_path(own: Sequence[Span]) -> list[Span]:
    """Goes back from the last operation, each time to the one that it had to wait for longest."""
    path: list[Span] = []
    for span in sorted(own, key=lambda span: span.end, reverse=True):
        if not path or span.end <= path[0].start:
            path.insert(0, span)
    return path


def _duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def line(recorded: Sequence[Span], start: float, rented: Collection[str]) -> str | None:
    """Says how the node that was done last spent its time, or nothing if no node had work."""
    if not recorded:
        return None
    node = max(recorded, key=lambda span: span.end).node
    path = _critical_path([span for span in recorded if span.node == node])
    shares: dict[str, float] = defaultdict(float)
    waited, now = 0.0, start
    for span in path:
        # OpenStack's volumes and ports are made by Pulumi's own plugin, which is not timed.
        if node in rented and span.activity in (MACHINE, LOGIN):
            shares[MACHINE] += span.start - now
        else:
            waited += span.start - now
        shares[span.activity] += span.end - span.start
        now = span.end
    shares[_WAITING] = waited
    parts = [f"{what} {_duration(s)}" for what, s in shares.items() if s >= _LEAST_SECONDS]
    count = len({span.node for span in recorded})
    who = f"{node}, the last of {count} nodes," if count > 1 else node
    return f"{who} took {_duration(now - start)}: {', '.join(parts)}" if parts else None


async def _tell(steps_ended: Awaitable[object], start: float, rented: Collection[str]) -> None:
    await steps_ended
    if text := line(spans.read(spans.file()), start, rented):
        pulumi.info(text)


def tell_at_the_end(steps_ended: Awaitable[object], start: float, rented: Collection[str]) -> None:
    if not pulumi.runtime.is_dry_run():
        # The program waits for every Output.
        pulumi.Output.all(_tell(steps_ended, start, rented))
