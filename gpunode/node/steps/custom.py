"""The user's own steps: `run`, `python` or `upload`."""

from __future__ import annotations

import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

from gpunode.node import Json, files
from gpunode.node.errors import NeedsFiles, StepError
from gpunode.node.job import Finished, Job, strict_shell
from gpunode.node.layout import login_account

INTERRUPTIBLE = False

_CHECK_SECONDS = 60


def _account(job: Job) -> pwd.struct_passwd:
    if not job.params.get("sudo"):
        return login_account()
    if os.geteuid() != 0:
        raise StepError(
            "it asks for sudo, which gpunode lacks here; set sudo_password, or drop sudo"
        )
    return pwd.getpwuid(0)


def _home(job: Job) -> Path:
    return Path(_account(job).pw_dir) if job.layout.privileged else Path.home()


def _execute(job: Job, key: str, timeout: float = float("inf")) -> Finished:
    account, home = _account(job), _home(job)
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


def _uploads(job: Job) -> dict[Path, Json]:
    """Each uploaded file's place on the node, with its `sha256` and `mode`."""
    upload = job.params.get("upload")
    if not upload:
        return {}
    target = _home(job) / upload["to"].removeprefix("~/").removeprefix("~")
    return {target / name: file for name, file in upload["files"].items()}


def _differing(job: Job) -> dict[Path, Json]:
    return {
        path: file
        for path, file in _uploads(job).items()
        if files.checksum_if_present(path) != file["sha256"]
        or path.stat().st_mode & 0o7777 != int(file["mode"], 8)
    }


def _check_passes(job: Job) -> bool:
    return _execute(job, "check", _CHECK_SECONDS).status == 0


def check(job: Job) -> list[str]:
    drift = [f"{path} is missing or was changed" for path in _differing(job)]
    if "check" in job.params and not _check_passes(job):
        drift.append("its check fails")
    return drift


def apply(job: Job) -> Json:
    job.memory = {"created": [], "acted": False, **job.remembered}
    action = files.fingerprint(
        [job.secrets, *(job.params.get(key) for key in ("run", "python", "env", "sudo"))]
    )
    if "upload" in job.params:
        _upload(job)
    elif _must_run(job, action):
        key = "run" if "run" in job.params else "python"
        status, tail = _execute(job, key)
        if status:
            raise StepError(
                f"its script ended with status {status}; mend it and run pulumi up", tail
            )
        job.memory["acted"] = True
    if "check" in job.params and not _check_passes(job):
        raise StepError("its check still fails after it ran; make the two agree")
    job.memory["action"] = action
    return {}


def _must_run(job: Job, action: str) -> bool:
    if job.record and job.remembered["action"] != action:
        return True
    if "check" in job.params:
        return not _check_passes(job)
    return not job.record


def _upload(job: Job) -> None:
    differing, inbox = _differing(job), job.layout.inbox
    sources = {path: inbox / f"{job.name}-{file['sha256']}" for path, file in differing.items()}
    if missing := {source.name for source in sources.values() if not source.exists()}:
        raise NeedsFiles(sorted(missing))
    owner, created = _owner(_account(job)), job.memory["created"]
    for path, file in differing.items():
        job.note(f"writing {path}")
        for new in [place for place in (*reversed(path.parents), path) if not place.exists()]:
            created.append(str(new))
            if new != path:
                new.mkdir()
                if owner:
                    os.chown(new, *owner, follow_symlinks=False)
        mode = int(file["mode"], 8)
        with files.replacing(path, mode, owner) as target, sources[path].open("rb") as source:
            shutil.copyfileobj(source, target)
        job.memory["acted"] = True
    for used in set(sources.values()):
        used.unlink()
    current = _uploads(job)
    _remove_created(job, keep={str(p) for path in current for p in (path, *path.parents)})
    job.memory["uploaded"] = {str(path): file["sha256"] for path, file in current.items()}


def _remove_created(job: Job, keep: set[str]) -> None:
    """Only what an upload made, and only while it still holds what was uploaded."""
    uploaded = job.remembered.get("uploaded", {})
    for name in sorted(set(job.memory["created"]) - keep, reverse=True):
        path = Path(name)
        if not path.is_file():
            files.remove_if_empty(path)
        elif files.checksum(path) == uploaded.get(name):
            path.unlink()
        else:
            job.warn(f"{path} was changed on the node, so it stays")
    job.memory["created"] = sorted(set(job.memory["created"]) & keep)


def remove(job: Job) -> None:
    job.memory = job.remembered
    if not job.memory.get("acted"):
        return
    if "remove" in job.params:
        if job.params.get("secrets") and not job.secrets:
            job.warn(f"{job.name} is not in the stack's state, so its remove lacks its secrets")
        else:
            status, tail = _execute(job, "remove")
            if status:
                raise StepError(
                    f"its remove ended with status {status}; mend it with pulumi up", tail
                )
    _remove_created(job, keep=set())
