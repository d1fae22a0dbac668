"""Writes files atomically, and checksums them. The operator uses this too, also on Windows."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from gpunode.common import Json

BLOCK = 1 << 20
_LOG_BYTES = 1 << 20


def fingerprint(value: object) -> str:
    """Returns a short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm)
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()


def checksum_if_present(path: Path) -> str | None:
    return checksum(path) if path.is_file() else None


def checksums(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path): checksum(path) for path in paths}


def differing(known: dict[str, str]) -> list[str]:
    """Names each file that no longer has the checksum that `checksums` gave it."""
    changed = [path for path, digest in known.items() if checksum_if_present(Path(path)) != digest]
    return [f"{path} is missing or was changed" for path in changed]


def stamp(path: Path) -> list[int] | None:
    """Returns size and time, which show a change in a file that is too big to read each time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def give(file: int | Path, owner: tuple[int, int], mode: int) -> int:
    """Sets the owner as far as this user may, and returns the mode that is safe with the result."""
    is_root, status = os.geteuid() == 0, os.stat(file)
    if (status.st_uid, status.st_gid) == owner:  # some volumes refuse even this chown
        return mode
    try:
        os.chown(file, owner[0] if is_root else -1, owner[1])
    except PermissionError:
        if is_root:
            raise
        return mode & (~0o070 | (mode & 0o007) << 3)  # another group gets what all others get
    return mode


@contextlib.contextmanager
def replacing(path: Path, mode: int, owner: tuple[int, int] | None = None) -> Iterator[IO[bytes]]:
    """Writes `path` so that readers see the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".gpunode-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            # By descriptor where possible: the folder may belong to a less trusted account.
            if owner:
                mode = give(descriptor, owner, mode)
            os.chmod(descriptor if os.chmod in os.supports_fd else temporary, mode)
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def write(path: Path, text: str, mode: int = 0o644, owner: tuple[int, int] | None = None) -> bool:
    """Makes `path` hold `text` with `mode`, and says whether that changed anything."""
    data = text.encode()
    with contextlib.suppress(OSError):
        status = path.stat()
        same_owner = owner in (None, (status.st_uid, status.st_gid))
        if status.st_mode & 0o7777 == mode and same_owner and path.read_bytes() == data:
            return False
    with replacing(path, mode, owner) as file:
        file.write(data)
    return True


def edit(path: Path, data: bytes, usual_mode: int = 0o644) -> None:
    """Changes the content of a file that is not ours. Its owner, its mode and a link to it stay."""
    path, mode, owner = path.resolve(), usual_mode, None
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        mode, owner = status.st_mode & 0o7777, (status.st_uid, status.st_gid)
        if path.read_bytes() == data:
            return
    with replacing(path, mode, owner) as file:
        file.write(data)


def lines_after(log: IO[bytes], position: int) -> tuple[list[str], int]:
    """Returns the whole lines after `position`, a megabyte at most, and where they end."""
    size = log.seek(0, os.SEEK_END)
    start = log.seek(max(position if position <= size else 0, size - _LOG_BYTES))  # rotated?
    data = log.read(size - start)
    data = data[: data.rfind(b"\n") + 1]
    return data.decode(errors="replace").splitlines(), start + len(data)


def last_lines(path: Path, after: str | None, limit: int) -> tuple[list[str], str | None]:
    """Returns a log's newest lines, and the `after` of the next call."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        lines, end = lines_after(file, int(after or 0))
        return lines[-limit:], str(end)
    return [], after


def read_json(path: Path) -> Json:
    """Returns the file's object, or an empty one if it is missing or damaged."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def write_json(path: Path, data: Mapping[str, object]) -> None:
    write(path, json.dumps(data, indent=1, sort_keys=True), 0o600)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []
