"""Containers that run their cloud's command, and of which a stop leaves only one mount."""

import itertools
import shlex
import threading

from tests.support import assets, gpus
from tests.support.machines.guests import Relay
from tests.support.machines.hosts import BRIDGE, FOLDER, NET, Host, numbers, rig

_ports = itertools.count(40022)
# MooseFS with `noowner` and `mapall`, which is how RunPod's users describe their volumes: each
# user owns every file, and chown is refused even to root.
_SYSTEM_USERS = ",".join(map(str, [0, *range(980, 1000)]))
_OWNERLESS = [f"--mirror={_SYSTEM_USERS}", "--perms=a+rwX", "--chown-deny", "--chgrp-deny"]
_OWNERLESS += ["--create-as-mounter", "--multithreaded", "--xattr-none", "-o", "big_writes"]
# What Ubuntu's image has none of.
BARE = ["openssh-server", "openssh-sftp-server", "openssh-client", "python3"]
BARE += ["python3-minimal", "python3.11", "python3.11-minimal", "libpython3-stdlib"]
BARE += ["libpython3.11-stdlib", "libpython3.11-minimal"]


class Pod(Host):
    """`mount` is the folder of this machine that stands for its volume.

    The API's `ports` on this machine's loopback are on the pod's too.
    """

    lacks = ()  # the packages that its image is without
    variables = ()  # the lines that its image has in /etc/environment

    def __init__(self, mount, ports=(), keeps_owners=False):
        self.kind, self.number = "container", next(numbers)
        self.name = f"pod{self.number}"
        self.ip, self.inner_ip = f"127.{NET}.0.{self.number}", f"10.{NET}.0.{self.number}"
        self.root = FOLDER / "hosts" / self.name / "root"
        self.mount, self.port = mount, None  # of SSH, while it runs
        self.is_offline = False  # from its next start on, it reaches only the API
        self._api_ports, self._keeps_owners = list(ports), keeps_owners
        self._view, self._relays, self._lock = FOLDER / "views" / self.name, [], threading.Lock()

    def _preparation(self, port, count):
        """Returns the script that the rig runs on the new disk, before the pod starts."""
        api = "".join(f"ip daddr {BRIDGE} tcp dport {one} accept; " for one in self._api_ports)
        border = f"oif lo accept; {api}ct state new reject;" * self.is_offline
        rules = f"""table ip pod {{
            chain mapped {{ type nat hook prerouting priority 0; tcp dport {port} redirect to 22; }}
            chain unmapped {{ type filter hook prerouting priority -300; tcp dport 22 drop; }}
            chain out {{ type filter hook output priority 0; {border} }}
        }}"""
        lines = ["#!/bin/sh -e", f'echo {shlex.quote(rules)} | ip netns exec "$2" nft -f -']
        if count:
            smi = '"$1/usr/bin/nvidia-smi"'
            lines.append(f"printf %s {shlex.quote(gpus.nvidia_smi(count))} >{smi}; chmod +x {smi}")
        lines += [f'echo {shlex.quote(line)} >>"$1/etc/environment"' for line in self.variables]
        if self.lacks:
            purge = f"dpkg --purge --force-depends --force-unsafe-io {shlex.join(self.lacks)}"
            lines.append(f'chroot "$1" {purge} >/dev/null')
        return "\n".join(lines) + "\n"

    def start(self, command, env, path="/workspace", gpus=1):
        with self._lock:
            self.mount.mkdir(parents=True, exist_ok=True)
            self._view.mkdir(parents=True, exist_ok=True)
            if not self._keeps_owners:
                assets.run("bindfs", *_OWNERLESS, self.mount, self._view)
            source, port = self.mount if self._keeps_owners else self._view, next(_ports)
            (prepare := self._view.with_suffix(".sh")).write_text(self._preparation(port, gpus))
            prepare.chmod(0o755)
            variables = [f"--setenv={name}={value}" for name, value in env.items()]
            arguments = [f"--bind={source}:{path}", *variables, "--", *command]
            self.port = port
            rig("start-pod", self.name, str(self.number), prepare, *arguments)
            self._relays = [Relay(("127.0.0.1", one), self, one) for one in self._api_ports]
            self.address = f"root@{self.ip}:{port}"

    def log(self):
        """What its command has printed since it was started. A stop takes that away."""
        with self._lock:
            return (self.root.parent / "log").read_text() if self.port else ""

    def stop(self, is_orderly=True):
        with self._lock:
            if not self.port:
                return
            if is_orderly and self.root.exists():
                rig("halt", self.name)
            super().stop()
            for relay in self._relays:
                relay.close()
            if not self._keeps_owners:
                assets.run("umount", "--lazy", self._view)
            self.port, self._relays = None, []
