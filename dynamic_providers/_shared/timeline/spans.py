"""Records when each of a node's operations ran. The provider writes, and the program reads."""

import atexit
import contextlib
import functools
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dynamic_providers._shared.run_state import this_run
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import SETUP
from gpunode.state.resources.base import Inputs

MACHINE = "machine"
LOGIN = "login"


class Span(NamedTuple):
    node: str
    activity: str
    start: float
    end: float


@functools.cache
def file() -> str:
    """Returns the program's name for the file, which exists once an operation has ended."""
    path = Path(tempfile.gettempdir(), f"gpunode-times-{secrets.token_hex(16)}")
    atexit.register(path.unlink, missing_ok=True)
    return str(path)


def read(path: str) -> list[Span]:
    try:
        lines = Path(path).read_text().split("\n")[:-1]  # the last one is empty or unfinished
    except OSError:
        return []
    return [Span(*json.loads(line)) for line in lines]


def _activity(props: Inputs) -> str:
    if (kind := str(dict(props).get("kind"))) in kinds.names():
        return kinds.named(kind).activity
    return {"host": LOGIN, "certificate": SETUP}.get(props["lifecycle"], MACHINE)


@functools.cache
def _opened(path: str) -> int:
    # An operation may end after the program has, and would then leave the file behind.
    atexit.register(Path(path).unlink, missing_ok=True)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


@contextlib.contextmanager
def measuring(props: Inputs) -> Iterator[None]:
    """Times the creation or the update of a resource, if that belongs to a node."""
    start = time.time()
    yield
    run = this_run()
    if (node := run.nodes.get(props["title"])) and run.times_file:
        line = json.dumps(Span(node, _activity(props), start, time.time()))
        with contextlib.suppress(OSError):  # the work is done, and must get into the state
            os.write(_opened(run.times_file), f"{line}\n".encode())
