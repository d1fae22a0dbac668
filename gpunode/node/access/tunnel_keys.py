"""Lets clients' SSH keys forward to the proxies, and do nothing else.

With root they log in as a user of their own. Else they are marked lines in the login user's file.
"""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.base import BaseResult
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.node.access.base_job import BaseJob
from gpunode.node.layout import login_account
from gpunode.node.limits.folder import Folder
from gpunode.node.serving import served
from gpunode.node.system import accounts, users_files

_NOWHERE = 1  # a port that takes root, and that nothing listens on


def _user(job: BaseJob) -> str:
    return accounts.TUNNEL if job.layout.privileged else login_account().pw_name


def _file(job: BaseJob) -> Path:
    home = accounts.home(job.layout, accounts.TUNNEL) if job.layout.privileged else Path.home()
    return (home / ".ssh" / "authorized_keys").resolve()


def _mark(job: BaseJob) -> str:
    """Returns the text that marks our lines. Hosts that share a home folder each have their own."""
    return f" gpunode-{files.fingerprint(str(job.layout.root))[:8]}-"


def _ports(job: BaseJob) -> set[int]:
    """Returns the ports to which clients may forward.

    Those that clients know stay open until what listens there has been replaced.
    """
    engines = served.engines(job.layout).values()
    ports = {*job.params.get("tunnel", {}).get("ports", ()), *(e["port"] for e in engines)}
    if gateway := served.gateway(job.layout):
        ports.add(gateway["inner_port"])
    if router := served.router(job.layout):
        ports.add(router["port"])
    return ports - {engine["engine_port"] for engine in engines}


def _keys(job: BaseJob) -> dict[str, str]:
    planned = job.params.get("tunnel", {}).get("keys", {})
    if planned.keys() - {ROUTER_CLIENT}:
        return planned
    # The clients' tunnel has left the stack file. It stays until the gateway has taken its place.
    gateway, routers = served.gateway(job.layout), f"{_mark(job)}{ROUTER_CLIENT}"
    if _ports(job) and not (gateway and gateway.get("port")):
        with contextlib.suppress(PermissionError):
            if any(not line.endswith(routers) for line in _lines(job)[1]):
                return job.context.get("tunnel_keys", {}) | planned
    return planned


def _options(ports: set[int]) -> str:
    # Forwarding cannot be allowed one way only, so the other is held to a port that takes root.
    options = ["restrict", 'command="false"', "port-forwarding"]
    options.append(f'permitlisten="127.0.0.1:{_NOWHERE}"')
    for port in sorted(ports) or [_NOWHERE]:  # with no port named, all would be open
        options += [f'permitopen="{host}:{port}"' for host in ("127.0.0.1", "localhost")]
    return ",".join(options)


def _wanted(job: BaseJob) -> list[str]:
    routers, watchdogs = _ports(job), Folder(job.layout).read_settings().get("router_port")
    clients = {port for port in routers if port != watchdogs}
    return [
        f"{_options(routers if client == ROUTER_CLIENT else clients)} {key}{_mark(job)}{client}"
        for client, key in sorted(_keys(job).items())
    ]


def _lines(job: BaseJob) -> tuple[bytes, list[str]]:
    """Splits the file into all that is the user's own, and our lines."""
    path, mark = _file(job), _mark(job).encode()
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    ours = [line.decode(errors="replace").rstrip() for line in lines if mark in line]
    return b"".join(line for line in lines if mark not in line), ours


def sshd_settings(user: str, ends: list[str]) -> dict[str, list[str]]:
    """Returns sshd's settings for that user, if it tells. `ends` is `$SSH_CONNECTION`, split."""
    names = zip(("addr", "", "laddr", "lport"), ends)
    known = ",".join(f"{name}={value}" for name, value in names if name)
    command = ["sshd", "-T", "-C", f"user={user},host=unknown,{known}"]
    settings: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(command, capture_output=True, check=True, timeout=20).stdout
        for key, *words in filter(None, map(str.split, said.decode(errors="replace").splitlines())):
            settings.setdefault(key.lower(), []).extend(words)
    return settings


def are_in_place(job: BaseJob) -> bool:
    """Says whether the base step's last good run could write the clients' keys."""
    result = job.previous_result
    return bool(result and result.get("tunnel_user"))


def check(job: BaseJob) -> list[str]:
    if not (wanted := _wanted(job)) or not are_in_place(job):
        return []
    if not accounts.find(_user(job)):
        return [f"the user {_user(job)} is missing"]
    return [] if _lines(job)[1] == wanted else [f"the clients' keys in {_file(job)} were changed"]


def _write(job: BaseJob, ours: list[str]) -> None:
    (others, before), path = _lines(job), _file(job)
    if before == ours:
        return
    made = job.layout.state / "made-authorized-keys"
    if not others and not ours and made.exists():
        path.unlink()
        made.unlink()
        return
    if not path.exists():
        files.write(made, "")
    usual = 0o644 if job.layout.privileged else 0o600  # root's file, which sshd reads as the user
    # Ours come first, since the user's last line may lack its end.
    users_files.rewrite(path, "".join(f"{line}\n" for line in ours).encode() + others, usual)


def apply(job: BaseJob) -> BaseResult:
    """Writes the clients' keys. The result names the `tunnel_user` if they are in place."""
    with job.exclusively("tunnel-keys"):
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


def remove(job: BaseJob) -> None:
    if job.layout.privileged:
        accounts.remove(job, accounts.TUNNEL)
    else:
        with contextlib.suppress(PermissionError):
            _write(job, [])
