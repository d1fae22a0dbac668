"""Decides whether a host is the one we mean: by its pin, else by known_hosts, else on first use."""

import shutil
import subprocess

import paramiko

from gpunode.remote.errors import WrongHostKey
from gpunode.remote.route import Hop


def as_text(key: paramiko.PKey) -> str:
    return f"{key.get_name()} {key.get_base64()}"


class Expectation:
    def __init__(self, hop: Hop, pin: str | None) -> None:
        self._hop = hop
        self._pin = pin
        self._known: list[str] = []
        self._revoked: list[str] = []
        for fields in _known_hosts_entries(hop):
            if fields[0] == "@revoked":
                self._revoked.append(" ".join(fields[2:4]))
            elif not fields[0].startswith("@"):
                self._known.append(" ".join(fields[1:3]))

    def prefer_expected_types(self, transport: paramiko.Transport) -> None:
        """A host has keys of several types, and shows only the one that we ask for first."""
        types = {key.split()[0] for key in ([self._pin] if self._pin else self._known)}
        if "ssh-rsa" in types:
            types |= {"rsa-sha2-512", "rsa-sha2-256"}
        options = transport.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda name: name not in types)

    def verify(self, key: paramiko.PKey) -> None:
        shown, hop = f"the host key of {self._hop} ({key.fingerprint})", self._hop
        if as_text(key) in self._revoked:
            raise WrongHostKey(f"{shown} is revoked in known_hosts; give the host a new key")
        if self._pin:
            if as_text(key) != self._pin:
                raise WrongHostKey(
                    f"{shown} is not the pinned one; if the machine was set up anew, "
                    "run gpunode forget for the node and then pulumi up; "
                    "if it is rented, run pulumi up --replace '**::NODE/machine'"
                )
        elif self._known:
            if as_text(key) not in self._known:
                raise WrongHostKey(
                    f"{shown} is not the one in known_hosts; if the machine was set up anew, "
                    f"run ssh-keygen -R '{hop.known_as}'"
                )
        elif hop.must_be_known:
            raise WrongHostKey(
                f"{shown} is unknown, and StrictHostKeyChecking is on; add it to known_hosts"
            )


def _known_hosts_entries(hop: Hop) -> list[list[str]]:
    """ssh-keygen knows hashed names, patterns and markers."""
    lines = []
    for file in hop.known_hosts if shutil.which("ssh-keygen") else ():
        if file.is_file():
            command = ["ssh-keygen", "-F", hop.known_as, "-f", str(file)]
            lines += subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [line.split() for line in lines if line.strip() and not line.startswith("#")]
