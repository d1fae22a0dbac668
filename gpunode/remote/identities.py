"""The keys to log in with, in the order in which to try them."""

import contextlib
import io
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko
from paramiko.agent import AgentSSH
from paramiko.pkey import UnknownKeyType

from gpunode.plan.login import Login
from gpunode.remote.errors import NoLogin
from gpunode.remote.route import Hop

_UNUSABLE = (OSError, ValueError, TypeError, paramiko.SSHException, UnknownKeyType)


class _AgentAt(AgentSSH):
    def __init__(self, path: str) -> None:
        super().__init__()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        self._connect(connection)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._close()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _agent_keys(hop: Hop) -> Iterator[list[paramiko.PKey]]:
    agent: paramiko.Agent | _AgentAt | None = None
    if hop.agent != "none":
        with contextlib.suppress(OSError, paramiko.SSHException):
            # Windows has no such socket, and paramiko finds its agent's pipe.
            path = hop.agent if hasattr(socket, "AF_UNIX") else None
            agent = _AgentAt(path) if path else paramiko.Agent()
    try:
        yield list(agent.get_keys()) if agent else []
    finally:
        if agent:
            agent.close()


def _from_file(path: Path, hop: Hop, held: list[paramiko.PKey]) -> Iterator[paramiko.PKey]:
    try:
        key = paramiko.PKey.from_path(path)
    except _UNUSABLE:
        # It may have a passphrase, or be a public key. Then only the agent can sign with it.
        public = path if path.suffix == ".pub" else Path(f"{path}.pub")
        with contextlib.suppress(OSError, ValueError):
            yield from (key for key in held if key.get_base64() in public.read_text().split())
        return
    yield key
    for certificate in hop.certificates:
        with contextlib.suppress(*_UNUSABLE):
            certified = paramiko.PKey.from_path(path)
            certified.load_certificate(str(certificate))
            yield certified


@contextlib.contextmanager
def identities(hop: Hop, login: Login) -> Iterator[list[paramiko.PKey]]:
    """A server hangs up after a few tries, so keys named for this host come first."""
    with _agent_keys(hop) as held:
        keys: list[paramiko.PKey] = []
        if login.private_key:
            keys.append(paramiko.Ed25519Key.from_private_key(io.StringIO(login.private_key)))
        named = {path: list(_from_file(path, hop, held)) for path in hop.key_files}
        if login.key_file and not named[path := Path(login.key_file).expanduser()] and not held:
            cause = "has a passphrase or is no private key" if path.is_file() else "does not exist"
            raise NoLogin(f"key_file {path} {cause}; correct it, or add the key to the ssh agent")
        keys += [key for found in named.values() for key in found]
        yield keys + ([] if hop.only_key_files else [key for key in held if key not in keys])
