"""Reads and writes files in chunks, for both ends of a transfer. Each call stands alone."""

from __future__ import annotations

import base64
import os
import tempfile
from pathlib import Path

from gpunode.common import files
from gpunode.common.protocol import Description
from gpunode.common.step_errors import StepError

CHUNK = 2 << 20


def _place(path: str) -> Path:
    return Path(path).expanduser()


def _target(path: str) -> Path:
    """Returns the file to write. As with `cp`, a link stays, and its target is written."""
    target = _place(path).resolve()
    if target.exists() and not target.is_file():
        raise StepError(f"{path} is no plain file; choose another place")
    return target


def _partial(target: Path, sha256: str) -> Path:
    return target.with_name(f".gpunode-{files.fingerprint([target.name, sha256])}.part")


def describe(path: str) -> Description:
    place = _place(path)
    if place.is_dir():
        inside = sorted(place.rglob("*"))
        return {
            "type": "folder",
            "files": [p.relative_to(place).as_posix() for p in inside if p.is_file()],
        }
    if not place.is_file():
        return {"type": None}
    status = place.stat()
    return {
        "type": "file",
        "size": status.st_size,
        "mode": status.st_mode & 0o777,
        "sha256": files.checksum(place),
    }


def is_folder(path: str) -> bool:
    return _place(path).is_dir()


def read_chunk(path: str, offset: int) -> str:
    with _place(path).open("rb") as file:
        file.seek(offset)
        return base64.b64encode(file.read(CHUNK)).decode()


def write_chunk(path: str, sha256: str, offset: int, data: str) -> None:
    partial = _partial(_target(path), sha256)
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch(mode=0o600)
    with partial.open("r+b") as file:
        file.seek(offset)
        file.write(base64.b64decode(data))
        file.truncate()


def commit(path: str, sha256: str, mode: int) -> None:
    target = _target(path)
    partial = _partial(target, sha256)
    if files.checksum(partial) != sha256:
        partial.unlink()
        raise StepError(f"{path} changed while it was being copied; try again")
    if target.exists() and hasattr(os, "chown"):
        status = target.stat()
        mode = files.give(partial, (status.st_uid, status.st_gid), mode)
    partial.chmod(mode)
    os.replace(partial, target)


def put_files(path: str, contents: dict[str, str]) -> None:
    """Puts small files in a folder of ours, each one whole. Their reader verifies them."""
    (folder := _place(path)).mkdir(parents=True, exist_ok=True)
    for name, data in contents.items():
        descriptor, partial = tempfile.mkstemp(dir=folder, prefix=".gpunode-")
        with open(descriptor, "wb") as file:
            file.write(base64.b64decode(data))
        os.replace(partial, folder / name)
