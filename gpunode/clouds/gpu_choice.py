"""Picks the GPUs that a stack file names among those that a cloud sells."""

import difflib
from collections.abc import Callable, Iterable, Mapping

from gpunode.clouds.errors import InvalidRequest, NoStock
from gpunode.models import cards, gpu_names

_MOST_NAMES = 12


class NotSold(NoStock, InvalidRequest):
    """The card exists, but not here. Another alternative may do; a lone machine is invalid."""


def _advice(written: str, sold: Iterable[str], known: Iterable[str] = ()) -> str:
    names = sorted(set(sold))
    choices = {name.lower(): name for name in (*known, *names)}
    if near := difflib.get_close_matches(written.lower(), choices, 3):
        return f"did you mean {' or '.join(choices[name] for name in near)}?"
    return f"use one of: {', '.join(names)}" if names else "it lists no GPU at all"


def select(
    written: Iterable[str],
    sold: Mapping[str, float] | Iterable[str],
    seller: str,
    otherwise: Callable[[str], Iterable[str]] = lambda _: (),
) -> list[str]:
    """Returns the cloud's own names for the written ones, of which any will do.

    `sold` is all that the seller lists, in stock or not, best with each card's memory in GB.
    `otherwise` reads a name that is no card's in the cloud's own way. A name that nobody knows
    raises InvalidRequest, and real cards of which the seller has none raise NotSold.
    """
    memory = sold if isinstance(sold, Mapping) else dict.fromkeys(sold, 0)
    shown = sorted({gpu_names.short_name(name, size) for name, size in memory.items()})
    names, found = list(written), set[str]()
    for name in names:
        meant = [own for own, size in memory.items() if gpu_names.matches(name, own, size)]
        if not meant and not gpu_names.read(name) and not (meant := list(otherwise(name))):
            advice = _advice(name, shown, (model.name for model in cards.MODELS))
            raise InvalidRequest(f"{seller} has no GPU {name}; {advice}")
        found.update(meant)
    if names and not found:
        more = ", and more" if len(shown) > _MOST_NAMES else ""
        there = f"it has {', '.join(shown[:_MOST_NAMES])}{more}" if shown else "it lists none"
        raise NotSold(f"{seller} has no GPU {' or '.join(names)}; {there}")
    return sorted(found)
