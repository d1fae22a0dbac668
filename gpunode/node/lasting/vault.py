"""Keeps a copy of files in a folder that others may read and write. It is a stored format.

Each group of files is one archive of tar's, encrypted by OpenSSL and named by its checksum. A
signed index lists the archives, so none can be changed, swapped or left out unnoticed.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from gpunode.common import files
from gpunode.common.step_errors import StepError

FORMAT = 1

_INDEX = "index"
_ARCHIVE = re.compile(r"[0-9a-f]{64}")
_TAG_BYTES = 64
_TRIES = 3  # a network's file system has bad moments
# The POSIX format has nanoseconds, by which a node tells that a file was changed.
_PACK = ["--create", "--format=posix", "--no-recursion", "--ignore-failed-read", "--null"]
_UNPACK = ["--extract", "--same-permissions"]
_CHANGED_MEANWHILE = 1  # tar's exit status

Index = dict[str, str]  # each archive's name, by the stamp of its files


def _described(path: str) -> object:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    # A folder's size and time do not outlast unpacking.
    content = [] if stat.S_ISDIR(found.st_mode) else [found.st_size, found.st_mtime_ns]
    return [path, found.st_mode, found.st_uid, found.st_gid, *content]


def _copy(source: IO[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := source.read(files.BLOCK):
        digest.update(block)
        target.write(block)
    target.flush()
    return digest.hexdigest()


class Vault:
    """One caller at a time may use it."""

    def __init__(self, folder: Path, key_file: Path, known_file: Path) -> None:
        """`known_file` is a private copy of the index, so that nobody can pass off an older one."""
        self._folder, self._key_file, self._known_file = folder, key_file, known_file

    def _tag(self, data: bytes) -> str:
        message = os.fsencode(self._folder) + b"\0" + data
        return hmac.new(self._key_file.read_bytes(), message, "sha256").hexdigest()

    def _cipher(self, direction: str) -> list[str]:
        # The key is random, so stretching it would add nothing.
        password = ["-pbkdf2", "-iter", "1", "-pass", f"file:{self._key_file}"]
        return ["openssl", "enc", direction, "-aes-256-ctr", *password]

    def _archives(self) -> set[str]:
        return {path.name for path in files.children(self._folder) if _ARCHIVE.fullmatch(path.name)}

    def _pack(self, paths: list[str]) -> str:
        descriptor, partial = tempfile.mkstemp(dir=self._folder, prefix=".gpunode-")
        with contextlib.ExitStack() as stack:
            stack.callback(Path(partial).unlink, missing_ok=True)
            target = stack.enter_context(open(descriptor, "wb"))
            listing = stack.enter_context(tempfile.TemporaryFile())
            listing.write(b"".join(os.fsencode(path.lstrip("/")) + b"\0" for path in paths))
            listing.seek(0)
            command = ["tar", "--directory=/", "--numeric-owner", *_PACK, "--files-from=-"]
            tar = subprocess.Popen(
                command, stdin=listing, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            cipher = subprocess.Popen(self._cipher("-e"), stdin=tar.stdout, stdout=subprocess.PIPE)
            with tar, cipher:
                assert cipher.stdout
                name = _copy(cipher.stdout, target)
            if cipher.returncode or tar.returncode not in (0, _CHANGED_MEANWHILE):
                raise StepError(f"{paths[0]} could not be packed")
            os.fsync(descriptor)
            os.replace(partial, self._folder / name)
        return name

    def save(self, groups: Iterable[list[str]]) -> None:
        """Makes it hold these files, and writes only the groups that have changed.

        One rename switches from the old content to the new, so a stop at any moment leaves either.
        """
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        known, present = files.read_json(self._known_file), self._archives()
        index: Index = {}
        try:
            for paths in groups:
                stamp = self._tag(json.dumps(list(map(_described, paths))).encode())
                index[stamp] = known[stamp] if known.get(stamp) in present else self._pack(paths)
        except (OSError, StepError):
            self._delete(set(index.values()) - present)  # or each try would fill the mount further
            raise
        if index == known and (self._folder / _INDEX).exists():
            return
        data = json.dumps({"format": FORMAT, "archives": index}).encode()
        with files.replacing(self._folder / _INDEX, 0o600) as file:
            file.write(self._tag(data).encode() + data)
        files.write_json(self._known_file, index)
        self._delete(present - set(index.values()))

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def _read_index(self) -> Index | None:
        for _ in range(_TRIES):
            with contextlib.suppress(OSError):
                content = (self._folder / _INDEX).read_bytes()
                tag, data = content[:_TAG_BYTES], content[_TAG_BYTES:]
                if hmac.compare_digest(tag, self._tag(data).encode()):
                    return dict(json.loads(data)["archives"])
        return None

    def _unpack(self, name: str) -> bool:
        # From a private copy, which nobody can change once it has been checked.
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as copy:
            with (self._folder / name).open("rb") as source:
                if _copy(source, copy) != name:
                    return False
            copy.seek(0)
            with subprocess.Popen(self._cipher("-d"), stdin=copy, stdout=subprocess.PIPE) as cipher:
                command = ["tar", "--directory=/", "--numeric-owner", *_UNPACK]
                tar = subprocess.run(command, stdin=cipher.stdout, check=False)
            return tar.returncode == 0
        return False

    def restore(self) -> bool:
        """Puts the files back, and says whether all were whole.

        An archive that is not is moved to the folder `damaged`, where no later save deletes it.
        """
        for partial in self._folder.glob(".gpunode-*"):
            partial.unlink()
        if not os.path.lexists(self._folder / _INDEX):
            return True
        index, present = self._read_index(), self._archives()
        wanted = present if index is None else set(index.values())
        # The largest comes first, while the disk still has room for its copy.
        names = sorted(
            wanted, key=lambda name: files.stamp(self._folder / name) or [], reverse=True
        )
        damaged = {
            name
            for name in names
            if index is None or not any(self._unpack(name) for _ in range(_TRIES))
        }
        for name in damaged & present:
            (self._folder / "damaged").mkdir(exist_ok=True)
            (self._folder / name).rename(self._folder / "damaged" / name)
        files.write_json(self._known_file, index or {})
        return index is not None and not damaged
