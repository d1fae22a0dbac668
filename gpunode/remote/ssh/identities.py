"""Finds the keys and certificates to log in with, and the order in which to try them."""

import contextlib
import io
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko

from gpunode.remote.errors import NoLogin
from gpunode.remote.ssh import key_files, openssh
from gpunode.remote.ssh.paramiko_internals import AgentAt, Identity, keys_as_held
from gpunode.remote.ssh.route import Hop
from gpunode.state.login import Login

_BESIDE = "-cert.pub"


class Keyring:
    """Offers each identity once, and knows what may have kept the right one from working."""

    def __init__(self, hop: Hop, login: Login) -> None:
        self._hop, self._login = hop, login
        self._agent: paramiko.Agent | AgentAt | None = None
        self._unusable: dict[Path, key_files.Unusable] = {}
        self.offered: dict[bytes, Identity] = {}
        if hop.agent != "none":
            with contextlib.suppress(OSError, paramiko.SSHException):
                # Windows has no such socket, and paramiko finds its agent's pipe.
                path = hop.agent if hasattr(socket, "AF_UNIX") else None
                self._agent = AgentAt(path) if path else paramiko.Agent()
        self._held = [Identity(key) for key in keys_as_held(self._agent)] if self._agent else []

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def untried(self) -> Iterator[Identity]:
        for identity in self._in_order(agent_first=bool(self.offered)):
            if identity.blob not in self.offered:
                self.offered[identity.blob] = identity
                yield identity

    def has_more(self) -> bool:
        return any(found.blob not in self.offered for found in self._in_order(agent_first=True))

    def advice(self) -> str | None:
        """Returns a likely cause of a refused login, and its fix."""
        causes = [str(error) for path, error in self._unusable.items() if os.path.exists(path)]
        for identity in self.offered.values():
            if (found := key_files.certificate(identity.blob)) and (
                lapse := key_files.lapse(found)
            ):
                name = found.key_id.decode(errors="replace")
                causes.append(f"the certificate {name!r} {lapse}; get a new one")
            elif identity.is_unsigned:
                causes.append("the ssh agent does not sign; unlock it, or confirm the key's use")
        if self._hop.agent not in (None, "none") and not self._agent:
            causes.append(f"no ssh agent answers at {self._hop.agent}; start it")
        return next(iter(causes), None)

    def _in_order(self, agent_first: bool) -> Iterator[Identity]:
        """Yields all identities. Those named for this host lead, as sshd allows few tries."""
        hop, login = self._hop, self._login
        if login.private_key:
            yield Identity(paramiko.Ed25519Key.from_private_key(io.StringIO(login.private_key)))
        named = {path: self._of_file(path) for path in hop.key_files}
        others = [] if hop.only_key_files else self._held
        askpass = openssh.askpass()
        locked = [
            p for p, e in self._unusable.items() if askpass and isinstance(e, key_files.Locked)
        ]
        written = Path(login.key_file).expanduser() if login.key_file else None
        if written in self._unusable and written not in locked and not self._held:
            raise NoLogin(f"key_file {self._unusable[written]}")
        yield from others if agent_first else ()
        for path, found in named.items():
            yield from self._with_certificates(found, path)
        yield from self._with_certificates(others)
        for path in locked:  # last, so that no passphrase is asked for without need
            try:
                key = key_files.unlocked(path, str(askpass))
            except key_files.Unusable as error:
                self._unusable[path] = error
            else:
                del self._unusable[path]
                yield from self._with_certificates([Identity(key)], path)

    def _of_file(self, path: Path) -> list[Identity]:
        try:
            return [Identity(key_files.private_key(Path(str(path).removesuffix(_BESIDE))))]
        except key_files.Unusable as error:
            # It may have a passphrase, or be a public key. Then the agent can sign for it.
            public = key_files.public_blob(path) or key_files.public_blob(Path(f"{path}.pub"))
            found = [
                held for held in self._held if public and key_files.is_of_key(held.blob, public)
            ]
            if not found:
                self._unusable[path] = error
            return found

    def _with_certificates(self, keys: list[Identity], path: Path | None = None) -> list[Identity]:
        """Adds certificates in ssh's order: the config's before a key, its neighbour after."""

        def certified(*paths: Path) -> list[Identity]:
            blobs = filter(None, map(key_files.public_blob, paths))
            pairs = ((key, blob) for blob in blobs for key in keys)
            return [
                Identity(k.signer, blob) for k, blob in pairs if key_files.is_of_key(blob, k.blob)
            ]

        beside = [Path(str(path).removesuffix(_BESIDE) + _BESIDE)] if path else []
        return [*certified(*self._hop.certificates), *keys, *certified(*beside)]
