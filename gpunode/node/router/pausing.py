"""Writes pauses into the home of the router on this node.

Root writes them, and the home belongs to the router's user, who could put a link there. So every
name is looked up in a folder that is already open, and no link is followed.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator

from gpunode.common.scaling import pauses
from gpunode.common.scaling.pauses import Pause
from gpunode.common.step_errors import StepError
from gpunode.node.layout import Layout
from gpunode.node.system import accounts


@contextlib.contextmanager
def _opened(name: str, flags: int, folder: int | None) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write(folder: int, pause: Pause) -> None:
    name, temporary = pauses.file_name(pause), f".{secrets.token_hex(8)}"
    if pause["seconds"] == 0:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        return
    with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as file:
        os.write(file, pauses.text_of(pause).encode())
        os.fchmod(file, 0o644)  # whatever the umask is
    os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)


def put(layout: Layout, given: list[Pause]) -> None:
    """Sets, renews or lifts the pauses. On a node without a router it does nothing."""
    if not (path := accounts.home(layout, accounts.ROUTER)).exists():
        return
    try:
        with _opened(str(path), os.O_DIRECTORY, None) as home:
            with contextlib.suppress(FileExistsError):
                os.mkdir(pauses.FOLDER, dir_fd=home)
            with _opened(pauses.FOLDER, os.O_DIRECTORY, home) as folder:
                os.fchmod(folder, 0o755)
                for pause in given:
                    _write(folder, pause)
    except OSError as error:
        problem = f"{path / pauses.FOLDER} cannot be written ({error.strerror})"
        raise StepError(f"{problem}; remove it, or free the disk") from None
