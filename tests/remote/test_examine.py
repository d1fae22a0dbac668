"""What sshd and sudo allow, as the preflight finds it on real ones."""

import sys

import pytest

from gpunode.node.system import accounts
from gpunode.preflight import login_checks
from gpunode.remote import examine, forwarding, pool
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import Connection, Login
from tests.support.machines.sshd import Sshd, public_key
from tests.support.plans import plan

OWNER = {"token": "t", "project": "p", "stack": "s", "node": "n"}
NEEDS = HostRequirements(tunnel_ports=[1, 2])


def finding(login, check):
    """From a new login, since sshd reads its settings once for each."""
    pool.link(login).close()
    report = examine.examine(login, NEEDS, OWNER)
    [found] = [found for found in report.findings if found.check == check]
    return f"{found.level} {found}"


def test_only_a_tunnel_to_another_machine_needs_forwarding():
    def ports(machine, **more):
        group = {"machine": machine, "engines": {"ollama": {"model": "m"}}, **more}
        return plan(groups={"a": group}).nodes[0].needs.tunnel_ports

    host = {"provider": "ssh", "hosts": {"a": "127.0.0.1"}}
    assert ports(host, access={"port": 9000}) == [9000]
    assert ports(host, access={"mode": "wireguard"}) == ports("local") == []
    assert login_checks.TUNNEL_USER == accounts.TUNNEL


@pytest.mark.slow("sshd")
@pytest.mark.parametrize(
    ("settings", "options", "port"),
    [
        ("", "", None),
        ("AllowTcpForwarding no", "", 1),
        ("PermitOpen 127.0.0.1:1", "", 2),
        ("", "restrict", 1),
    ],
)
def test_forwarding_is_tried_without_root(tmp_path, login_with, settings, options, port):
    with Sshd(tmp_path / "own", f"{options} {public_key(tmp_path / 'id')}", settings) as server:
        login = login_with(address=server.address, sudo=False)
        said = f"sshd forbids forwarding to port {port}" if port else "sshd forwards"
        assert finding(login, "tunnel").startswith(f"{'fail' if port else 'ok'} tunnel: {said}")
        known = {"python": sys.executable, "layout": {"kind": "user"}, "owner": OWNER}
        connection = Connection(**login.model_dump(), **known)
        assert bool(forwarding.problem(connection, NEEDS)) == bool(port)
        assert not forwarding.problem(connection, NEEDS.model_copy(update={"ignore": ["tunnel"]}))


def test_on_a_hardened_host_each_fix_follows_its_cause(hosts):
    host = hosts.start()
    login = Login(address=host.address, ssh_config=str(hosts.ssh_config))

    def with_sshd(settings):
        (host.root / "etc/ssh/sshd_config.d/test.conf").write_text(settings)
        host.run("systemctl reset-failed; systemctl restart ssh")
        return finding(login, "tunnel")

    for settings, level, fix in [
        ("AllowTcpForwarding no", "fail", "write AllowTcpForwarding local"),
        ("Match Address 10.*\nDisableForwarding yes", "fail", "write DisableForwarding no"),
        ("PermitOpen 127.0.0.1:1", "fail", "add 127.0.0.1:2 to PermitOpen"),
        ("AllowUsers admin", "warn", "add it to AllowUsers"),
        ("AllowGroups admin", "warn", "add it to AllowGroups"),
        ("AuthorizedKeysFile /home/%u/.ssh/authorized_keys", "warn", "write AuthorizedKeysFile"),
        ("Match User *,!admin\nAllowTcpForwarding no", "warn", "local under Match User gpunode-"),
        ("AllowUsers admin gpunode-*", "ok", ""),
    ]:
        found = with_sshd(settings)
        assert found.startswith(level) and fix in found, settings

    def with_sudoers(text, password=None):
        (host.root / "etc/sudoers.d/admin").write_text(f"{text}\n")
        return finding(login.model_copy(update={"sudo_password": password}), "sudo")

    host.run("echo admin:right | chpasswd; echo 'Defaults passwd_tries=1' >/etc/sudoers.d/tries")
    asks = "Defaults requiretty\nadmin ALL=(ALL) ALL"
    assert with_sudoers("Defaults requiretty\nadmin ALL=NOPASSWD:ALL") == "ok sudo: runs as root"
    assert with_sudoers(asks, "right") == "ok sudo: runs as root"
    assert with_sudoers("admin ALL=(ALL) ALL", "right") == "ok sudo: runs as root"
    assert "set sudo_password" in with_sudoers(asks)
    assert "correct the secret" in with_sudoers(asks, "wrong")
    assert "have this user allowed" in with_sudoers("", "right")
    host.run("rm /usr/bin/sudo")
    assert "install it, or log in as root" in with_sudoers("")
