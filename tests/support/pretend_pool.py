"""A pool under the router's real policy, schedule and budgets, on a clock that is only counted."""

import math
from dataclasses import dataclass, field

from gpunode.common.scaling import spending
from gpunode.router.scaling import policy, schedule
from gpunode.router.scaling.policy import Fitness

PRICES = {"running": 2.0, "parked": 0.02}


def scale(**keys):
    return {"min": 0, "target": 8, "up_after": 60, "down_after": 900, "schedule": []} | keys


def window(days, start, end, zone="UTC", least=1):
    return {"days": list(days), "start": 60 * start, "end": 60 * end, "zone": zone, "min": least}


@dataclass
class Node:
    started: float | None = None  # None while it is parked
    intervals: list = field(default_factory=list)  # those that have ended

    def ran(self, now):
        present = (
            [] if self.started is None else [spending.interval(self.started, now, True, PRICES)]
        )
        return [*self.intervals, *present]


class Pool:
    def __init__(self, scale, count, now, boot=120, budget=None) -> None:
        self.scale, self.now, self.boot, self.budget = scale, now, boot, budget
        self.nodes = [Node() for _ in range(count)]
        self.decision = policy.Decision()

    def is_spent(self, node):
        return bool(
            self.budget and spending.spent(self.budget, node.ran(self.now), self.now, PRICES)
        )

    def fitness(self, node):
        if self.is_spent(node):
            return Fitness.BARRED
        if node.started is None:
            return Fitness.PARKED
        return Fitness.RUNNING if self.now >= node.started + self.boot else Fitness.WAKING

    @property
    def least(self):
        return schedule.minimum(self.scale, self.now)

    @property
    def awake(self):
        return sum(node.started is not None for node in self.nodes)

    @property
    def ready(self):
        return sum(n.started is not None and self.now >= n.started + self.boot for n in self.nodes)

    @property
    def hours(self):
        totals = (spending.totals(node.ran(self.now), -math.inf, self.now) for node in self.nodes)
        return sum(total.running_seconds for total in totals) / 3600

    def choose(self, load):
        nodes = [self.fitness(node) for node in self.nodes]
        self.decision = policy.decide(self.decision, self.scale, self.least, load, nodes, self.now)
        return self.decision.chosen

    def tick(self, seconds, load):
        """Lets the time pass, and then wakes and parks what the load at that moment calls for."""
        self.now += seconds
        chosen = self.choose(load)
        for index, node in enumerate(self.nodes):
            if index not in chosen:
                node.intervals, node.started = node.ran(self.now), None
            elif node.started is None:
                node.started = self.now
