"""Restarts engines one after another. Each node drains, restarts and tests its own."""

import contextlib
import threading
from typing import NamedTuple

from gpunode.common import protocol
from gpunode.common.background import in_background
from gpunode.common.errors import GpunodeError, suggestion
from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import RESTART
from gpunode.control import endpoints
from gpunode.control.parallel import for_each
from gpunode.control.state import Node, State
from gpunode.remote import pool, steps
from gpunode.remote.cluster import Rank, Ranks
from gpunode.state.resources.step import request_of, workers_of

_PATIENCE = 60  # seconds, for a lost connection to come back


class Target(NamedTuple):
    """One engine, on its node or on all nodes of its cluster."""

    engine: str
    head: Node
    workers: list[Node]

    @property
    def title(self) -> str:
        return f"{self.head.name}/{self.engine}"


def targets(state: State, name: str, engine: str | None) -> list[Target]:
    """Lists the engines of a node or a group, or only the one that is named."""
    named = {node.name for node in state.select([name])}
    found = []
    for endpoint in endpoints.table(state).endpoints:
        head = state.nodes[endpoint.node]
        workers = workers_of(head.serve_steps[endpoint.engine])
        if named & {head.name, *workers}:
            ranks = [state.nodes[worker] for worker in workers if worker in state.nodes]
            found.append(Target(endpoint.engine, head, ranks))
    known = sorted({target.engine for target in found})
    if not known:
        parked = [node.parked_text for node in state.select([name]) if node.phase.is_parked]
        raise GpunodeError(next(iter(parked), f"{name} runs no engine; see gpunode status"))
    if engine is not None and engine not in known:
        raise GpunodeError(f"{name} has no engine {engine}; {suggestion(engine, known)}")
    return [target for target in found if engine in (None, target.engine)]


def why_not(target: Target) -> str | None:
    """Tells of a node that is parked. Its state must be as `gpunode.control.present` sees it."""
    for node in (target.head, *target.workers):
        is_off = node.phase.is_parked and (node.claim or not node.login)
        if is_off or pool.client(node.connection).is_parked():
            return node.parked_text
    return None


def _request(target: Target) -> StepRequest:
    """Returns the step without secrets. A node restarts what it has tested, whatever we send."""
    return request_of(target.head.serve_steps[target.engine]) | {"secrets": {}}


def run(target: Target, report: steps.Report) -> None:
    """Returns once the engine has answered. The nodes go on by themselves if we are cut off."""
    if target.workers:
        _with_workers(target, report)
    else:
        steps.run(target.head.connection, _request(target), RESTART, _PATIENCE, report)


def _restart_worker(rank: Rank, report: steps.Report) -> None:
    ranks = Ranks(_PATIENCE, lambda stream, text: report(stream, f"on {rank.node}: {text}"))
    ranks.run(rank, RESTART)


def _with_workers(target: Target, report: steps.Report) -> None:
    """Restarts the workers while the head is stopped, so that none joins the old one."""
    request, connection, may_go_on = _request(target), target.head.connection, threading.Event()

    def take(stream: str, text: str) -> None:
        report(stream, text)
        if text == protocol.HEAD_IS_STOPPED:
            may_go_on.set()

    head = in_background(lambda: steps.run(connection, request, RESTART, _PATIENCE, take))
    head.add_done_callback(lambda _: may_go_on.set())
    may_go_on.wait()
    if not head.done():
        workers = [Rank(node.name, node.connection, request) for node in target.workers]
        try:
            for_each(lambda rank: _restart_worker(rank, report), workers)
        finally:
            with contextlib.suppress(GpunodeError):  # it then starts by itself, a while later
                pool.client(connection).start_head(request["name"])
    head.result()
