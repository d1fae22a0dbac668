"""Hands a login over to the ssh program, for a terminal or a tunnel."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.remote.ssh import route
from gpunode.state.login import Login


def askpass() -> str | None:
    """Returns the program that ssh would ask for a passphrase where it has no terminal."""
    wish = os.environ.get("SSH_ASKPASS_REQUIRE")
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    is_wanted = wish == "force" or (has_display and wish != "never")
    return os.environ.get("SSH_ASKPASS") if is_wanted else None


def expect_program() -> None:
    if not shutil.which("ssh"):
        raise GpunodeError("this needs the ssh program; install OpenSSH's client")


def _private(path: Path, copy: Path) -> Path:
    """Copies a key that others may read, since ssh refuses one with which `up` has worked."""
    with contextlib.suppress(OSError, UnicodeError):
        is_loose = os.name == "posix" and path.stat().st_mode & 0o077
        if is_loose and "PRIVATE KEY" in path.read_text(encoding="ascii"):
            for end in ("", ".pub", "-cert.pub"):
                if (original := Path(f"{path}{end}")).exists():
                    files.write(Path(f"{copy}{end}"), original.read_text(encoding="utf-8"), 0o600)
            return copy
    return path


def _quoted(path: Path | str) -> str:
    text = Path(path).as_posix().replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{text}"'


def _entry(number: int, hop: route.Hop, own_key: list[Path], known_hosts: list[Path]) -> list[str]:
    lines = [
        f"Host hop{number}",
        f"HostName {hop.host.replace('%', '%%')}",
        f"Port {hop.port}",
        f"User {_quoted(hop.user)}",
        f"UserKnownHostsFile {' '.join(map(_quoted, known_hosts))}",
        f"IdentitiesOnly {'yes' if hop.only_key_files else 'no'}",
        *(f"IdentityFile {_quoted(path)}" for path in (*own_key, *hop.key_files) if path.exists()),
        *(f"CertificateFile {_quoted(path)}" for path in hop.certificates),
        *([f"IdentityAgent {_quoted(hop.agent)}"] if hop.agent else []),
        *([f"BindAddress {_quoted(hop.bind_address)}"] if hop.bind_address else []),
        *([f"RevokedHostKeys {_quoted(hop.revoked_keys)}"] if hop.revoked_keys else []),
    ]
    if number:
        return [*lines, f"ProxyJump hop{number - 1}"]
    if hop.proxy_command:
        return [*lines, f"ProxyCommand {hop.proxy_command.replace('%', '%%')}"]
    return lines


@contextlib.contextmanager
def command(
    login: Login, options: list[str], settings: Sequence[str] = (), named_only: Container[bool] = ()
) -> Iterator[list[str]]:
    """Yields an ssh command line that trusts only the pinned keys. It logs in inside the block.

    `options` are for the node alone, and the lines of `settings` are for the jump hosts as well.
    With True in `named_only` the node is offered no other keys of the agent, and with False the
    jump hosts.
    """
    expect_program()
    hops = route.resolve(login)
    pins = route.pins(hops, login)
    with tempfile.TemporaryDirectory(prefix="gpunode-") as name:
        folder, lines = Path(name), []
        own_key = [folder / "key"] if login.private_key else []
        for path in own_key:
            files.write(path, login.private_key or "", 0o600)
        for number, (hop, pin) in enumerate(zip(hops, pins, strict=True)):
            pinned = folder / f"hop{number}"
            files.write(pinned, f"* {pin}\n" if pin else "")
            keys = [
                _private(key, folder / f"key{number}-{n}") for n, key in enumerate(hop.key_files)
            ]
            only = hop.only_key_files or (number == len(hops) - 1) in named_only
            used = dataclasses.replace(hop, key_files=tuple(keys), only_key_files=only)
            lines += _entry(number, used, own_key, [pinned] if pin else [pinned, *hop.known_hosts])
        lines += [
            "Host *",
            *settings,
            "StrictHostKeyChecking yes",
            "UpdateHostKeys no",
            "ServerAliveInterval 15",
        ]
        lines += [f"GlobalKnownHostsFile {os.devnull}", "PreferredAuthentications publickey"]
        files.write(folder / "config", "\n".join(lines) + "\n", 0o600)
        yield ["ssh", "-F", str(folder / "config"), *options, f"hop{len(hops) - 1}"]


def folder_of(line: Sequence[str]) -> Path:
    """Returns the temporary folder, with the key, of what `command` has yielded."""
    return Path(line[2]).parent
