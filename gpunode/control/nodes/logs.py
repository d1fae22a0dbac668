"""Reads and follows the nodes' logs as one timeline, with the stack's secrets masked."""

import heapq
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpunode.common.errors import GpunodeError
from gpunode.common.lines import Masker
from gpunode.common.protocol import LogEvent
from gpunode.control import present
from gpunode.control.machines import Machines
from gpunode.control.state import Node, State
from gpunode.plan.steps import kinds
from gpunode.remote import pool
from gpunode.remote.errors import NoLogin, Unreachable

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 15  # between two tries of a node that is lost or parked
_SKEW_SECONDS = 2  # a smaller difference between two clocks may be just the way between them
_HOLD_SECONDS = 1  # a new line waits so long for older ones of other nodes


class Request(NamedTuple):
    sources: list[str]  # steps, engines or `service`; none means all
    lines: int  # how many to show of each source
    follow: bool


class Line(NamedTuple):
    time: float  # by this machine's clock
    is_exact: bool  # else it was written at that time or earlier
    node: str
    source: str
    text: str


OnLines = Callable[[list[Line]], None]
OnNews = Callable[[str], None]  # takes a sentence about a node that is parked or lost


def split(state: State, words: Sequence[str]) -> tuple[list[Node], list[str]]:
    """Returns the nodes and the sources that the command's words name. The first is a node."""
    if not words:
        return state.select([]), []
    owners = {name for node in state.nodes.values() for name in (node.name, node.group)}
    steps = (step for node in state.select(words[:1]) for step in node.planned)
    owners -= {"service", *(part for step in steps for part in (step, *step.split(".")))}
    names = [words[0], *(word for word in words[1:] if word in owners)]
    return state.select(names), [word for word in words[1:] if word not in owners]


def _secret_values(node: Node) -> Iterator[str]:
    """Yields the secrets that the user's programs get, since an agent's own log may show them."""
    for step in node.steps.values():
        for kind in (kinds.AGENT, kinds.CUSTOM):
            if kind.matches(step):
                yield from kind.secrets_of(step).get("env", {}).values()


class _Reader:
    """Reads one node. Its thread puts the lines into `batches`."""

    def __init__(self, node: Node, machines: Machines, request: Request, tell: OnNews) -> None:
        self.node, self.problem, self.is_parked = node, "", False
        self.has_backlog = threading.Event()
        self.batches: queue.SimpleQueue[list[Line]] = queue.SimpleQueue()
        self._machines, self._request, self._tell = machines, request, tell
        self._mask, self._lookout = Masker(_secret_values(node)), present.Lookout()
        self._positions: dict[str, str] = {}
        self._skew: float | None = None
        self._news = ""
        # A pool's threads would keep Ctrl-C from ending the process.
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _take(self, event: LogEvent) -> None:
        if self._skew is None:
            skew = event["now"] - time.time()
            self._skew = skew if abs(skew) > _SKEW_SECONDS else 0
            return
        self._positions |= event["positions"]
        if self._request.follow and self._request.sources and not self._positions:
            self._say(f"{self.node.name}: {self._no_source()}")  # an `up` may still add it
        self.batches.put(
            [
                Line(
                    r["time"] - self._skew,
                    r["is_exact"],
                    self.node.name,
                    r["source"],
                    self._mask(r["text"]),
                )
                for r in event["records"]
            ]
        )
        self.has_backlog.set()

    def _say(self, news: str) -> None:
        if news != self._news:
            self._news = news
            self._tell(news)

    def _read(self) -> None:
        """Returns at once for a machine that is parked, and otherwise when the node has ended."""
        asked = [self.node] if self.node.claim else []
        node = self._lookout.look(self._machines, asked).nodes[self.node.name]
        self.is_parked = node.phase.is_parked and bool(node.claim or not node.login)
        if self.is_parked:
            self.problem = node.parked_text
            return
        client = pool.client(node.connection)
        self.problem, self._skew = "", None
        if client.is_parked():  # a host of your own stays on
            self._say(node.parked_text)
        elif self._news:
            self._say(f"{node.name} answers")
        sources, count, follow = self._request
        client.logs(sources, count, follow, self._take, self._positions)
        if sources and not self._positions:
            raise GpunodeError(self._no_source())

    def _no_source(self) -> str:
        wanted, known = ", ".join(self._request.sources), ", ".join([*self.node.planned, "service"])
        return f"nothing is logged for {wanted}; use one of: {known}"

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while True:
                try:
                    self._read()
                except NoLogin as error:
                    self.problem = f"{self.node.name}: {error}"
                    # A machine that wakes may get another address, and its old one a new owner.
                    if not isinstance(error, Unreachable) and not self.node.claim:
                        return
                if not self._request.follow:
                    return
                self._say(self.problem if self.is_parked else f"{self.problem}; still trying")
                self.has_backlog.set()
                pause = _FIRST_PAUSE if self._skew is not None else min(2 * pause, _LONGEST_PAUSE)
                self._skew = None
                time.sleep(pause)
        except GpunodeError as error:
            self.problem = f"{self.node.name}: {error}"
        finally:
            self.has_backlog.set()


def _merged(readers: Sequence[_Reader]) -> Iterator[list[Line]]:
    """Yields the lines so far in the order of time, and then the new ones until all have ended."""
    for reader in readers:
        while not reader.has_backlog.wait(0.1):  # on Windows, Ctrl-C ends only a wait with an end
            pass
    waiting: list[deque[tuple[float, Line]]] = [
        deque() for _ in readers
    ]  # each with when it is due
    while True:
        is_over = not any(reader.thread.is_alive() for reader in readers)
        now, due = time.time(), []
        for reader, lines in zip(readers, waiting, strict=True):
            while not reader.batches.empty():
                hold = _HOLD_SECONDS if len(readers) > 1 else 0
                lines.extend((min(line.time, now) + hold, line) for line in reader.batches.get())
            due.append(list(_taken(lines, float("inf") if is_over else now)))
        if lines_now := list(heapq.merge(*due, key=lambda line: line.time)):
            yield lines_now
        if is_over:
            return
        time.sleep(0.1)


def _taken(lines: deque[tuple[float, Line]], until: float) -> Iterator[Line]:
    while lines and lines[0][0] <= until:
        yield lines.popleft()[1]


def read(
    state: State, nodes: Sequence[Node], request: Request, on_lines: OnLines, on_news: OnNews
) -> None:
    """Reads all nodes at once. It fails at the end if any could not be read, or all are parked.

    While it follows, it waits for a node that is parked or lost, and goes on where it stopped.
    """
    machines = Machines(state)
    readers = [_Reader(node, machines, request, on_news) for node in nodes]
    for reader in readers:
        reader.thread.start()
    for lines in _merged(readers):
        on_lines(lines)
    is_any_awake = not all(reader.is_parked for reader in readers)
    problems = []
    for reader in readers:
        if reader.is_parked and is_any_awake:
            on_news(reader.problem)
        elif reader.problem:
            problems.append(reader.problem)
    if problems:
        raise GpunodeError("\n".join(problems))
