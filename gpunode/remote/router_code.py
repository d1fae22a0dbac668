"""Packs the code that a router on a node runs: its entries, and all of ours that they import."""

import ast
import functools
import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gpunode
from gpunode.common.params.router import REQUIREMENTS
from gpunode.common.params.router_keys import TRIAL
from gpunode.spec.providers import registry

_ENTRY = "gpunode.router.__main__"
_ROOT = Path(gpunode.__file__).parent.parent


def _read(name: str) -> bytes:
    """Reads a file with the line ends of Linux, whatever a checkout has made of them."""
    return (_ROOT / name).read_bytes().replace(b"\r\n", b"\n")


def _file_of(module: str) -> str | None:
    folder, stem = _ROOT.joinpath(*module.split(".")[:-1]), module.replace(".", "/")
    # From the listing, since on Windows and macOS the class `Tunnel` would pass for tunnel.py.
    listed = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    for name, entry in ((f"{stem}/__init__.py", stem), (f"{stem}.py", f"{stem}.py")):
        if entry.rpartition("/")[2] in listed and (_ROOT / name).is_file():
            return name
    return None


def _imported(source: bytes) -> Iterator[str]:
    """Yields each name that a module imports at its top, and that may be one of our modules.

    What it imports later, or only on some systems, serves the operator's machine alone.
    """
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _entries() -> list[str]:
    """The router imports the clouds' clients by name, and only once it has a rented member."""
    clouds = (name for name, spec in registry.specs().items() if spec.NODE_KEY)
    return [_ENTRY, TRIAL, *(module for name in clouds for module in registry.entry(name))]


@functools.cache
def _files() -> dict[str, bytes]:
    found, waiting, seen = {REQUIREMENTS: _read(REQUIREMENTS)}, _entries(), set[str]()
    while waiting:
        if (module := waiting.pop()) in seen or module.partition(".")[0] != "gpunode":
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if name := _file_of(module):
            found[name] = _read(name)
            waiting += _imported(found[name])
    return dict(sorted(found.items()))


def fingerprint() -> str:
    """Returns what changes with the router's code and dependencies, and with nothing else."""
    digest = hashlib.sha256()
    for name, content in _files().items():
        digest.update(b"%s %d\n%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


def archive() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, content in _files().items():
            bundle.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
