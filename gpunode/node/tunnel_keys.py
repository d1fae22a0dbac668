"""Lets clients' SSH keys forward to the proxies, and do nothing else.

With root they log in as a user of their own. Else they are marked lines in the login user's file.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from gpunode.node import Json, accounts, files
from gpunode.node.job import Job
from gpunode.node.layout import login_account


def _user(job: Job) -> str:
    return accounts.TUNNEL if job.layout.privileged else login_account().pw_name


def _file(job: Job) -> Path:
    home = accounts.home(job.layout, accounts.TUNNEL) if job.layout.privileged else Path.home()
    return (home / ".ssh" / "authorized_keys").resolve()


def _mark(job: Job) -> str:
    """Hosts that share a home folder have their own lines in it."""
    return f" gpunode-{files.fingerprint(str(job.layout.root))[:8]}-"


def _wanted(job: Job) -> list[str]:
    tunnel = job.params.get("tunnel", {})
    # Forwarding cannot be allowed one way only, so the other is held to a port that takes root.
    options = ["restrict", 'command="false"', "port-forwarding", 'permitlisten="127.0.0.1:1"']
    for port in tunnel.get("ports", ()):
        options += [f'permitopen="{host}:{port}"' for host in ("127.0.0.1", "localhost")]
    keys = sorted(tunnel.get("keys", {}).items())
    return [f"{','.join(options)} {key}{_mark(job)}{client}" for client, key in keys]


def _lines(job: Job) -> tuple[list[bytes], list[str]]:
    """The user's own, and ours."""
    path, mark = _file(job), _mark(job).encode()
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [x for x in lines if mark not in x], [x.decode() for x in lines if mark in x]


def check(job: Job) -> list[str]:
    if not (wanted := _wanted(job)) or "tunnel_user" not in job.record["result"]:
        return []
    if not accounts.find(_user(job)):
        return [f"the user {_user(job)} is missing"]
    return [] if _lines(job)[1] == wanted else [f"the clients' keys in {_file(job)} were changed"]


def _write(job: Job, ours: list[str]) -> None:
    (others, before), path = _lines(job), _file(job)
    if before == ours:
        return
    if not others and not ours:
        path.unlink()
        return
    usual = 0o644 if job.layout.privileged else 0o600  # root's file, which sshd reads as the user
    with files.replacing(path, path.stat().st_mode & 0o777 if path.exists() else usual) as file:
        file.write(b"".join(line + b"\n" for line in (*others, *map(str.encode, ours))))


def apply(job: Job) -> Json:
    """Returns the `tunnel_user`, if the keys are in place."""
    if not (wanted := _wanted(job)):
        remove(job)
        return {}
    accounts.ensure(job, accounts.TUNNEL)
    try:
        _write(job, wanted)
    except PermissionError:  # the host's administrator manages that file
        job.warn(f"{_file(job)} cannot be written, so only you can open a tunnel to this node")
        return {}
    return {"tunnel_user": _user(job)}


def remove(job: Job) -> None:
    if job.layout.privileged:
        accounts.remove(job, accounts.TUNNEL)
    else:
        with contextlib.suppress(PermissionError):
            _write(job, [])
