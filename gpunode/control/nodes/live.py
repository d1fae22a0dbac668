"""Keeps a stack's status current, for `gpunode status --watch`.

The state, the router and each node are asked in threads of their own, so that a silent one holds
up no other. Each has its own pace, which spares the clouds and sshd.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from gpunode.common.errors import GpunodeError
from gpunode.control import present
from gpunode.control.following import Follower
from gpunode.control.nodes.routing import RouterLine, Routing
from gpunode.control.nodes.status import Inspector, Report, Status, completed
from gpunode.control.project import Project
from gpunode.control.state import State

STATE_SECONDS = 5
ROUTER_SECONDS = 2
OPEN_SECONDS = 5  # for a node that is asked over a connection that is open
CLOSED_SECONDS = 30  # for one about which its cloud is asked, or which needs a login

T = TypeVar("T")


class _Poll(Generic[T]):
    """Asks one question again and again, and never twice at once."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.answer: T | None = None
        self.is_answered, self.problem, self.took = False, "", 0.0
        self._clock, self._ended = clock, float("-inf")
        self._occasion: object = None
        self.thread: threading.Thread | None = None

    def renew(self, ask: Callable[[], T], pause: float, occasion: object = None) -> None:
        """Starts to ask if the last answer is `pause` old, or if the `occasion` is a new one."""
        is_due = self._clock() - self._ended >= pause or occasion != self._occasion
        if is_due and not (self.thread and self.thread.is_alive()):
            self._occasion = occasion
            self.thread = threading.Thread(target=self._ask, args=(ask,), daemon=True)
            self.thread.start()

    def _ask(self, ask: Callable[[], T]) -> None:
        started = self._clock()
        try:
            self.answer, self.problem = ask(), ""
        except GpunodeError as error:
            self.problem = error.message
        finally:
            self._ended = self._clock()
            self.is_answered, self.took = True, self._ended - started


def _is_open(status: Status | None) -> bool:
    return bool(status and (status.disks or (status.status, status.stage) == ("parked", "host")))


class Live:
    """Call `look` as often as you like, and `close` at the end."""

    def __init__(
        self, project: Project, names: Sequence[str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        project.stay_with_stack()
        self._states = Follower(project.stamp, lambda: State(project))
        self._states.current.select(names)  # refuses a wrong name; later, a node may just leave
        self._names, self._clock = set(names), clock
        self._inspector = Inspector(self._states.current)
        self._line = RouterLine(self._states.current)
        self._reading, self._router = _Poll[bool](clock), _Poll[Routing | None](clock)
        self._nodes: dict[str, _Poll[Status]] = {}

    @property
    def problem(self) -> str:
        """Says why the state cannot be read anew. The last reading then stays in use."""
        return self._reading.problem

    def close(self) -> None:
        self._line.close()

    def settle(self) -> None:
        """Waits for the questions that are under way."""
        nodes = (poll.thread for poll in self._nodes.values())
        for thread in filter(None, (self._reading.thread, self._router.thread, *nodes)):
            thread.join()

    def _follow_the_state(self) -> State:
        self._reading.renew(self._states.refresh, max(STATE_SECONDS, 10 * self._reading.took))
        is_asking = self._router.thread and self._router.thread.is_alive()
        if (state := self._states.current) is not self._inspector.state and not is_asking:
            self._line.close()
            self._inspector, self._line = Inspector(state), RouterLine(state)
        return self._inspector.state

    def look(self) -> Report | None:
        """Starts the questions that are due. Returns the latest answers, once all have come."""
        state = self._follow_the_state()
        routing = self._router.answer
        is_away = routing and routing.problem and state.router and state.router.get("node")
        self._router.renew(self._line.ask, CLOSED_SECONDS if is_away else ROUTER_SECONDS)
        names, moves = self._names, present.moves(state)
        nodes = [n for n in state.nodes.values() if not names or names & {n.name, n.group}]
        self._nodes = {n.name: self._nodes.get(n.name) or _Poll(self._clock) for n in nodes}
        for node in nodes:
            poll, role = self._nodes[node.name], routing and routing.role_of(node.name)
            # An `up` rewrites the state many times, and mostly for other nodes.
            occasion = node.changed, node.phase, role and role["state"], moves
            pause = OPEN_SECONDS if _is_open(poll.answer) else CLOSED_SECONDS
            poll.renew(functools.partial(self._inspector.of, node), pause, occasion)
        if not (self._router.is_answered and all(p.is_answered for p in self._nodes.values())):
            return None
        found = {
            name: poll.answer
            if poll.answer and not poll.problem
            else Status("host", "failed", poll.problem)
            for name, poll in self._nodes.items()
        }
        return completed(state, found, self._router.answer)
