"""The description that each module of `gpunode.node.steps` gives of itself, as its `CODE`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from gpunode.node.job.context import AnyJob

Action = Callable[[AnyJob], Mapping[str, object]]
Check = Callable[[AnyJob], list[str]]


class StepCode(NamedTuple):
    """Holds the functions of one kind of step, and says how the runner must treat them."""

    check: Check  # returns how the node differs from what `apply` left, and changes nothing
    apply: Action  # converges, and returns the step's small, public result
    remove: Callable[[AnyJob], None]  # takes away what `apply` added, however far that got
    is_interruptible: bool = False  # a run with newer settings may stop one that is under way
    status: Check | None = None  # a check for `gpunode status`, which has no secrets
    warnings: Check | None = None  # for `gpunode status` too: faults that no `up` would mend
    log_files: Callable[[AnyJob], list[Path]] | None = None  # which `gpunode logs` shows too
    phases: Mapping[str, Action] = {}  # further actions: a restart, or a cluster's switch
    after_saving: Callable[[AnyJob], None] | None = None  # once a good run is on record
    waits_for_packages: bool = True  # it first finishes an installation that was cut off
    is_foundation: bool = False  # all other steps are removed before it is
