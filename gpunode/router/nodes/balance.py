"""The pure rules by which a request finds its replica."""

import hashlib
import math
import random
from collections.abc import Iterable, Mapping

MOST_LOAD = 1.25  # of the mean, above which a conversation leaves its replica


def allows(routes: Iterable[str], method: str, path: str) -> bool:
    """Says whether one of a proxy's routes, each `[METHOD] /path[*]`, covers a request."""
    for route in routes:
        verb, _, pattern = route.rpartition(" ")
        fits = path.startswith(pattern[:-1]) if pattern.endswith("*") else path == pattern
        if fits and verb in ("", method):
            return True
    return False


def choose(loads: Mapping[str, int], conversation: bytes | None) -> str:
    """Picks one of the replicas, which `loads` names with the requests that each is running.

    Each conversation ranks them by a hash, and takes its first that is not overloaded. So a
    replica that comes or goes moves only its own share of the conversations.
    """
    if conversation is None:
        least = min(loads.values())
        return random.choice([name for name, load in loads.items() if load == least])
    most = math.ceil(MOST_LOAD * (sum(loads.values()) + 1) / len(loads))
    return max(
        (name for name, load in loads.items() if load < most),
        key=lambda name: hashlib.sha256(conversation + name.encode()).digest(),
    )
