"""Records when `gpunode watch` sees a node running or parked."""

import time
from collections.abc import Iterable

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.common.scaling.spending import Interval, Prices
from gpunode.node.limits.clock import LONGEST_REBOOT


class Sightings:
    """Holds one node's intervals of this month. They stay in memory if the store fails."""

    def __init__(self, first_name: str) -> None:
        self._name = first_name
        self._store: IntervalStore | None = None
        self.intervals: list[Interval] = []
        self.problem = ""  # of the store, at the last reading

    def _keep(self, intervals: Iterable[Interval]) -> None:
        now = time.time()
        month = spending.month_of(now)[0]
        self.intervals = spending.until([*self.intervals, *intervals], now, month)

    def read(self, store: IntervalStore) -> None:
        """Takes in what a router, the commands and earlier runs have recorded."""
        self._store, self.problem = store, ""
        try:
            self._keep(store.read(spending.month_of(time.time())[0]).get(self._name, []))
        except GpunodeError as error:
            self.problem = str(error)

    def add(self, intervals: Iterable[Interval]) -> None:
        self._keep(past := spending.until(intervals, time.time()))
        try:
            if self._store:
                self._store.add(self._name, past)
        except GpunodeError as error:
            self.problem = str(error)

    def saw(self, is_running: bool, prices: Prices) -> None:
        """Records a look at the machine. It ran in between only if two close looks both say so."""
        now = time.time()
        start, last = now - spending.GLANCE, self.intervals[-1] if self.intervals else None
        if last and last["running"] == is_running:
            is_close = now - last["end"] <= LONGEST_REBOOT
            start = last["end"] if is_close or not is_running else start
        self.add([spending.interval(start, now, is_running, prices)])

    @property
    def parked_until(self) -> float:
        return max((one["end"] for one in self.intervals if not one["running"]), default=0)

    @property
    def running_since(self) -> float | None:
        """Returns since when the node is known to have run without a break."""
        since = None
        for one in reversed(self.intervals):
            if not one["running"] or since not in (None, one["end"]):
                break
            since = one["start"]
        return since
