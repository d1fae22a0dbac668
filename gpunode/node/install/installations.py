"""Installs a program once, and again when it has been damaged, as by a power cut."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict, cast

from gpunode.common import files
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node.job.context import Job
from gpunode.node.system import disks

_MARK = "installed.json"
_CACHES = {"conda": "conda", "uv": "uv-cache"}  # each with the name of its lock


class _Mark(TypedDict, total=False):
    """Records a finished installation. It is empty if there is none."""

    main: str
    stamp: list[int] | None  # of the main file
    sizes: dict[str, int]  # of all files; release 0.1 kept none


def _read_mark(folder: Path) -> _Mark:
    return cast(_Mark, files.read_json(folder / _MARK))


def _sizes(folder: Path) -> dict[str, int]:
    found = {}
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (Path(parent, name) for name in names if name != _MARK):
            if not path.is_symlink():
                found[str(path.relative_to(folder))] = path.stat().st_size
    return found


def _is_damaged(folder: Path, name: str, size: int) -> bool:
    now = stamp[0] if (stamp := files.stamp(folder / name)) else None
    # The user's steps may change an environment's Python packages, but never to empty a file.
    return now != size and (now == 0 or "site-packages/" not in name)


def _is_intact(folder: Path, mark: _Mark) -> bool:
    if not mark or files.stamp(folder / mark["main"]) != mark["stamp"]:
        return False
    if "sizes" not in mark:
        return all(size for name, size in _sizes(folder).items() if ".so" in Path(name).suffixes)
    return not any(_is_damaged(folder, name, size) for name, size in mark["sizes"].items())


def installed(folder: Path) -> Path | None:
    """Returns the main file of an installation, if that is finished and unchanged."""
    mark = _read_mark(folder)
    return Path(folder, mark["main"]) if _is_intact(folder, mark) else None


def installed_at(folder: Path) -> list[int] | None:
    """Returns a stamp that changes each time that the program is installed."""
    return files.stamp(folder / _MARK)


def _mark(folder: Path, main: Path) -> None:
    disks.sync(folder.parent)  # or the mark could outlast the files that it vouches for
    name = main.relative_to(folder) if main.is_relative_to(folder) else main
    mark: _Mark = {"main": str(name), "stamp": files.stamp(main), "sizes": _sizes(folder)}
    files.write_json(folder / _MARK, mark)


def _runs(job: Job, main: Path, trial: Callable[[Path], object]) -> bool:
    try:
        trial(main)
    except Stopped:
        raise
    except StepError as error:
        job.note(str(error))
        return False
    return True


def _drop_caches(job: Job) -> None:
    """Deletes the package caches. Installed files are hard links into them, and share damage."""
    for name, lock in _CACHES.items():
        with job.exclusively(lock):
            files.remove(job.layout.cache / name)


@contextlib.contextmanager
def _put_back_on_failure(job: Job, folder: Path) -> Iterator[None]:
    """Restores the installation if installing it again fails.

    It was intact, so what keeps it from running may lie outside it, and may pass.
    """
    # Hard links need one disk, and the folder may be on the volume.
    place = job.layout.cache if folder.is_relative_to(job.layout.root) else folder.parent
    spare = place / f"spare-{folder.name}"
    files.remove(spare)
    shutil.copytree(folder, spare, symlinks=True, copy_function=os.link)
    try:
        yield
    except Exception:
        files.remove(folder)
        spare.rename(folder)
        raise
    files.remove(spare)


def ensure(
    job: Job,
    folder: Path,
    install: Callable[[], Path],
    trial: Callable[[Path], object],
    *,
    in_doubt: bool = True,
    uninstall: Callable[[Path], None] = files.remove,
) -> Path:
    """Installs a program unless it is there and works, and returns its main file.

    `trial` raises if the program does not run. An intact installation is tried only `in_doubt`. The
    program is installed in place, since conda environments cannot be moved.
    """
    with job.exclusively(folder.name):
        if (main := installed(folder)) and (not in_doubt or _runs(job, main, trial)):
            if in_doubt and "sizes" not in _read_mark(folder):
                _mark(folder, main)
            return main
        with _put_back_on_failure(job, folder) if main else contextlib.nullcontext():
            if folder.exists():
                job.note(f"{folder} is damaged or unfinished, and is installed again")
                (folder / _MARK).unlink(missing_ok=True)
                _drop_caches(job)
                uninstall(folder)
            folder.parent.mkdir(parents=True, exist_ok=True)
            main = install()
            trial(main)
            _mark(folder, main)
        return main
