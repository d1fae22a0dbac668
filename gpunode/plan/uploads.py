"""Reads the files that an `upload` step names, so that a change in them shows in the preview.

A step's parameters hold only the digest of their list. The program leaves the list in the project's
folder for the provider, so that it travels neither through Pulumi's engine nor into the state.
"""

import contextlib
import functools
import os
import subprocess
from pathlib import Path

from gpunode.common import files, listings
from gpunode.common.errors import GpunodeError
from gpunode.common.params import custom
from gpunode.spec.steps import MOST_FILES, Upload

ITSELF = "."  # the name of an upload's only file, relative to `from` and to `to`

_IS_WINDOWS = os.name == "nt"
_LISTS = Path(".gpunode", "_uploads")


class Unusable(GpunodeError):
    """An upload's files cannot be read, or are too many."""


@functools.lru_cache(maxsize=256)
def _modes_in_git(folder: Path) -> dict[str, int]:
    """Returns the modes that git has recorded for the files below a folder, by their paths."""
    command = ["git", "-C", str(folder), "ls-files", "-z", "--stage"]
    try:
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return {}
    entries = (entry.partition("\t") for entry in listing.decode(errors="replace").split("\0"))
    return {name: int(fields[:6], 8) for fields, _, name in entries if name}


@functools.lru_cache(maxsize=4096)
def _checkout_of(folder: Path, top: Path) -> Path:
    """Returns the folder in which to ask git: `top`, or a checkout of its own below that."""
    return (
        folder if folder == top or (folder / ".git").exists() else _checkout_of(folder.parent, top)
    )


def _mode_on_windows(path: Path, top: Path) -> int:
    """Guesses a mode, since Windows keeps none: git's, as a checkout elsewhere would have."""
    checkout = _checkout_of(path.parent, top)
    if recorded := _modes_in_git(checkout).get(path.relative_to(checkout).as_posix()):
        return recorded
    with path.open("rb") as file:
        return 0o755 if file.read(4).startswith((b"#!", b"\x7fELF")) else 0o644


def _mode(path: Path, top: Path) -> str:
    mode = _mode_on_windows(path, top) if _IS_WINDOWS else path.stat().st_mode
    return f"{(0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700):o}"


def _names_below(source: Path, project: Path) -> list[str]:
    """Lists a folder's files. It opens none, and stops as soon as there are too many."""
    names, folders = list[str](), [""]
    ours = os.path.realpath(project / _LISTS)
    for folder in folders:  # it grows meanwhile
        with os.scandir(source / folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name != _LISTS.name or os.path.realpath(entry) != ours:
                        folders.append(f"{folder}{entry.name}/")
                elif os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
                    names.append(folder + entry.name)
                if max(len(names), len(folders)) > MOST_FILES:
                    what = "files" if len(names) > MOST_FILES else "folders"
                    raise Unusable(
                        f"{source} holds more than {MOST_FILES:,} {what}; upload an archive of "
                        "them, and unpack it with run in the same step"
                    )
    return names


def _in_utf8(name: str) -> str:
    """Returns a file's name as a node reads it, so that no digest depends on the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def local_name(listed: str) -> str:
    """Returns the name on this machine of a file in a list."""
    return os.fsdecode(listed.encode(errors="surrogateescape"))


def _read(source: Path, project: Path) -> custom.Listing:
    try:
        if source.is_dir():
            top, names = source, _names_below(source, project)
        elif source.exists() and not source.is_file():  # reading a pipe would never end
            raise Unusable(f"{source} is neither a file nor a folder; correct it")
        else:
            top, names = source.parent, [ITSELF]
        paths = ((_in_utf8(name), source / name) for name in names)
        return {n: {"sha256": files.checksum(path), "mode": _mode(path, top)} for n, path in paths}
    except OSError as error:
        raise Unusable(f"{error.filename}: {error.strerror}; correct it") from None


def _with_mode(listing: custom.Listing, mode: str | None) -> custom.Listing:
    return {name: file | {"mode": mode} for name, file in listing.items()} if mode else listing


def source_of(written: str, project: Path) -> Path:
    return project / os.path.expanduser(written)


def _list_file(written: str, mode: str | None, project: Path) -> Path:
    return project / _LISTS / f"{files.fingerprint([written, mode])}.json"


def target(upload: Upload, project: Path) -> str:
    """Returns the path on the node of the upload's folder, or of its only file."""
    source = source_of(upload.source, project)
    keeps_its_name = not source.is_dir() and (upload.to.endswith("/") or upload.to in ("~", "."))
    return f"{upload.to.rstrip('/')}/{source.name}" if keeps_its_name else upload.to


class Reader:
    """Describes the uploads of one plan. It reads each source once, however many nodes get it."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._sources: dict[Path, custom.Listing | str] = {}  # a text says why it is unusable
        self._described: dict[Upload, custom.Upload] = {}

    def describe(self, upload: Upload) -> custom.Upload:
        """Returns the step's `upload` parameter, or raises `Unusable`."""
        if upload not in self._described:
            self._described[upload] = self._describe(upload)
        return self._described[upload]

    def _listing(self, source: Path) -> custom.Listing:
        if source not in self._sources:
            try:
                self._sources[source] = _read(source, self._project)
            except Unusable as error:
                self._sources[source] = str(error)
        if isinstance(found := self._sources[source], str):
            raise Unusable(found)
        return found

    def _describe(self, upload: Upload) -> custom.Upload:
        listing = _with_mode(self._listing(source_of(upload.source, self._project)), upload.mode)
        with contextlib.suppress(OSError):  # the provider then reads the files once more
            path = _list_file(upload.source, upload.mode, self._project)
            path.parent.parent.mkdir(mode=0o700, exist_ok=True)
            files.write(path, listings.encoded(listing).decode(), 0o600)
        param: custom.Upload = {
            "to": target(upload, self._project),
            "digest": listings.digest_of(listing),
            "count": len(listing),
        }
        if upload.mode:
            param["mode"] = upload.mode
        return param


def planned_listing(
    written: str, digest: str, mode: str | None, project: Path
) -> custom.Listing | None:
    """Returns the list that the plan saw, or None if that is lost and the files have changed."""
    if (left := listings.read(_list_file(written, mode, project), digest)) is not None:
        return left
    listing = _with_mode(_read(source_of(written, project), project), mode)
    return listing if listings.digest_of(listing) == digest else None
