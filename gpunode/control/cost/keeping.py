"""Reads a stack's record from its state, and keeps a copy in the project.

Only Pulumi writes the state. The copy holds what the commands have seen since, and it outlasts a
`destroy`. Nothing depends on it, since CI has none.
"""

import contextlib
import time
from pathlib import Path

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.control.cost import estimate
from gpunode.control.cost.record import Record
from gpunode.control.project import Project
from gpunode.control.state import State
from gpunode.state.resources.machine import rental_of

_FILE, _POINTER = "cost.json", "destroyed.json"


def copy_of(project: Project, first_stack: str) -> Path:
    return project.usage_folder(first_stack) / _FILE


def leave_pointer(state: State, first_stack: str) -> None:
    """Notes where a stack's copy is. Once it is destroyed, nothing else tells its first name."""
    path = state.project.usage_folder(state.name) / _POINTER
    with contextlib.suppress(OSError):
        if state.name == first_stack:
            path.unlink(missing_ok=True)
        else:
            files.write_json(path, {"stack": first_stack})


def _read(path: Path) -> Record:
    try:
        return Record.parse(path.read_text(encoding="utf-8", errors="replace"))
    except FileNotFoundError:
        return Record()
    except OSError as error:
        raise GpunodeError(str(error.strerror)) from None


def path_for(state: State) -> Path:
    claims = (rental_of(node.claim).stack for node in state.nodes.values() if node.claim)
    if first_stack := next(claims, None):
        return copy_of(state.project, first_stack)
    folder = state.usage_folder()
    if not state.nodes and (first_stack := files.read_json(folder / _POINTER).get("stack")):
        return copy_of(state.project, str(first_stack))
    return folder / _FILE


def load(state: State, notes: list[str]) -> Record:
    found, path = [], path_for(state)
    try:
        found.append(Record.parse(state.ledger))
    except GpunodeError as error:
        notes.append(f"the state's record is left out: {error}")
    try:
        found.append(_read(path))
    except GpunodeError as error:
        notes.append(f"{path} is left out: {error}")
    return estimate.joined(*found)


def save(path: Path, record: Record) -> None:
    """Merges the record into the copy. One that cannot be read is left for the user to see to."""
    with contextlib.suppress(GpunodeError, OSError):
        whole = estimate.joined(_read(path), record)
        estimate.compact(whole, time.time())
        if whole.nodes:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            files.write(path, whole.text(), 0o600)
