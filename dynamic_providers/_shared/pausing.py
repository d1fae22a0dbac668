"""Keeps the router from parking and waking nodes while an `up` or a `destroy` changes the stack.

A `destroy` runs no program, so all is learned from the properties that Pulumi hands over: in a
refresh those of every resource, before the first change. A preview changes nothing, and so pauses
nothing.
"""

import atexit
import contextlib
import secrets
import threading
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import pauses
from gpunode.state.resources.base import Dump, Inputs, load

if TYPE_CHECKING:  # the provider's first imports must be light
    from gpunode.control.pausing import Put, Renewal
    from gpunode.state.login import Connection
    from gpunode.state.resources.host import HostProperties
    from gpunode.state.resources.machine import ClaimInputs
    from gpunode.state.resources.router import RouterProperties
    from gpunode.state.resources.step import StepInputs

_SETTING_SECONDS = 5  # for which the first change waits for the router's node
_LIFTING_SECONDS = 3  # Pulumi kills a provider that takes five to end
_HERE = ""  # stands for this machine among the names of the routers' nodes


def _first_name(props: "HostProperties | StepInputs", node: str) -> str:
    if place := props["context"].get("cloud"):
        return place.get("made_as") or node
    folder = props.get("connection") and props["connection"].get(
        "local_folder"
    )  # a rename does not move it
    return Path(str(folder)).name if folder else node


def _as_step(props: Inputs | None, kind: str) -> "StepInputs | None":
    step = cast("StepInputs | None", props)
    return step if step and step.get("kind") == kind else None


def _is_a_pools_watchdog(props: Inputs | None) -> bool:
    return bool((step := _as_step(props, "limits")) and step["params"].get("is_scaled"))


class Pausing:
    """Holds what one run knows of the stack's routers, and its pause at each of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = ""  # its first name, which names the folder of a router on this machine
        self._has_pool = self._is_changing = False
        self._homes: set[str] = set()  # the nodes that run a router; while it moves, there are two
        self._ways: dict[str, Dump[Connection]] = {}  # to each node
        self._renewals: dict[str, Renewal] = {}
        self._name = f"pulumi/{secrets.token_hex(8)}"

    def learn(self, props: Inputs) -> None:
        """Takes a resource's properties, in which nothing may be unknown."""
        with self._lock:
            self._has_pool |= _is_a_pools_watchdog(props)
            if props["lifecycle"] == "router":
                self._has_pool |= bool(cast("RouterProperties", props).get("scales"))
            elif props["lifecycle"] in ("claim", "machine"):
                rental = cast("ClaimInputs", props)["context"]["rental"]
                self._stack = rental["stack"]
                self._has_pool |= bool(rental.get("parking", {}).get("is_scaled"))
            elif props["lifecycle"] == "host":
                self._learn_host(cast("HostProperties", props))
            elif "kind" in props and (step := cast("StepInputs", props)).get("connection"):
                self._stack = step["connection"]["owner"]["stack"]
                if step["kind"] == "router":
                    self._has_pool |= bool(step["params"].get("pools"))
                    self._homes.add(step["node"])
                    self._ways.setdefault(step["node"], step["connection"])
            if self._is_changing and self._has_pool:
                self._pause()

    def _learn_host(self, host: "HostProperties") -> None:
        node, way, self._stack = (
            host["owner"]["node"],
            host.get("connection"),
            host["owner"]["stack"],
        )
        if way and way != self._ways.get(node):
            self._ways[node] = way
            self._stop(node)

    def _here(self) -> "Put | None":
        from gpunode.control import pausing
        from gpunode.control.project import Project

        with contextlib.suppress(GpunodeError):  # the Automation API may run without a project
            return pausing.in_folder(Project(None).usage_folder(self._stack))
        return None

    def _pause(self) -> None:
        from gpunode.control import pausing
        from gpunode.state.login import Connection

        pause: pauses.Pause = {
            "name": self._name,
            "node": pauses.ALL_NODES,
            "reason": "Pulumi is changing the stack",
            "seconds": pausing.SECONDS,
        }
        if self._stack and _HERE not in self._renewals and (here := self._here()):
            self._renewals[_HERE] = pausing.Renewal(here, [pause])
        for node in self._homes - self._renewals.keys():
            put = pausing.on_node(load(Connection, self._ways[node]))
            self._renewals[node] = pausing.Renewal(put, [pause])

    def _stop(self, node: str) -> None:
        if renewal := self._renewals.pop(node, None):
            renewal.end(0, lifts=False)

    def _leave(self, node: str) -> None:
        """Stops calling a node whose router is gone. A login would set a `local` one up again."""
        with self._lock:
            self._homes.discard(node)
            self._stop(node)

    def _lift_by_hand(self, first_name: str, also_in_a_pool: bool) -> None:
        from gpunode.control import pausing

        lifts, places = pausing.lifted([pausing.by_hand(first_name, False)]), [self._here()]
        if also_in_a_pool:
            lifts, known = pausing.lifting_by_hand(first_name), dict(self._renewals)
            places += [one.put for node, one in known.items() if node and one.is_in_force]
        for put in filter(None, places):
            with contextlib.suppress(GpunodeError):
                put(lifts)

    def before(self, *changing: Inputs) -> None:
        """Takes the properties of a resource that is about to change, and sees to the pause."""
        self._is_changing = True
        for props in changing:
            self.learn(props)
        for renewal in list(self._renewals.values()):
            renewal.wait(_SETTING_SECONDS)

    def after(self, olds: Inputs | None, made: Inputs | None) -> None:
        """Ends the pause of `gpunode park` if the node has woken, has left its pool, or is gone."""
        props = made or olds
        assert props
        if made:
            self.learn(made)
        if props["lifecycle"] == "claim" and not made:
            rental = cast("ClaimInputs", props)["context"]["rental"]
            self._leave(rental["node"])
            self._lift_by_hand(rental.get("made_as") or rental["node"], also_in_a_pool=True)
        elif props["lifecycle"] == "host":
            host = cast("HostProperties", props)
            if not (made and host.get("parked")):
                self._lift_by_hand(_first_name(host, host["owner"]["node"]), not (made and olds))
        elif _is_a_pools_watchdog(olds) and not _is_a_pools_watchdog(made):
            step = cast("StepInputs", olds)
            self._lift_by_hand(_first_name(step, step["node"]), also_in_a_pool=True)
        elif not made and (router := _as_step(olds, "router")):
            self._leave(router["node"])

    def end(self) -> None:
        for node in sorted(self._renewals):  # this machine's first, which is quick
            self._renewals[node].end(_LIFTING_SECONDS)


PAUSING = Pausing()
atexit.register(PAUSING.end)
