"""Enforces the nodes' limits from the operator's machine, with the operator's cloud keys.

Each node's watchdog counts its uptime, idle time and spending. This parks or destroys a node
that reports a limit as reached, and estimates the times of a node that does not answer.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpunode.clouds.base import Instance
from gpunode.common.errors import GpunodeError
from gpunode.common.protocol import LimitsReport
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.parallel import for_each
from gpunode.control.present import Lookout
from gpunode.control.sightings import Sightings
from gpunode.control.state import Node, State
from gpunode.node.limits.clock import STARTING_SECONDS, span
from gpunode.plan.steps import kinds
from gpunode.remote import pool
from gpunode.state.parking import sighting
from gpunode.state.resources.machine import rental_of
from gpunode.state.resources.step import machine_of


@dataclass
class _Memory:
    """Holds what is known of a node since its machine or its limit last changed."""

    life: tuple[str | None, int, float]  # its machine's id and generation, and max_uptime
    deadline: float  # of max_uptime, for when the node does not answer
    was_heard: bool = False


def time_left(left: dict[str, float]) -> str:
    """Puts the seconds until each limit into words."""
    return ", ".join(f"{name} in {span(s)}" if s else f"{name} reached" for name, s in left.items())


def _is_blank(node: Node, instance: Instance) -> bool:
    """Says whether no step has left data on the machine, which then also serves nobody."""
    lasting = (step for step in node.steps.values() if kinds.named(step["kind"]).leaves_data)
    return all(machine_of(step).instance != instance.id for step in lasting)


def _start(node: Node, instance: Instance, seen: Sightings) -> float | None:
    """Returns when the machine's uptime began, as far as the cloud, the state and `seen` tell."""
    if instance.id != node.instance:  # a killed `up` has rented it
        return instance.created
    if node.phase.is_parked or not instance.created:
        return seen.running_since  # something has resumed it since the state was written
    is_new = _is_blank(node, instance) and not node.generation
    start = instance.created if is_new else max(instance.created, node.changed)
    # Neither a router nor `gpunode resume` writes the state.
    was_resumed = seen.parked_until > start or (node.parking.is_scaled and not is_new)
    return seen.running_since if was_resumed else start


def _budgets_left(node: Node, running: list[Instance], seen: Sightings) -> dict[str, float]:
    """Estimates the seconds until each budget is spent, for a rented node that is silent."""
    now, starts = time.time(), [_start(node, instance, seen) for instance in running]
    since = min(filter(None, [*starts, seen.running_since]), default=now)
    counted = [*seen.intervals, spending.interval(since, now, True, node.prices)]
    left = spending.left(node.parking.budget, counted, now, node.prices)
    # An `up` that brings a larger budget may just have started it.
    return {name: max(seconds, since + STARTING_SECONDS - now) for name, seconds in left.items()}


def _left_by_the_cloud(node: Node, running: list[Instance], seen: Sightings) -> dict[str, float]:
    """Estimates the seconds until each limit, for a node whose watchdog cannot be asked."""
    left: dict[str, float] = {}
    for instance in running:
        if (start := _start(node, instance, seen)) is None:
            continue
        limits = {"max_uptime": node.parking.max_uptime}
        if node.claim and node.parking.idle and _is_blank(node, instance):
            rental = rental_of(node.claim)  # an `up` may be waiting for it until then
            limits["idle"] = node.parking.idle + rental.boot_seconds + rental.ssh_seconds
        for name, limit in ((name, limit) for name, limit in limits.items() if limit):
            left[name] = min(max(start + limit - time.time(), 0), left.get(name, limit))
    return left


