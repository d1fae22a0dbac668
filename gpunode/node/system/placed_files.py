"""Keeps track of the files that uploads and agents put on the node, and of those they replace.

All is written down before it is done, so a run may be killed at any point and lose nothing.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pwd
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypedDict, cast

from gpunode.common import files
from gpunode.common.params.agent import AgentFile
from gpunode.common.params.custom import Upload
from gpunode.common.step_errors import StepError
from gpunode.node.job import handover
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout, login_account

FORMAT = 1
_NAMED = 10  # files in one report, which may enter the state


class Original(TypedDict, total=False):
    """Describes a file of the user's. It is empty for a link that leads to no file."""

    mode: int
    owner: list[int]  # the user's id and the group's


class _Entry(TypedDict, total=False):
    steps: list[str]  # that want the file
    sha256: list[str]  # of what they wrote, or were about to
    is_written: bool
    original: Original  # set if the file took the place of one that is kept aside


class _Placed(TypedDict):
    format: int
    files: dict[str, _Entry]  # by `_key`
    folders: list[str]  # that were made for them


class _FirstReleaseMemory(TypedDict, total=False):
    uploaded: dict[str, str]
    files: dict[str, str]
    created: list[str]


class _Writer(TypedDict, total=False):
    """The parameters that say where a user's step or an agent writes."""

    upload: Upload
    files: dict[str, AgentFile]


class _Report:
    """Gathers what is to be said of single files, since there may be thousands."""

    def __init__(self) -> None:
        self.put_back: list[str] = []
        self.edited: list[str] = []
        self.set_beside: list[str] = []

    @contextlib.contextmanager
    def shown(self, job: Job) -> Iterator[None]:
        try:
            yield
        finally:
            for text in abridged(self.put_back, "were put back"):
                job.note(text)
            stay = "were changed on the node, so they stay"
            beside = f"{stay}; each former file is beside it, as .NAME.before-gpunode"
            for text in (*abridged(self.edited, stay), *abridged(self.set_beside, beside)):
                job.warn(text)


def _has_original(entry: _Entry) -> bool:
    return entry.get("original") is not None


def home(layout: Layout, sudo: bool) -> Path:
    if not layout.privileged:
        return Path.home()
    return Path((pwd.getpwuid(0) if sudo else login_account()).pw_dir)


def place(layout: Layout, written: str, sudo: bool) -> Path:
    return home(layout, sudo) / written.removeprefix("~/").removeprefix("~")


def _key(path: Path) -> str:
    """Returns one name for all ways to write a path. A link at its very end is not followed."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def _keys(paths: Iterable[Path]) -> dict[Path, str]:
    """Returns the `_key` of each path, and follows each folder's links only once."""
    real = functools.cache(os.path.realpath)
    return {path: os.path.join(real(os.path.dirname(path)), path.name) for path in paths}


def _above(keys: Iterable[str]) -> set[str]:
    """Returns all folders in which these files lie, at any depth."""
    folders = map(Path, {os.path.dirname(key) for key in keys})
    return {str(place) for folder in folders for place in (folder, *folder.parents)}


def abridged(texts: list[str], predicate: str) -> list[str]:
    """Returns the first few texts about files, in valid Unicode, and counts the others."""
    shown = texts if len(texts) <= _NAMED + 1 else texts[:_NAMED]
    rest = [f"{len(texts) - _NAMED:,} more files {predicate}"] if shown is not texts else []
    return [text.encode(errors="replace").decode() for text in shown] + rest


def _copy_of(layout: Layout, key: str) -> Path:
    return layout.state / "originals" / files.fingerprint(key)


def _from_records(layout: Layout) -> _Placed:
    """Reads the records of release 0.1.0, which listed what steps made and kept no originals."""
    entries: dict[str, _Entry] = {}
    folders, wanted = [], []
    for stored in StepFiles.all(layout):
        if (record := stored.read()).get("kind") not in ("custom", "agent"):
            continue
        memory = cast(_FirstReleaseMemory, record.get("memory", {}))
        sums = memory.get("uploaded") or memory.get("files", {})
        wanted += [(_key(Path(name)), stored.name, digest) for name, digest in sums.items()]
        listed = files.read_json(stored.folder / "created.json").get("paths", ())
        for path in map(Path, memory.get("created", listed)):
            if path.is_dir():
                folders.append(_key(path))
            else:
                entries[_key(path)] = {"steps": [stored.name], "sha256": [], "is_written": True}
    for key, step, digest in (one for one in wanted if one[0] in entries):
        entries[key]["steps"] = sorted({*entries[key]["steps"], step})
        entries[key]["sha256"].append(digest)
    return {"format": FORMAT, "files": entries, "folders": folders}


def _stored(layout: Layout) -> _Placed:
    return cast(_Placed, files.read_json(layout.state / "placed.json"))


def _read(layout: Layout) -> _Placed:
    return _stored(layout) or _from_records(layout)


@contextlib.contextmanager
def _changing(job: Job) -> Iterator[_Placed]:
    with job.exclusively("placed"):
        yield (placed := _read(job.layout))
        # Without indentation, which makes Python's encoder several times slower.
        files.write(job.layout.state / "placed.json", json.dumps(placed), 0o600)
        needed = {_copy_of(job.layout, k) for k, e in placed["files"].items() if _has_original(e)}
        for copy in set(files.children(job.layout.state / "originals")) - needed:
            copy.unlink()


def _described(path: Path) -> Original:
    """Describes the file. For a link it is the target, which decides who may read."""
    if not path.is_file():
        return {}
    status = path.stat()
    return {"mode": status.st_mode & 0o7777, "owner": [status.st_uid, status.st_gid]}


def originals(layout: Layout, paths: Iterable[Path]) -> dict[Path, Original]:
    """Describes the user's file that is or was at each path, if there is one."""
    entries = _read(layout)["files"]
    return {
        path: entries[key].get("original", {}) if key in entries else _described(path)
        for path, key in _keys(paths).items()
    }


