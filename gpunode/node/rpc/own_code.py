"""Holds the code that this process runs, for services and for later logins."""

from __future__ import annotations

import contextlib
import marshal
from pathlib import Path

from gpunode.common import files, host
from gpunode.node.layout import Layout
from gpunode.node.rpc.loader import Bytecode, read_bytecode

# `gpunode.node.rpc.entry` sets both.
archive = b""
bytecode: Bytecode = {}


def save_bytecode(layout: Layout) -> None:
    """Adds what this process has compiled to the node's file. A failure only costs time."""
    saved = read_bytecode(path := host.bytecode_file(layout.to_json()))
    if (merged := {**saved, **bytecode}) != saved:
        with contextlib.suppress(OSError), files.replacing(Path(path), 0o600) as file:
            file.write(marshal.dumps(merged))
