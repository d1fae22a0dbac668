"""Lends folders to the engines' user, and gives them back. They may hold the user's own files."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from gpunode.common import files
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import mount
from gpunode.node.layout import Layout

FORMAT = 1


def _list_of(folder: Path) -> Path:
    """Returns the file that lists the former owners.

    It lies beside the folder, where the engine cannot change it and a volume still keeps it.
    """
    return folder.with_name(f".{folder.name}.owners.json")


def _walk(folder: Path) -> Iterator[tuple[str, int | None, str, os.stat_result]]:
    """Yields each entry's relative path, the descriptor and name that reach it, and its status.

    A folder comes before its content. Links inside are not followed, since the engine makes them.
    """
    top = os.path.realpath(folder)
    yield ".", None, top, os.stat(top)
    for parent, folders, names, descriptor in os.fwalk(top):
        for name in (*folders, *names):
            try:
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            except FileNotFoundError:  # the engine may be running
                continue
            yield os.path.relpath(os.path.join(parent, name), top), descriptor, name, status


def _give(layout: Layout, name: str, parent: int | None) -> None:
    if not (account := layout.engine_account()):
        return
    try:
        os.chown(name, account.pw_uid, account.pw_gid, dir_fd=parent, follow_symlinks=False)
    except PermissionError:
        # A cloud's volume may keep no owners. Anywhere else, others may be using the same files.
        if not (mount.find() or StepFiles(layout, "volume").last_success()):
            raise
        _open_to_all(name, parent)


def _open_to_all(name: str, parent: int | None) -> None:
    # By descriptor, since the engine could put a link in its place.
    descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        mode = os.fstat(descriptor).st_mode
        wanted = 0o777 if mode & 0o100 else 0o666
        if not stat.S_ISLNK(mode) and mode & wanted != wanted:
            os.chmod(f"/proc/self/fd/{descriptor}", wanted)
    finally:
        os.close(descriptor)


def give_to_engine(layout: Layout, path: Path) -> None:
    """Lets the engines' user write a file or a folder that we have made for it."""
    _give(layout, str(path), None)


def lend(layout: Layout, folder: Path) -> None:
    if not (account := layout.engine_account()):
        return
    known = files.read_json(_list_of(folder))
    # On an earlier machine with this volume, the engines' user may have had another number.
    ours = (account.pw_uid, known.get("borrower"))
    owners = {
        path: [status.st_uid, status.st_gid]
        for path, _, _, status in _walk(folder)
        if status.st_uid not in ours
    }
    owners = known.get("owners", {}) | owners
    files.write_json(
        _list_of(folder), {"format": FORMAT, "borrower": account.pw_uid, "owners": owners}
    )
    for _, parent, name, status in _walk(folder):
        if status.st_uid != account.pw_uid:
            _give(layout, name, parent)


def give_back(folder: Path, borrower: int) -> None:
    """Gives each file back to its former owner.

    What the engine added goes to the owner of its folder, since the engine's id may be reused.
    """
    if not folder.is_dir():
        return
    owners, above = files.read_json(_list_of(folder)).get("owners", {}), folder.parent.stat()
    heirs: dict[str, list[int]] = {}
    for path, parent, name, status in _walk(folder):
        owner = [status.st_uid, status.st_gid]
        if status.st_uid == borrower:
            heir = heirs.get(os.path.dirname(path) or ".", [above.st_uid, above.st_gid])
            owner = owners.get(path, heir)
            os.chown(name, owner[0], owner[1], dir_fd=parent, follow_symlinks=False)
        heirs[path] = owner
    _list_of(folder).unlink(missing_ok=True)
