"""The engines' user and folders, and the guard of their ports."""

from __future__ import annotations

import grp
import os
import pwd
import ssl

from gpunode.node import Json, guard, packages, processes, services
from gpunode.node.errors import StepError
from gpunode.node.job import Job, output_of
from gpunode.node.layout import ENGINE_USER

INTERRUPTIBLE = False

_GPU_GROUPS = ("video", "render")


def _account() -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(ENGINE_USER)
    except KeyError:
        return None


def _missing_groups() -> list[str]:
    groups = [group for group in grp.getgrall() if group.gr_name in _GPU_GROUPS]
    return [group.gr_name for group in groups if ENGINE_USER not in group.gr_mem]


def _is_ours(job: Job, account: pwd.struct_passwd) -> bool:
    return account.pw_dir == str(job.layout.engine_home)


def check(job: Job) -> list[str]:
    home = job.layout.engine_home
    if not home.is_dir():
        return [f"{home} is missing"]
    if not job.layout.privileged:
        return []
    if not (account := _account()):
        return [f"the user {ENGINE_USER} is missing"]
    if home.stat().st_uid != account.pw_uid:
        return [f"{home} has another owner"]
    missing = [f"{ENGINE_USER} is not in the group {group}" for group in _missing_groups()]
    return missing + guard.check(job)


def apply(job: Job) -> Json:
    layout = job.layout
    if layout.privileged:
        packages.wait_for_apt(job)
        _ensure_user(job)
        trusted = ssl.get_default_verify_paths()
        if not trusted.cafile and not (trusted.capath and os.listdir(trusted.capath)):
            packages.install(job, ["ca-certificates"])
    layout.engine_home.mkdir(parents=True, exist_ok=True, mode=0o700)
    layout.give_to_engine(layout.engine_home)
    guard.apply(job)
    return {}


def _ensure_user(job: Job) -> None:
    if not (account := _account()):
        job.note(f"adding the user {ENGINE_USER}")
        options = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
        command = ["useradd", *options, "--home-dir", str(job.layout.engine_home), ENGINE_USER]
        job.run(command, f"could not add the user {ENGINE_USER}")
    elif account.pw_uid in (0, int(os.environ.get("SUDO_UID", 0))):
        raise StepError(f"engines run as {ENGINE_USER}, who must not have sudo; log in as another")
    if groups := _missing_groups():
        command = ["usermod", "--append", "--groups", ",".join(groups), ENGINE_USER]
        job.run(command, f"could not add {ENGINE_USER} to the GPU's groups")


def remove(job: Job) -> None:
    manager = services.manager(job.layout)
    for name in manager.names():
        manager.remove(job, name)
    manager.uninstall(job)
    processes.kill_marked(job.layout)
    account = _account() if job.layout.privileged else None
    # An account of that name with another home was there before us.
    if account and _is_ours(job, account):
        # --force: a killed process that nobody has reaped yet must not keep the account.
        job.run(["userdel", "--force", ENGINE_USER], f"could not remove the user {ENGINE_USER}")
        output_of("groupdel", ENGINE_USER)
