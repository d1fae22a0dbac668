"""`gpunode resume` wakes parked nodes, and runs `pulumi up` for those that need one."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import typer

from gpunode.cli.options import Nodes, Stack, Yes, read_state
from gpunode.cli.printer import Printer
from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.control.project import Project


class _Brief:
    """Shows warnings, and all else only on a terminal."""

    def __init__(self, node: str) -> None:
        self._printer = Printer(node)

    def progress(self, text: str) -> None:
        if sys.stderr.isatty():
            self._printer.progress(text)

    note = progress

    def warn(self, text: str) -> None:
        self._printer.warn(text)


def command(nodes: Nodes = None, yes: Yes = False, stack: Stack = None) -> None:
    """Wake parked nodes, and wait until their models answer. It applies no edit.

    For a node that has pending steps or no machine, it offers to run pulumi up.
    """
    from gpunode.control import present
    from gpunode.control.machines import Machines
    from gpunode.control.resuming import choice, waking
    from gpunode.control.state import State

    state = read_state(stack)
    homes = [node for node in state.nodes.values() if node.router_step and node.claim]
    is_pooled = any(node.is_pooled for node in state.select(nodes or []))
    machines = Machines(present.look(state, homes if is_pooled else []), _Brief)
    outcome = waking.wake(machines, choice.choose(machines, nodes or []), _tell)
    failures = [f"{name}: {why}" for name, why in outcome.failures.items()]
    for name, why in outcome.for_up.items():
        _tell(name, f"{why}, so it needs pulumi up, which also applies the stack file's edits")
    status = 0
    if outcome.for_up and not (yes or sys.stdin.isatty()):
        failures.append("there is no terminal to ask on before pulumi up; add --yes")
    elif outcome.for_up and not (status := _up(state.project, outcome.for_up, asks=not yes)):
        waking.after_up(Machines(State(state.project), _Brief), list(outcome.for_up))
    if failures:
        raise GpunodeError("\n".join(failures))
    raise typer.Exit(status)


def _tell(node: str, text: str) -> None:
    print(f"{node}: {text}\n", end="", flush=True)  # in one write, since each node has a thread


def _up(project: "Project", nodes: Mapping[str, str], asks: bool) -> int:
    """Hands the terminal to a `pulumi up` that wakes these nodes and no others."""
    from gpunode.control.project import find_pulumi
    from gpunode.state.parking import resume_variables

    arguments = [find_pulumi(project.folder), "up", "--refresh", *project.stack_flags]
    arguments += [] if asks else ["--yes", "--skip-preview"]
    environment = os.environ | resume_variables(nodes)
    with subprocess.Popen(arguments, cwd=project.folder, env=environment) as run:
        while True:
            try:
                return run.wait()
            except KeyboardInterrupt:
                continue  # Pulumi got it too, and ends its steps in order
