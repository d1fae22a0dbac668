"""Carries out one of the user's own steps: an `upload`, a script, or one after the other."""

from __future__ import annotations

import os
import pwd
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from gpunode.common import files, outlines
from gpunode.common.params.custom import (
    CustomContext,
    CustomMemory,
    CustomParams,
    CustomSecrets,
    Listing,
)
from gpunode.common.params.step import Nothing
from gpunode.common.step_errors import StepError
from gpunode.node.job import handover, inbox
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Finished, Job, strict_shell
from gpunode.node.lasting import mount
from gpunode.node.layout import login_account
from gpunode.node.system import placed_files

CustomJob = Job[CustomParams, CustomContext, CustomSecrets, CustomMemory]


_CHECK_SECONDS = 60
_WRITERS = 4  # each file waits for the disk, which can flush several at once
_AT_ONCE = 500  # files that are handed to the writers, so that their queue stays small
_Script = Literal["run", "python", "check", "remove"]


class _File(NamedTuple):
    sha256: str
    mode: int
    owner: tuple[int, int] | None


def _account(job: CustomJob) -> pwd.struct_passwd:
    if not job.params.get("sudo"):
        return login_account()
    if os.geteuid() != 0:
        raise StepError(
            "it asks for sudo, which gpunode lacks here; set sudo_password, or drop sudo"
        )
    return pwd.getpwuid(0)


def _execute(job: CustomJob, key: _Script, timeout: float = float("inf")) -> Finished:
    account, home = _account(job), placed_files.home(job.layout, job.params.get("sudo", False))
    env = {"HOME": str(home), "USER": account.pw_name, "LOGNAME": account.pw_name}
    env |= {**job.params.get("env", {}), **job.secrets.get("env", {})}
    program = [sys.executable, "-u"] if key == "python" else strict_shell()
    # In a file, since a command line is public. In a folder of its own, since Python imports
    # from the folder of its script.
    with tempfile.TemporaryDirectory(prefix="gpunode-") as folder:
        script = Path(folder, f"{job.name}.{key}")
        files.write(script, job.params[key], 0o600, _owner(account))
        os.chmod(folder, 0o711)
        cwd = home if home.is_dir() else "/"
        return job.attempt([*program, script], env=env, account=account, cwd=cwd, timeout=timeout)


def _owner(account: pwd.struct_passwd) -> tuple[int, int] | None:
    return (account.pw_uid, account.pw_gid) if os.geteuid() == 0 else None


def _mode(planned: int, original: int) -> int:
    """Returns the mode for an upload that replaces a file of the user's.

    It is the mode of that file, but a program stays executable and a private upload stays private.
    """
    runs = (original & 0o444) >> 2 if planned & 0o100 else 0
    return (original | runs) & (0o7777 if planned & 0o044 else 0o700)


def _digest(job: CustomJob) -> str | None:
    return job.params.get("upload", {}).get("digest")


def _uploads(job: CustomJob, listing: Listing) -> dict[Path, _File]:
    upload = job.params["upload"]
    target = placed_files.place(job.layout, upload["to"], job.params.get("sudo", False))
    described = {target / name: file for name, file in listing.items()}
    found, usual = {}, _owner(_account(job))
    for path, original in placed_files.originals(job.layout, described).items():
        mode = int(described[path]["mode"], 8)
        if original and not upload.get("mode"):
            mode = _mode(mode, original["mode"])
        owner = (original["owner"][0], original["owner"][1]) if original else usual
        found[path] = _File(described[path]["sha256"], mode, owner)
    return found


def _differing(uploads: dict[Path, _File]) -> dict[Path, _File]:
    return {
        path: file
        for path, file in uploads.items()
        if files.checksum_if_present(path) != file.sha256
        or (path.stat().st_mode & 0o7777 != file.mode and not mount.is_open_at(path))
    }


def _has(job: CustomJob, key: _Script) -> bool:
    return job.params.get(key) is not None


def _check_fails(job: CustomJob) -> bool:
    return _has(job, "check") and _execute(job, "check", _CHECK_SECONDS).status != 0


def _changed_files(job: CustomJob) -> list[str]:
    if not (digest := _digest(job)):
        return []
    if (listing := inbox.known_listing(job, digest)) is None:
        return ["the list of its files is missing"]
    changed = [f"{path} is missing or was changed" for path in _differing(_uploads(job, listing))]
    return placed_files.abridged(changed, "are missing or were changed")


def _was_wiped(disk: str | None) -> bool:
    """Takes the disk that the step last ran on, if a stop undoes its work."""
    return disk not in (None, mount.disk())


