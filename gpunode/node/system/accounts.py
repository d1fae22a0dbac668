"""The system users that services run as. Each job has its own, so none reads another's keys."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import signal
from pathlib import Path

from gpunode.common import files
from gpunode.common.host import ENGINE_USER
from gpunode.common.step_errors import StepError
from gpunode.node.job.context import Job, output_of
from gpunode.node.layout import Layout

AGENT, GATEWAY, TUNNEL = "gpunode-agent", "gpunode-gateway", "gpunode-tunnel"
ROUTER = "gpunode-router"
ALL = (ENGINE_USER, AGENT, GATEWAY, TUNNEL, ROUTER)
_GPU_GROUPS = ("video", "render")
_WITH_GPUS = (ENGINE_USER, AGENT)


def find(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def owner(layout: Layout, name: str) -> tuple[int, int] | None:
    """Returns the ids that own an account's files, or None without root, where all is ours."""
    account = find(name) if layout.privileged else None
    return (account.pw_uid, account.pw_gid) if account else None


def home(layout: Layout, name: str) -> Path:
    return layout.engine_home if name == ENGINE_USER else layout.root / "homes" / name


def missing_groups(name: str) -> list[str]:
    wanted = _GPU_GROUPS if name in _WITH_GPUS else ()
    return [g.gr_name for g in grp.getgrall() if g.gr_name in wanted and name not in g.gr_mem]


def ensure(job: Job, name: str, ids: tuple[int, int] | None = None) -> None:
    """Adds the user. With `ids` it gets the numbers of itself and its group back."""
    if not job.layout.privileged or name == "root":
        return
    with job.exclusively("accounts"):
        if not (account := find(name)):
            job.note(f"adding the user {name}")
            numbers = ["--user-group"]
            if ids:
                command = ["groupadd", "--system", "--gid", str(ids[1]), name]
                job.run(command, f"could not add the group {name}")
                numbers = ["--uid", str(ids[0]), "--gid", name]
            options = ["--system", *numbers, "--no-create-home", "--home-dir"]
            options += [str(home(job.layout, name)), "--shell", "/usr/sbin/nologin"]
            # No password fits this, yet sshd does not take the account for locked.
            options += ["--password", "*"] if name == TUNNEL else []
            job.run(["useradd", *options, name], f"could not add the user {name}")
        elif account.pw_uid in (0, int(os.environ.get("SUDO_UID", 0))):
            raise StepError(f"engines run as {name}, who must not have sudo; log in as another")
        if groups := missing_groups(name):
            command = ["usermod", "--append", "--groups", ",".join(groups), name]
            job.run(command, f"could not add {name} to the GPU's groups")


def private_folder(layout: Layout, path: Path, name: str) -> Path:
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    if ids := owner(layout, name):
        os.chown(path, *ids, follow_symlinks=False)
    return path


def ensure_with_home(job: Job, name: str) -> Path:
    ensure(job, name)
    return private_folder(job.layout, home(job.layout, name), name)


def _end_logins(name: str) -> None:
    uid = f"\nUid:\t{pwd.getpwnam(name).pw_uid}\t"
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if uid in path.read_text(errors="replace"):
                os.kill(int(path.parent.name), signal.SIGKILL)


def remove(job: Job, name: str) -> None:
    account = find(name) if job.layout.privileged else None
    # An account of that name with another home was there before us.
    if not account or account.pw_dir != str(home(job.layout, name)):
        return
    if name == TUNNEL:
        files.remove(home(job.layout, name))
        _end_logins(name)
    with job.exclusively("accounts"):
        # --force: a killed process that nobody has reaped yet must not keep the account.
        job.run(["userdel", "--force", name], f"could not remove the user {name}")
        output_of("groupdel", name)
