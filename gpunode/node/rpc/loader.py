"""Runs a module of ours from a zip held in memory, so that looking at a node leaves no file on it.

Python is started with `START`, and reads this file's text and then the zip on standard input.
Compiling takes half of a login's time on the node, so a step leaves the bytecode for later ones.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import json
import marshal
import sys
import zipfile
from importlib.machinery import ModuleSpec
from types import ModuleType

READY = "gpunode-ready"
START = f'import sys;print("{READY}",flush=True);i=sys.stdin.buffer;exec(i.read(int(i.readline())))'
OPTIONS = ("-I", "-X", "utf8", "-c", START)


# Each module's bytecode by its path, after the Python and the source's CRC that it was made from.
Bytecode = dict[str, tuple[str, int, bytes]]


def payload(archive: bytes, module: str, bytecode_file: str = "") -> bytes:
    """Returns the input that has a Python started with `START` call `main` of the module."""
    source = zipfile.ZipFile(io.BytesIO(archive)).read("gpunode/node/rpc/loader.py")
    head = json.dumps([module, len(archive), bytecode_file]).encode()
    return b"%d\n%s%s\n%s" % (len(source), source, head, archive)


def read_bytecode(path: str) -> Bytecode:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
        return dict(marshal.loads(file.read()))
    return {}


class _ZipImporter:
    def __init__(self, archive: bytes, bytecode: Bytecode) -> None:
        self._files, self._bytecode = zipfile.ZipFile(io.BytesIO(archive)), bytecode
        self._crcs = {entry.filename: entry.CRC for entry in self._files.infolist()}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for origin, is_package in ((f"{stem}/__init__.py", True), (f"{stem}.py", False)):
            if origin in self._crcs:
                # Not derived from importlib's Loader, whose module is slow to import.
                return ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        origin = module.__spec__.origin
        stamp = (sys.version, self._crcs[origin])
        if self._bytecode.get(origin, ())[:2] != stamp:
            code = compile(self._files.read(origin), origin, "exec")
            self._bytecode[origin] = (*stamp, marshal.dumps(code))
        exec(marshal.loads(self._bytecode[origin][2]), module.__dict__)


def _main() -> None:
    module, size, path = json.loads(sys.stdin.buffer.readline())
    archive = sys.stdin.buffer.read(size)
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    bytecode = read_bytecode(path)
    sys.meta_path.insert(0, _ZipImporter(archive, bytecode))
    importlib.import_module(module).main(archive, bytecode)


if __name__ == "__main__":
    _main()
