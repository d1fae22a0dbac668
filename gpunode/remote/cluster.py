"""Switches all ranks of a cluster as one, and takes them all back if the head's test fails."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import cast

from gpunode.common.errors import GpunodeError
from gpunode.common.params.serve import PauseResult, RestoreResult
from gpunode.common.params.step import StepRequest
from gpunode.plan.steps import kinds
from gpunode.remote import steps
from gpunode.remote.errors import NodeError
from gpunode.state.login import Connection

_AT_ONCE = 32


@dataclass(frozen=True)
class Rank:
    """One node of a cluster, and the `serve` step as that node runs it."""

    node: str
    connection: Connection
    step: StepRequest


class Ranks:
    """Runs the phases of a `serve` step on the nodes of a cluster."""

    def __init__(self, patience: float, report: steps.Report) -> None:
        self._patience = patience
        self._report = report

    def run(self, rank: Rank, action: str) -> Mapping[str, object]:
        try:
            return steps.run(rank.connection, rank.step, action, self._patience, self._report)
        except GpunodeError as error:
            raise type(error)(f"on {rank.node}: {error.message}", error.log) from None

    def each(self, ranks: Sequence[Rank], work: Callable[[Rank], object]) -> list[object]:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(work, ranks))

    def if_possible(self, rank: Rank, action: str) -> Mapping[str, object] | None:
        """Runs a phase, or returns None at once. The node may have left because it is dead."""
        with contextlib.suppress(GpunodeError):
            return steps.run(rank.connection, rank.step, action, 0, self._report)
        return None

    def switch(
        self, head: Rank, workers: Sequence[Rank], leaving: Sequence[Rank]
    ) -> Mapping[str, object]:
        """Moves the cluster to its new settings, and returns the result of the head's step."""
        self.each([head, *workers], lambda rank: self.run(rank, "prepare"))
        context = kinds.SERVE.context_of(head.step) | {"restores_later": True}
        try:
            # All stop first, or a new rank would join the old head. The head drains before that.
            self.run(head, "pause")
            self.each(leaving, lambda rank: self.if_possible(rank, "pause"))
            self.each(workers, lambda rank: self.run(rank, "pause"))
            self.each(workers, lambda rank: self.run(rank, "join"))
            result = self.run(replace(head, step=head.step | {"context": context}), "apply")
        except GpunodeError as error:
            raise self._take_back(error, head, [*workers, *leaving]) from None
        self.each(workers, lambda rank: self.run(rank, "apply"))
        return result

    def _take_back(self, error: GpunodeError, head: Rank, others: Sequence[Rank]) -> NodeError:
        """Restores every rank, and returns the error that tells what happened on each."""
        said = [error.message.rstrip(".")]
        for rank in others:
            paused = cast("PauseResult | None", self.if_possible(rank, "pause"))
            if paused and paused["cause"]:
                said.append(f"On {rank.node}: {paused['cause']}")
        self.if_possible(head, "pause")
        # A node that served alone before needs the keys for its own proxy.
        keys = head.step["secrets"]
        with_keys = [replace(rank, step=rank.step | {"secrets": keys}) for rank in others]
        self.each(with_keys, lambda rank: self.if_possible(rank, "restore"))
        restored = cast("RestoreResult | None", self.if_possible(head, "restore"))
        outcome = restored["outcome"] if restored else "The head could not be reached."
        return NodeError(". ".join([*said, outcome]), error.log)
