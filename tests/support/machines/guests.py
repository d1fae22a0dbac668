"""Hosts as a cloud's machines: they reach its API, and their disks outlast being switched off."""

import contextlib
import ctypes
import secrets
import shlex
import shutil
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.machines.hosts import FOLDER, NET

_CLONE_NEWNET = 0x40000000


class Relay(socketserver.ThreadingTCPServer):
    """A loopback port that leads to `target`. With `host`, it is on that host's loopback."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, target, host=None, port=0):
        def listen():
            if host:
                with open(f"/run/netns/sdh{NET}-{host.number}") as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            super(Relay, self).__init__(("127.0.0.1", port), None)

        with ThreadPoolExecutor(1) as thread:  # only that one changes its network
            thread.submit(listen).result()
        self._target, self.number = target, self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, address):
        def carry(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    sink.sendall(data)
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=carry, args=(client, server), daemon=True).start()
            carry(server, client)

    def close(self):
        self.shutdown()
        self.server_close()


def like_cloud_init(host, public_key, planted):
    """Plants the host key, and returns the commands that do the rest of an Ubuntu's first boot."""
    script = [
        "useradd -m -s /bin/bash -p '*' ubuntu",
        "mkdir /home/ubuntu/.ssh; rm -r /home/admin/.ssh",
        "echo 'ubuntu ALL=(ALL) NOPASSWD:ALL' >>/etc/sudoers.d/admin",
        f"echo {shlex.quote(public_key)} >/home/ubuntu/.ssh/authorized_keys",
    ]
    if planted:
        (host.root / "etc/ssh/ssh_host_ed25519_key").write_text(planted["ed25519_private"])
        (host.root / "etc/ssh/ssh_host_ed25519_key.pub").write_text(planted["ed25519_public"])
        script.append("systemctl restart ssh")
    return script


class Guest:
    """The API's `ports` on this machine's loopback are on the guest's too."""

    def __init__(self, hosts, kind, ports, disk=None):
        self._hosts, self._kind, self._ports = hosts, kind, ports
        self._disk = disk or FOLDER / "disks" / secrets.token_hex(8)
        self._lock, self._relays, self.host = threading.Lock(), [], None

    def power_on(self):
        with self._lock:
            self.host = self._hosts.start(self._kind, self._disk)
            self._relays = [Relay(("127.0.0.1", port), self.host, port) for port in self._ports]
            return self.host

    def power_off(self):
        with self._lock:
            if self.host:
                self.host.run("sync")
                self.host.stop()
                for relay in self._relays:
                    relay.close()
            self.host = None

    def delete(self):
        self.power_off()
        shutil.rmtree(self._disk, ignore_errors=True)
