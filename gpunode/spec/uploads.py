"""Reads the files that an `upload` step names, so that a change in them shows in the preview."""

import functools
from pathlib import Path

from gpunode.node import Json, files
from gpunode.spec.steps import Upload

ITSELF = "."  # the name of an upload's only file, relative to `from` and to `to`


def _mode(path: Path) -> str:
    mode = path.stat().st_mode
    return f"{(0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700):o}"


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, size: int, changed: int) -> str:
    """Cached, since all nodes of a group upload the same files."""
    return files.checksum(path)


def describe(upload: Upload, project: Path) -> Json:
    """The step's `upload` parameter. Raises OSError if the files cannot be read."""
    source, target = project / Path(upload.source).expanduser(), upload.to
    if source.is_dir():
        found = {p.relative_to(source).as_posix(): p for p in source.rglob("*") if p.is_file()}
    else:
        found = {ITSELF: source}
        if target.endswith("/") or target in ("~", "."):
            target = f"{target.rstrip('/')}/{source.name}"
    described = {}
    for name, path in sorted(found.items()):
        status = path.stat()
        sha256 = _checksum(path, status.st_size, status.st_mtime_ns)
        described[name] = {"sha256": sha256, "mode": upload.mode or _mode(path)}
    return {"to": target, "files": described}
