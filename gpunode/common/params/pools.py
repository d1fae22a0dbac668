"""The part of a router's table that says which nodes it parks and wakes, and when."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from gpunode.common.scaling.spending import Budget, Prices


class Window(TypedDict):
    """A time of the week in which a pool has another `min`."""

    days: list[int]  # on which it opens; Monday is 0
    start: int  # in minutes after midnight, by the zone's clocks
    end: int  # up to 1440; if it is not after `start`, it is on the next day
    zone: str  # such as Europe/Berlin
    min: int


class Scale(TypedDict):
    """For a cluster, `min` is 0 or 1, since the cluster counts as one node."""

    min: int
    target: int  # requests a node
    up_after: float  # in seconds
    down_after: float
    schedule: list[Window]


class _MemberOptions(TypedDict, total=False):
    # The fields of a `gpunode.state.login.Login`. Without it, the node is the router's machine.
    login: Mapping[str, object]
    machine: Mapping[str, object]  # of a rented one: a `gpunode.clouds.lifecycle.power.Handle`
    obstacle: str  # why it must not be woken, as a clause: it has pending steps, for example


class Member(_MemberOptions):
    """One node of a group that has `scale` or a budget."""

    node: str
    first_name: str  # its intervals and pauses are kept under this
    port: int  # its watchdog's, on loopback; see `gpunode.common.scaling.leases`
    budget: Budget
    prices: Prices
    boot_seconds: float  # how long its machine and its engines may take to start


class Pool(TypedDict):
    group: str
    scale: Scale | None  # without it, the router only follows the group's budget
    is_cluster: bool  # its members park and wake together, and the first is the head
    members: list[Member]