def can_repeat_alone(job: CustomJob) -> bool:
    """Says whether a stop has wiped its work, and the node has all that it takes to run again."""
    has_all = not (job.params.get("secrets") or _changed_files(job))
    return _was_wiped(job.remembered.get("disk")) and has_all


def check(job: CustomJob) -> list[str]:
    drift = _changed_files(job)
    if _was_wiped(job.remembered.get("disk")) and not _has(job, "check"):
        drift.append("a stop has wiped its work")
    if _check_fails(job):
        drift.append("its check fails")
    return drift


def _action(job: CustomJob) -> str:
    """Returns a fingerprint of all that makes the step's script run again."""
    params = job.params
    scripts = [params.get("run"), params.get("python")]
    uploaded = [params["upload"]] if any(scripts) and _digest(job) else []
    settings = [params.get("env"), params.get("sudo")]
    return files.fingerprint([job.secrets, *scripts, *settings, *uploaded])


def apply(job: CustomJob) -> Nothing:
    action, done = _action(job), handover.own(job)
    has_acted = any(entry["acted"] for entry in done)
    script: _Script = "run" if job.params.get("run") else "python"
    has_written = _upload(job)
    if not job.params.get(script):
        has_acted |= has_written
    elif _must_run(job, action, done):
        status, tail = _execute(job, script)
        if status:
            raise StepError(
                f"its script ended with status {status}; mend it and run pulumi up", tail
            )
        has_acted = True
    if not _digest(job):
        placed_files.release(job)  # it may have had an upload before
    if _check_fails(job):
        raise StepError("its check still fails after it ran; make the two agree")
    entry = handover.entry_for(outlines.of_custom_step(job.params))
    if job.context.get("is_wiped"):
        entry["disk"] = job.memory["disk"] = mount.disk()
    handover.settle(job, entry | {"action": action, "acted": has_acted})
    return {}


def _must_run(job: CustomJob, action: str, done: list[handover.Entry]) -> bool:
    earlier = [entry["action"] for entry in done if entry.get("action")]
    if earlier and action not in earlier:
        return True
    if _has(job, "check"):
        return _check_fails(job)
    is_undone = any(_was_wiped(entry.get("disk")) for entry in done)
    return not earlier or is_undone or job.context.get("again", False)


def _write(job: CustomJob, wanted: dict[Path, _File]) -> None:
    def write(path: Path) -> None:
        with files.replacing(path, wanted[path].mode, wanted[path].owner) as new:
            inbox.copy(job, wanted[path].sha256, new)

    for text in placed_files.abridged([f"writing {path}" for path in wanted], "are being written"):
        job.note(text)
    paths = list(wanted)
    with ThreadPoolExecutor(_WRITERS) as pool:
        for start in range(0, len(paths), _AT_ONCE):
            list(pool.map(write, paths[start : start + _AT_ONCE]))
            job.progress(f"wrote {min(start + _AT_ONCE, len(paths)):,} of {len(paths):,} files")


def _upload(job: CustomJob) -> bool:
    """Puts the uploaded files in place, and returns whether any had to be written."""
    if not (digest := _digest(job)):
        return False
    differing = _differing(uploads := _uploads(job, inbox.listing(job, digest)))
    for path, file in differing.items():
        if not file.mode & 0o044:
            mount.expect_private(path)
    sums = {path: file.sha256 for path, file in differing.items()}
    inbox.demand(job, sums.values())
    placed_files.make_room(job, sums)
    try:
        with placed_files.writing(job, sums, uploads, _owner(_account(job))):
            _write(job, differing)
    except inbox.Damaged:
        inbox.clear(job)  # others may be torn too
        raise
    inbox.clear(job)
    placed_files.release(job, kept=uploads)
    return bool(differing)


def remove(job: CustomJob) -> None:
    done = handover.own_at_last(job, "remove", outlines.of_custom_step(job.params).get("remove"))
    if _has(job, "remove") and any(entry["acted"] for entry in done):
        if job.params.get("secrets") and not job.secrets:
            job.warn(f"{job.name} is not in the stack's state, so its remove lacks its secrets")
        else:
            status, tail = _execute(job, "remove")
            if status and any(_was_wiped(entry.get("disk")) for entry in done):
                job.warn(f"the remove of {job.name} failed, but a stop had wiped its work anyway")
            elif status:
                raise StepError(
                    f"its remove ended with status {status}; mend it with pulumi up", tail
                )
    handover.settle(job, None)
    placed_files.release(job)
    inbox.clear(job)


def _forget_lists(job: CustomJob) -> None:
    inbox.forget_lists(job, but=_digest(job))


CODE = StepCode(check, apply, remove, after_saving=_forget_lists)
