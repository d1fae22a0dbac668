"""The `limits` step, which starts the watchdog that parks or destroys an unused node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypedDict

from gpunode.common.host import Mirror
from gpunode.common.params.step import Context
from gpunode.common.scaling.spending import Budget, Interval, Prices

Enforcer = Literal["node", "watch"]


class WatchdogPeers(TypedDict, total=False):
    """Says where the watchdogs of a cluster tell each other how long they have been idle."""

    address: str  # this node's private one
    others: list[str]
    port: int


class _Optional(TypedDict, total=False):
    idle: float  # in seconds; this, `max_uptime` or `budget` is set
    max_uptime: float
    budget: Budget
    router_port: (
        int  # on loopback, if a router asks the watchdog; see `gpunode.common.scaling.leases`
    )
    is_scaled: bool  # whether that router may also park and resume the node
    mirror: Mirror  # only the proxy, through which the watchdog calls its cloud
    peers: WatchdogPeers  # late


class LimitsParams(_Optional):
    then: Literal["park", "destroy"]
    enforced_by: Enforcer
    keeps_address: bool
    is_rented: bool


class LimitsContext(Context, total=False):
    cloud: Mapping[str, object]  # late: where a rented machine is; only the operator reads it
    wakes: bool  # late: whether `up` resumes a parked host of the user's own
    life: str  # for one run: it names the machine, and changes with each resume
    prices: Prices  # for one run: those of its machine
    intervals: list[Interval]  # for one run: the node's, also on its former machines
    assumed: list[Interval]  # for one run: when those may have run unseen; only budgets count them


class LimitsMemory(TypedDict, total=False):
    files: dict[str, str | None]  # the checksum of each of the watchdog's files, by name


class LimitsResult(TypedDict, total=False):
    enforced_by: Enforcer
    reason: str  # set if the node cannot enforce the limits itself
    is_unchanged: bool  # the former watchdog and its key stay


def seconds_by_limit(params: LimitsParams) -> dict[str, float]:
    """Returns the limits that are set, by their names."""
    both = {"max_uptime": params.get("max_uptime"), "idle": params.get("idle")}
    return {name: seconds for name, seconds in both.items() if seconds is not None}


def counts_use(params: LimitsParams) -> bool:
    """Says whether there is an `idle` limit, for which the proxies must count requests."""
    return params.get("idle") is not None
