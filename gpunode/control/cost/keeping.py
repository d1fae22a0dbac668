"""Reads a stack's record from its state, and keeps a copy in the project.

Only Pulumi writes the state. The copy holds what the commands have seen since, and it outlasts a
`destroy`. Nothing depends on it, since CI has none.
"""

import contextlib
import time
from pathlib import Path
from urllib.parse import quote

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.control.cost import estimate
from gpunode.control.cost.record import Record
from gpunode.control.state import State


def copy_of(project: Path, stack: str) -> Path:
    return project / ".gpunode" / "_cost" / f"{quote(stack.rpartition('/')[2], safe='')}.json"


def _read(path: Path) -> Record:
    try:
        return Record.parse(path.read_text(encoding="utf-8", errors="replace"))
    except FileNotFoundError:
        return Record()
    except OSError as error:
        raise GpunodeError(str(error.strerror)) from None


def path_for(state: State) -> Path:
    return copy_of(state.project.folder, state.name or state.project.full_name())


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