class Watcher:
    """Watches nodes over many rounds. `report` gets a node's name or "the stack", and news."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._memory: dict[str, _Memory] = {}
        self._said: dict[str, str] = {}
        self._lookout = Lookout()
        self._sightings: dict[str, Sightings] = {}  # by first name

    def _say(self, name: str, text: str, detail: str = "") -> None:
        """Reports `text` unless it was the last thing said of `name`, whatever the `detail`."""
        if self._said.get(name) != text:
            self._said[name] = text
            self._report(name, text + detail)

    def _ask(self, node: Node, seen: Sightings) -> LimitsReport:
        """Returns the watchdog's report, and exchanges intervals with it."""
        try:
            client = pool.client(node.connection)
            told = client.limits()
        except GpunodeError as error:
            return {"failure": error.message}
        with contextlib.suppress(GpunodeError):  # the report holds without them
            seen.add(client.intervals(seen.intervals if node.parking.budget else []))
        return told

    def _left(
        self, node: Node, running: list[Instance], told: LimitsReport, seen: Sightings
    ) -> tuple[dict[str, float], str]:
        """Returns the seconds until each limit, and the reason if the node did not tell them."""
        now, longest = time.time(), node.parking.max_uptime or float("inf")
        life = (node.instance, node.generation, longest)
        if node.name not in self._memory or self._memory[node.name].life != life:
            self._memory[node.name] = _Memory(life, now + longest)
        memory = self._memory[node.name]
        if left := told.get("left"):
            memory.deadline, memory.was_heard = now + left.get("max_uptime", longest), True
            return left, ""
        # Silence is no idleness: the node may be serving others, whom its firewall lets in.
        left = {"max_uptime": max(memory.deadline - now, 0)} if node.parking.max_uptime else {}
        if running:
            seen.saw(True, node.prices)
            left |= _budgets_left(node, running, seen)
        if not memory.was_heard:
            left |= _left_by_the_cloud(node, running, seen)
        return left, told.get("failure") or "its watchdog is not set up; run pulumi up"

    def _seen(self, state: State, node: Node) -> Sightings:
        name = node.first_name or node.name
        seen = self._sightings.setdefault(name, Sightings(name))
        seen.read(IntervalStore(state.usage_folder()))
        if seen.problem:
            self._say("the stack", f"what is seen is not recorded: {seen.problem}")
        return seen

    def _look(self, node: Node, present: Node, machines: Machines) -> bool:
        """Ends the node if it has reached a limit, and says whether it could be judged.

        `node` is as the state has it, and `present` has the address that it has now.
        """
        found, seen = machines.of(node), self._seen(machines.state, node)
        running = [instance for instance in found if not instance.is_parked]
        is_off = node.claim and sighting(node.phase, [i.is_parked for i in found]) != "running"
        if is_off and found:
            seen.saw(False, node.prices)
        if is_off or (told := self._ask(present, seen)).get("is_parked"):
            self._memory.pop(node.name, None)
            self._say(node.name, "it is parked or gone")
            return True
        left, problem = self._left(node, running, told, seen)
        if reached := next((name for name, seconds in left.items() if not seconds), None):
            # A silent node's uptime is an estimate, which is no ground to give up its data.
            is_sure = not problem or self._memory[node.name].was_heard
            is_spared = not is_sure and not all(_is_blank(node, i) for i in running)
            destroys = node.parking.then == "destroy" and not (
                is_spared and machines.can_park(node)
            )
            end = machines.destroy if destroys else machines.park
            self._say(node.name, f"{reached} is reached, so {end(present)}")
            if not destroys:
                seen.saw(False, node.prices)
            budgets.witness(machines.state, [present])
            del self._memory[node.name]
            return True
        text = f"its use is not known ({problem})" if problem else "watching"
        self._say(node.name, text, f"; {time_left(left)}" if left else "")
        return not problem

    def round(self, machines: Machines, names: Sequence[str]) -> bool:
        """Looks once at the named nodes that have limits, and says whether all could be judged."""

        def one(node: Node) -> bool:
            try:
                return self._look(node, now.nodes[node.name], machines)
            except Exception as error:  # no one node may end the watch over the others
                self._say(node.name, f"error: {error}")
                return False

        nodes = [node for node in machines.state.nodes.values() if node.parking.has_watchdog]
        chosen = [node for node in nodes if not names or {node.name, node.group} & {*names}]
        if not chosen:
            self._say("the stack", "no node has limits; add some, and run pulumi up")
            return False
        now = self._lookout.look(machines, [node for node in chosen if node.claim])
        return all(for_each(one, chosen))

    def keep_on(self, machines: Machines, names: Sequence[str], seconds: float) -> None:
        """Makes a round every `seconds`, for ever, and reads the state again before each."""
        while True:
            self.round(machines, names)
            time.sleep(seconds)
            try:
                machines = machines.read_again()
            except GpunodeError as error:
                self._say("the stack", f"going on with the last state that was read: {error}")
