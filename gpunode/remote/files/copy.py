"""Copies files between this machine and a node: whole or not at all, and only if they differ."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import PurePath, PurePosixPath
from typing import Protocol

from gpunode.common.errors import GpunodeError
from gpunode.common.protocol import Description
from gpunode.common.step_errors import StepError
from gpunode.node.rpc import transfer


class Side(Protocol):
    """One end of a transfer: `here`, or the `files` of a node's client."""

    def describe(self, path: str) -> Description: ...

    def is_folder(self, path: str) -> bool: ...

    def read_chunk(self, path: str, offset: int) -> str:
        """Returns the next `transfer.CHUNK` bytes, in base64."""

    def write_chunk(self, path: str, sha256: str, offset: int, data: str) -> None:
        """Writes to a partial file beside `path`."""

    def commit(self, path: str, sha256: str, mode: int) -> None:
        """Puts the partial file in the place of `path`, if it has that checksum."""


@contextlib.contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except (OSError, StepError) as error:
        raise GpunodeError(str(error)) from None


class _LocalFiles:
    """This machine's end of a transfer. It runs the code that a node runs."""

    describe = staticmethod(_as_our_error()(transfer.describe))
    is_folder = staticmethod(_as_our_error()(transfer.is_folder))
    read_chunk = staticmethod(_as_our_error()(transfer.read_chunk))
    write_chunk = staticmethod(_as_our_error()(transfer.write_chunk))
    commit = staticmethod(_as_our_error()(transfer.commit))


here: Side = _LocalFiles()


def copy_file(
    source: Side,
    path: str,
    target: Side,
    to: str,
    progress: Callable[[str], None] = lambda text: None,
) -> bool:
    """Copies one file, and says whether anything had to be sent. A replaced file keeps its mode."""
    wanted, present = source.describe(path), target.describe(to)
    if wanted["type"] != "file":
        raise GpunodeError(f"{path} is no file; check the path")
    if present["type"] == "folder":
        raise GpunodeError(f"{to} is a folder; choose another place")
    sha256 = wanted["sha256"]
    if present["type"] == "file" and present["sha256"] == sha256:
        return False
    for offset in range(0, wanted["size"] or 1, transfer.CHUNK):
        progress(f"copying {path}: {offset / 1e6:,.0f} of {wanted['size'] / 1e6:,.0f} MB")
        target.write_chunk(to, sha256, offset, source.read_chunk(path, offset))
    target.commit(to, sha256, present["mode"] if present["type"] == "file" else wanted["mode"])
    return True


def copy(source: Side, path: str, target: Side, to: str) -> Iterator[tuple[str, bool]]:
    """Copies as `cp -r` does. Yields each file's new path, and whether it had to be sent."""
    if to.endswith("/") or target.is_folder(to):
        to = f"{to.rstrip('/')}/{PurePath(path).name}"
    if not source.is_folder(path):
        yield to, copy_file(source, path, target, to)
        return
    folder = source.describe(path)
    if folder["type"] != "folder":
        raise GpunodeError(f"{path} changed while it was being copied; try again")
    for name in folder["files"]:
        # The other machine chose this name.
        if any(kind(name).anchor or ".." in kind(name).parts for kind in (PurePath, PurePosixPath)):
            raise GpunodeError(f"{name!r} points outside {path}, so the copy was stopped")
        place = f"{to.rstrip('/')}/{name}"
        yield place, copy_file(source, f"{path}/{name}", target, place)