def _duplicate(source: Path, target: Path) -> None:
    """Makes a hard link, which keeps all about a file, or across file systems a copy."""
    partial = target.with_name(f".gpunode-{files.fingerprint(target.name)}.part")
    partial.unlink(missing_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        try:
            os.link(source, partial, follow_symlinks=False)
        except OSError:
            _copy(source, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _copy(source: Path, target: Path) -> None:
    status = source.lstat()
    owner = (status.st_uid, status.st_gid)
    if os.geteuid() not in (0, status.st_uid):
        raise StepError(
            f"{source} is another user's, and could not be given back; move it, or use sudo"
        )
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
        with contextlib.suppress(PermissionError):
            os.chown(target, *owner, follow_symlinks=False)
        return
    with source.open("rb") as old, files.replacing(target, status.st_mode & 0o7777, owner) as new:
        shutil.copyfileobj(old, new)
    with contextlib.suppress(OSError):  # times, ACLs and labels, where the file system has them
        shutil.copystat(source, target, follow_symlinks=False)


def _content(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else files.checksum_if_present(path)


def _keep_original(job: Job, path: Path) -> _Entry:
    if not os.path.lexists(path):
        return {}
    if path.is_dir() or not (path.is_symlink() or stat.S_ISREG(path.lstat().st_mode)):
        raise StepError(f"{path} is there and is no plain file; move it, or choose another path")
    _duplicate(path, _copy_of(job.layout, str(path)))
    return {"original": _described(path)}


def _missing_folders(keys: Iterable[str]) -> set[Path]:
    missing = {folder for folder in map(Path, _above(keys)) if not folder.is_dir()}
    if taken := min(filter(os.path.lexists, missing), default=None):
        raise StepError(f"{taken} is there and is no folder; move it, or choose another path")
    return missing


def _make_folders(folders: Iterable[Path], owner: tuple[int, int] | None) -> None:
    for folder in sorted(folders):
        folder.mkdir(exist_ok=True)
        status = folder.lstat()
        if owner and owner != (status.st_uid, status.st_gid):  # some volumes refuse any chown
            os.chown(folder, *owner, follow_symlinks=False)


@contextlib.contextmanager
def writing(
    job: Job,
    sums: Mapping[Path, str],
    unchanged: Iterable[Path] = (),
    folders_owner: tuple[int, int] | None = None,
) -> Iterator[None]:
    """Records that the block writes the files of `sums`, and sets aside what they replace.

    The step also claims the files in `unchanged`, which are right already.
    """
    key_of, report = _keys({*sums, *unchanged}), _Report()
    keys, claimed = {key_of[path]: digest for path, digest in sums.items()}, set(key_of.values())
    with report.shown(job), _changing(job) as placed:
        entries, new = placed["files"], _missing_folders(keys)
        for key, digest in keys.items():
            entry = entries.get(key, {"steps": [], "sha256": []})
            content = _content(Path(key)) if key in entries else None
            ours = [content] if content is not None and content in entry["sha256"] else []
            if not ours and not entry.get("is_written"):
                if _has_original(entry):
                    _give_back(job, Path(key), entry, report, spares_edits=True)
                entry = {"steps": entry["steps"], **_keep_original(job, Path(key))}
            entries[key] = entry | {"sha256": [*ours, digest]}
        for key in claimed & entries.keys():
            entries[key]["steps"] = sorted({*entries[key]["steps"], job.name})
        placed["folders"] = sorted({*placed["folders"], *map(str, new)})
    _make_folders(new, folders_owner)
    yield
    with _changing(job) as placed:
        for key in claimed & placed["files"].keys():
            placed["files"][key]["is_written"] = True


def _expected(job: Job) -> dict[str, set[str]]:
    """Returns where other planned steps will write for the first time, with their names."""
    found: dict[str, set[str]] = {}
    for name, outline in handover.planned(job).items():
        if name == job.name or not outline.get("places"):
            continue
        params = cast(_Writer, StepFiles(job.layout, name).last_success().get("params", {}))
        known = [params.get("upload", {}).get("to"), *params.get("files", ())]
        for written in outline["places"]:
            if written not in known:
                path = place(job.layout, written, outline.get("sudo", False))
                for where in (Path(_key(path)), path.resolve()):
                    found.setdefault(str(where), set()).add(name)
    return found


def _give_back(job: Job, path: Path, entry: _Entry, report: _Report, spares_edits: bool) -> None:
    copy, content = _copy_of(job.layout, str(path)), _content(path)
    is_ours = content in entry["sha256"] or not os.path.lexists(path)
    is_written = entry.get("is_written")  # else what is there may never have been ours
    if not _has_original(entry):
        if is_ours or (is_written and not spares_edits and not path.is_dir()):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        elif is_written:
            report.edited.append(f"{path} was changed on the node, so it stays")
    elif is_ours:
        report.put_back.append(f"putting back the former {path}")
        _duplicate(copy, path)
    elif content != _content(copy):
        beside = path.with_name(f".{path.name}.before-gpunode")
        while os.path.lexists(beside) and _content(beside) != _content(copy):
            beside = beside.with_name(f"{beside.name}~")
        _duplicate(copy, beside)
        report.set_beside.append(
            f"{path} was changed on the node, so it stays; the former file is {beside}"
        )


def _leaving(job: Job, placed: _Placed, kept: set[str]) -> list[str]:
    return [k for k, e in placed["files"].items() if job.name in e["steps"] and k not in kept]


def _heirs(job: Job, entries: dict[str, _Entry], leaving: list[str]) -> dict[str, set[str]]:
    """Returns the other steps that want each file, or that will once they have run."""
    expected, plan = _expected(job) if leaving else {}, handover.planned(job)

    @functools.cache
    def expected_at(path: str) -> set[str]:
        folder = os.path.dirname(path)
        return expected.get(path, set()) | (expected_at(folder) if folder != path else set())

    for heir in {name for key in leaving for name in expected_at(key)}:
        # Removing a user's step that has no parameters only lets go of its files.
        step = StepFiles(job.layout, job.name).recorded_request()
        handover.announce(job.layout, heir, step | {"kind": "custom", "params": {}})
    # A step that failed and left the stack file is never asked to let go.
    sharing = {name for key in leaving for name in entries[key]["steps"]} - {job.name}
    staying = {name for name in sharing if name in plan or handover.has_succeeded(job.layout, name)}
    return {key: expected_at(key) | staying.intersection(entries[key]["steps"]) for key in leaving}


def release(job: Job, kept: Iterable[Path] = (), spares_edits: bool = True) -> None:
    """Lets go of all the step's files but `kept`.

    A file that no step wants any more is deleted, or gets its original back.
    """
    keys, report = set(_keys(kept).values()), _Report()
    with job.exclusively("placed"):
        if (stored := _stored(job.layout)) and not _leaving(job, stored, keys):
            return  # most steps have no files, and need not write out those of the others
    with report.shown(job), _changing(job) as placed:
        entries = placed["files"]
        for key, heirs in _heirs(job, entries, _leaving(job, placed, keys)).items():
            if heirs:
                entries[key]["steps"] = sorted(heirs)
            else:
                _give_back(job, Path(key), entries.pop(key), report, spares_edits)
        needed = _above({*entries, *keys})
        files.remove_if_empty(*map(Path, sorted(set(placed["folders"]) - needed, reverse=True)))
        placed["folders"] = sorted(set(placed["folders"]) & needed)


def make_room(job: Job, paths: Iterable[Path]) -> None:
    """Lets go of the step's files that are to become folders, or whose folders become files."""
    if not (keys := set(_keys(paths).values())):
        return
    above, folders = _above(keys), tuple(key + os.sep for key in keys if os.path.isdir(key))
    own = _leaving(job, _read(job.layout), set())
    staying = [key for key in own if key not in above and not key.startswith(folders)]
    if len(staying) < len(own):
        release(job, kept=map(Path, (*keys, *staying)))
