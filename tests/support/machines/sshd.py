"""A real sshd on loopback, run as the current user."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess

from gpunode.remote.ssh import penalties, sshd
from tests.support import assets
from tests.support.ports import free_port
from tests.support.stacks import eventually


def make_key(path, kind="ed25519", passphrase=""):
    assets.run("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path)
    return public_key(path)


def public_key(path):
    return " ".join(path.with_suffix(".pub").read_text().split()[:2])


@functools.cache
def program():
    """One with penalties, whatever the system's own is."""
    found = filter(None, (shutil.which("sshd", path=folder) for folder in os.get_exec_path()))
    recent = next(filter(penalties.are_known_to, found), None)
    assert recent, "no sshd of OpenSSH 9.8 or newer is on PATH; run scripts/test"
    return recent


class Sshd:
    def __init__(self, folder, authorized, settings="", first=""):
        """`first` comes before the usual lines, where it wins over them."""
        folder.mkdir()
        self.folder, self.port = folder, free_port()
        self.address = f"{sshd.user()}@127.0.0.1:{self.port}"
        self.host_keys = {kind: make_key(folder / kind, kind) for kind in ("ed25519", "ecdsa")}
        self.authorized = folder / "authorized_keys"
        self.authorized.write_text(authorized)
        self.log = folder / "log"
        (folder / "config").write_text(
            f"{first}ListenAddress 127.0.0.1:{self.port}\nAuthorizedKeysFile {self.authorized}\n"
            f"HostKey {folder}/ed25519\nHostKey {folder}/ecdsa\nSetEnv HOME={folder}\n"
            "PidFile none\nStrictModes no\nPasswordAuthentication no\n"
            + ("UsePAM yes\n" if os.geteuid() == 0 else "")
            + settings
        )

    def __enter__(self):
        if os.geteuid() == 0:
            for folder in ("/run/sshd", "/var/empty"):  # Debian's sshd, and conda-forge's
                os.makedirs(folder, exist_ok=True)
        self._process = subprocess.Popen(
            [program(), "-D", "-f", self.folder / "config", "-E", self.log]
        )
        eventually(lambda: self._process.poll() is not None or self._listens())
        assert self._process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()

    def _listens(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def logins(self):
        return self.log.read_text().count("Accepted publickey")
