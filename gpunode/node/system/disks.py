"""Flushes the file system that holds a folder, and tells whether it is full."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO

from gpunode.node.job.context import output_of

_LEAST_BYTES = 64 << 20
_SYNC_SECONDS = 3600
_BLOCK, _WRITE_BACK_BYTES = 1 << 16, 16 << 20


def copy_and_write_back(source: IO[bytes], file: IO[bytes]) -> None:
    """Copies into a new file, and has the disk begin at once, so that `sync` finds little to do."""
    begun = written = 0
    while True:
        written += file.write(block := source.read(_BLOCK))
        is_due = written - begun >= (_WRITE_BACK_BYTES if block else _BLOCK)
        if is_due and hasattr(os, "posix_fadvise"):
            file.flush()
            # Linux starts to write these pages, and keeps them cached because they are dirty.
            os.posix_fadvise(file.fileno(), begun, written - begun, os.POSIX_FADV_DONTNEED)
            begun = written
        if not block:
            return


def sync(folder: Path) -> None:
    """Flushes the folder's file system, since a rented machine may end with a power cut."""
    if output_of("sync", "-f", folder, timeout=_SYNC_SECONDS).status:
        os.sync()


def is_full(folder: Path) -> bool:
    """Says whether it is full for the engines' user, who cannot use the blocks kept for root."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    least = min(_LEAST_BYTES, disk.f_blocks * disk.f_frsize / 100)
    # File systems that make inodes as they are needed report none at all.
    return disk.f_bavail * disk.f_frsize < least or bool(disk.f_files and not disk.f_favail)
