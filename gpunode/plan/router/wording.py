"""Puts a pool's `scale` into words, for a preview and a review."""

from gpunode.common.params.pools import Scale, Window
from gpunode.node.limits.clock import span
from gpunode.spec.scaling.schedule import DAY_NAMES, clock


def _days(days: list[int]) -> str:
    names = [name[:3] for name in DAY_NAMES]
    if len(days) == len(names):
        return "daily"
    parts = []
    for first in (day for day in days if (day - 1) % 7 not in days):
        length = next(step for step in range(7) if (first + step) % 7 not in days)
        parts.append(names[first] + f"-{names[(first + length - 1) % 7]}" * (length > 1))
    return ",".join(parts)


def when(window: Window) -> str:
    hours = f"{clock(window['start'])}-{clock(window['end'])}"
    return f"{_days(window['days'])} {hours} {window['zone']}"


def settings(scale: Scale) -> dict[str, str]:
    """Returns each key's value as a stack file would have it."""
    windows = (f"{when(window)} min {window['min']}" for window in scale["schedule"])
    return {
        "min": str(scale["min"]),
        "target": str(scale["target"]),
        "up_after": span(scale["up_after"]),
        "down_after": span(scale["down_after"]),
        "schedule": "; ".join(windows) or "none",
    }


def describe(group: str, scale: Scale, count: int, is_cluster: bool) -> str:
    """Says in one line how many nodes the router keeps running."""
    least = scale["min"]
    if is_cluster or count == 1:
        it = "the whole cluster" if is_cluster else "the node"
        text = f"keeps {it} running" if least else f"wakes {it} for a request"
    elif least == count:
        text = "keeps every node running"
    else:
        text = f"runs {least} to {count} nodes, one for every {scale['target']} requests"
    if least < (1 if is_cluster else count):
        text += f", and parks what has been spare for {span(scale['down_after'])}"
    windows = (f"; min is {window['min']} {when(window)}" for window in scale["schedule"])
    return f"{group}: the router {text}{''.join(windows)}"
