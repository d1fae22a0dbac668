"""Finds how many connections are worth having, by trying more and fewer. It keeps no time."""

from __future__ import annotations

from typing import NamedTuple

MOST_CONNECTIONS = 32
_GAIN = 1.05  # what twice the connections must bring
_LOSS = 0.96  # what must remain with a quarter fewer
_SHORTEST_REST, _LONGEST_REST = 4, 64


class Tuning(NamedTuple):
    limit: int = 4  # the Hub has been seen to throttle more
    upward: bool = True  # the direction of the current or the next trial
    former_limit: int = 0  # not 0 during a trial
    former_speed: float = 0
    rest: int = 0  # the measurements that remain until the next trial
    last_rest: int = 0

    def after(self, speed: float, fewest: int = 1) -> Tuning:
        """Returns what to do next, given the speed that `limit` connections reached together."""
        if self.former_limit:
            if speed <= self.former_speed * (_GAIN if self.upward else _LOSS):
                return self._turned(self.former_limit)
            return self._replace(last_rest=0)._trying(speed, fewest)
        if self.rest:
            return self._replace(rest=self.rest - 1)
        return self._trying(speed, fewest)

    def _trying(self, speed: float, fewest: int) -> Tuning:
        limit = self.limit * 2 if self.upward else self.limit * 3 // 4
        limit = min(max(limit, fewest), MOST_CONNECTIONS)
        if limit == self.limit:
            return self._turned(limit)
        return self._replace(limit=limit, former_limit=self.limit, former_speed=speed)

    def _turned(self, limit: int) -> Tuning:
        # A trial that fails costs time, so trials get rarer while nothing changes.
        rest = min(max(self.last_rest * 2, _SHORTEST_REST), _LONGEST_REST)
        return Tuning(limit, not self.upward, rest=rest, last_rest=rest)
