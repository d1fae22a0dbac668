"""Debian 13 guests from tests/rigs/qemu-guest, on the hosts' network. They need root."""

import os
import tempfile
from pathlib import Path

from tests.support import assets
from tests.support.machines import hosts
from tests.support.machines.hosts import FOLDER, NET

_RIG = Path(__file__).parents[2] / "rigs" / "qemu-guest"


def _rig(command, *arguments):
    return assets.run(_RIG, command, FOLDER, *arguments, env=os.environ | {"SYSTEMD_HOST_NET": NET})


def build_image():
    """All workers share it."""
    shared, own = assets.CACHE / "hosts", FOLDER / "guest-image"
    with assets.alone("apt"):
        assets.run(_RIG, "image", shared)
    if not own.is_symlink():
        own.symlink_to(shared / "guest-image")


class VirtualMachine:
    """It is switched on at once, and its cloud-init gets the user data and the key pair."""

    def __init__(self, user_data, public_key):
        self.number = next(hosts.numbers)
        self.name, self.inner_ip = f"guest{self.number}", f"10.{NET}.0.{self.number}"
        self._folder = FOLDER / "hosts" / self.name
        with tempfile.TemporaryDirectory() as folder:
            (data_file := Path(folder, "user-data")).write_text(user_data)
            (key_file := Path(folder, "id.pub")).write_text(public_key)
            _rig("start", self.name, str(self.number), data_file, key_file)

    def run(self, script):
        """As root on the console, without SSH. It waits for a boot."""
        return _rig("exec", self.name, script).strip()

    def exists(self):
        return self._folder.exists()

    def attach_disk(self, file, name):
        _rig("disk", self.name, file, name.removeprefix("virtio-"))

    def block_ssh(self, blocked):
        """On the way to the guest, as a cloud's firewall does."""
        chain = 'type filter hook ingress device "eth0" priority 0; tcp dport 22 drop;'
        hosts.set_cloud_firewall(self, "netdev", chain if blocked else "")

    def cut_power(self):
        """It comes back at once."""
        _rig("power-cut", self.name)

    def delete(self):
        _rig("stop", self.name)
