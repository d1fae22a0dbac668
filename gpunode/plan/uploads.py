"""Reads the files that an `upload` step names, so that a change in them shows in the preview."""

import functools
import os
import subprocess
from pathlib import Path

from gpunode.common import files
from gpunode.common.params import custom
from gpunode.spec.steps import Upload

ITSELF = "."  # the name of an upload's only file, relative to `from` and to `to`

_IS_WINDOWS = os.name == "nt"


@functools.lru_cache(maxsize=256)
def _modes_in_git(folder: Path) -> dict[str, int]:
    """Returns the modes that git has recorded for the files in a folder, by name."""
    command = ["git", "-C", str(folder), "ls-files", "-z", "--stage", "--", ":(glob)*"]
    try:
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return {}
    entries = (entry.partition("\t") for entry in listing.decode(errors="replace").split("\0"))
    return {name: int(fields[:6], 8) for fields, _, name in entries if name}


def _mode_on_windows(path: Path) -> int:
    """Guesses a mode, since Windows keeps none: git's, as a checkout elsewhere would have."""
    if recorded := _modes_in_git(path.parent).get(path.name):
        return recorded
    with path.open("rb") as file:
        return 0o755 if file.read(4).startswith((b"#!", b"\x7fELF")) else 0o644


def _mode(path: Path) -> str:
    mode = _mode_on_windows(path) if _IS_WINDOWS else path.stat().st_mode
    return f"{(0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700):o}"


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, size: int, changed: int) -> str:
    """Reads a file only once, since all nodes of a group upload the same files."""
    return files.checksum(path)


def target(upload: Upload, project: Path) -> str:
    """Returns the path on the node of the upload's folder, or of its only file."""
    source = project / Path(upload.source).expanduser()
    keeps_its_name = not source.is_dir() and (upload.to.endswith("/") or upload.to in ("~", "."))
    return f"{upload.to.rstrip('/')}/{source.name}" if keeps_its_name else upload.to


def describe(upload: Upload, project: Path) -> custom.Upload:
    """Returns the step's `upload` parameter, or raises OSError if the files cannot be read."""
    source = project / Path(upload.source).expanduser()
    if source.is_dir():
        found = {p.relative_to(source).as_posix(): p for p in source.rglob("*") if p.is_file()}
    else:
        found = {ITSELF: source}
    described: dict[str, custom.UploadedFile] = {}
    for name, path in sorted(found.items()):
        status = path.stat()
        sha256 = _checksum(path, status.st_size, status.st_mtime_ns)
        described[name] = {"sha256": sha256, "mode": upload.mode or _mode(path)}
    param: custom.Upload = {"to": target(upload, project), "files": described}
    if upload.mode:
        param["mode"] = upload.mode
    return param
