"""Unpacks tar archives, and nothing outside the folder they are meant for."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpunode.common import files
from gpunode.common.step_errors import StepError
from gpunode.node.system import disks

_UNZSTD = (
    "import sys; sys.path.insert(0, sys.argv[1]); import zstandard; "
    "zstandard.ZstdDecompressor().copy_stream(sys.stdin.buffer, sys.stdout.buffer)"
)
_BAD_ARCHIVE = (tarfile.TarError, EOFError, zlib.error)


def has_zstd() -> bool:
    return shutil.which("zstd") is not None


def _feed(stream: IO[bytes], pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), pipe:  # the reader has given up
        shutil.copyfileobj(stream, pipe, files.BLOCK)


@contextlib.contextmanager
def _opened(name: str, stream: IO[bytes], zstandard: Path | None) -> Iterator[tarfile.TarFile]:
    # tarfile copies the rest of its buffer at each read, so a large one is slower.
    if not name.endswith(".zst"):
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as tar:
            yield tar
        return
    command = [sys.executable, "-I", "-c", _UNZSTD, str(zstandard)] if zstandard else ["zstd", "-d"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin and process.stdout
    threading.Thread(target=_feed, args=(stream, process.stdin), daemon=True).start()
    try:
        with tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 16) as tar:
            yield tar
        while process.stdout.read(files.BLOCK):
            pass
        if process.wait():
            raise tarfile.ReadError("zstd failed")
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


class _Folder:
    """Makes an archive's members. Debian 12's Python is older than tarfile's own filters."""

    def __init__(self, folder: Path, strip: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._root, self._strip = folder.resolve(), strip

    def _inside(self, path: Path, member: tarfile.TarInfo) -> Path:
        if not path.resolve().is_relative_to(self._root):
            raise tarfile.ReadError(f"{member.name} points outside the archive")
        return path

    def place(self, member: tarfile.TarInfo, name: str | None = None) -> Path:
        parts = Path(name or member.name).parts[self._strip :]
        return self._inside(self._root.joinpath(*parts), member)

    def add(self, member: tarfile.TarInfo, tar: tarfile.TarFile | None = None) -> None:
        target = self.place(member)
        if member.isdir() or target == self._root:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if member.issym():
            self._inside(target.parent / member.linkname, member)
            target.symlink_to(member.linkname)
        elif member.islnk():
            os.link(self.place(member, member.linkname), target)
        elif member.isfile() and tar and (content := tar.extractfile(member)):
            with target.open("wb") as file:
                disks.copy_and_write_back(content, file)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)


def unpack(archive: Path, folder: Path, strip: int = 0, zstandard: Path | None = None) -> None:
    """Unpacks an archive, and drops `strip` leading folders from each path.

    `zstandard` is the folder of that Python package, for a node without the program zstd.
    """
    into = _Folder(folder, strip)
    try:
        with archive.open("rb") as file, _opened(archive.name, file, zstandard) as tar:
            for member in tar:
                into.add(member, tar)
    except _BAD_ARCHIVE as error:
        raise StepError(f"{archive.name} cannot be unpacked: {error}") from None


class Quarantine:
    """Unpacks an archive while it downloads, and so before its checksum is known.

    Until `release`, its files lie where no other user can enter and no service looks. No link is
    made until then, so nothing that the archive holds can lead a write elsewhere.
    """

    def __init__(self, folder: Path, strip: int) -> None:
        self._folder, self._strip = folder, strip
        self._links: list[tarfile.TarInfo] = []
        self.is_complete = False  # if not, the archive has to be unpacked once it is verified

    def take(self, name: str, stream: IO[bytes], zstandard: Path | None) -> None:
        self.discard()
        self._folder.mkdir(0o700, parents=True)
        into, linked = _Folder(self._folder, self._strip), set[Path]()
        with contextlib.suppress(*_BAD_ARCHIVE, OSError, ValueError):
            with _opened(name, stream, zstandard) as tar:
                for member in tar:
                    place = into.place(member)
                    if member.issym() or member.islnk():
                        self._links.append(member)
                        linked.add(place)
                    elif linked & {place, *place.parents} or not self._has_room_for(member):
                        return
                    else:
                        into.add(member, tar)
            self.is_complete = True

    def _has_room_for(self, member: tarfile.TarInfo) -> bool:
        """Keeps a false archive from filling the disk, and leaves room for the download."""
        return 2 * member.size < shutil.disk_usage(self._folder).free

    def release(self, name: str, folder: Path) -> None:
        """Moves the files of an archive that has proved right into their folder."""
        into = _Folder(folder, self._strip)
        for path in [path for path in self._folder.rglob("*") if path.is_file()]:
            target = folder / path.relative_to(self._folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
        try:
            for member in self._links:
                into.add(member)
        except _BAD_ARCHIVE as error:
            raise StepError(f"{name} cannot be unpacked: {error}") from None

    def discard(self) -> None:
        self._links, self.is_complete = [], False
        files.remove(self._folder)
