import os
import subprocess
import sys

import pytest

from gpunode.remote import pool
from gpunode.remote.errors import NoLogin, Refused, Unreachable, WrongHostKey
from gpunode.remote.ssh import openssh, sshd
from gpunode.remote.ssh.link import Link
from gpunode.state.login import Login
from tests.support import assets
from tests.support.machines.sshd import Sshd, make_key, public_key
from tests.support.stacks import eventually


def works(login):
    link = Link(login)
    try:
        return link.run("echo hello", "") == (0, ["hello"])
    finally:
        link.close()


def test_an_alias_from_the_ssh_config(tmp_path, server, login_with):
    config = f"Host gpu\nHostName 127.0.0.1\nPort {server.port}\nIdentityFile {tmp_path}/id"
    assert works(login_with(config, address="gpu", key_file=None))


def test_a_key_with_a_passphrase_needs_the_agent(tmp_path, server, login_with):
    key, socket = tmp_path / "locked", tmp_path / "agent"
    server.authorized.write_text(make_key(key))
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(socket.exists)
            assets.run("ssh-add", key, env={**os.environ, "SSH_AUTH_SOCK": str(socket)})
            assets.run("ssh-keygen", "-p", "-N", "a passphrase", "-f", key)
            with pytest.raises(NoLogin, match="has a passphrase"):
                Link(login_with(key_file=str(key)))
            assert works(login_with(f"IdentityAgent {socket}", key_file=str(key)))
            assert works(login_with(f"IdentityAgent {socket}", key_file=None))
        finally:
            agent.terminate()


@pytest.mark.slow("two sshds")
@pytest.mark.parametrize("written_in", ["stack", "config"])
def test_a_jump_host_is_used_and_pinned(tmp_path, server, login_with, written_in):
    with Sshd(tmp_path / "jump", public_key(tmp_path / "id")) as jump:
        config = f"Host jump\nHostName 127.0.0.1\nPort {jump.port}"
        login = (
            login_with(config, jump="jump")
            if written_in == "stack"
            else login_with(f"{config}\nHost 127.0.0.1\nProxyJump jump")
        )
        pinned = pool.link(login).pinned(login)
        assert pinned.jump_keys == {"jump": jump.host_keys["ed25519"]}
        with openssh.command(pinned, []) as command:
            assert assets.run(*command, "echo hello") == "hello\n"
        assert (jump.logins(), server.logins()) == (2, 2)
        with pytest.raises(WrongHostKey):
            Link(pinned.model_copy(update={"jump_keys": {"jump": server.host_keys["ed25519"]}}))


def test_a_proxy_command(tmp_path, server, login_with):
    (tmp_path / "known_hosts").write_text(
        f"[127.0.0.1]:{server.port} {server.host_keys['ed25519']}"
    )
    inner = f"ssh -F {tmp_path}/config -o ProxyCommand=none -i {tmp_path}/id -p %p -W %h:%p %h"
    assert works(login_with(f"ProxyCommand {inner}"))
    assert server.logins() == 2


def test_a_pin_of_either_type_holds_and_another_is_refused(tmp_path, server, login_with):
    for key in server.host_keys.values():
        assert works(login_with(host_key=key))
    before = server.logins()
    with pytest.raises(WrongHostKey, match="not the pinned one"):
        Link(login_with(host_key=public_key(tmp_path / "id")))
    assert server.logins() == before


def test_known_hosts_counts_before_the_first_pin(tmp_path, server, login_with):
    known, name = tmp_path / "known_hosts", f"[127.0.0.1]:{server.port}"
    with pytest.raises(WrongHostKey, match="StrictHostKeyChecking"):
        Link(login_with("StrictHostKeyChecking yes"))
    known.write_text(f"{name} {server.host_keys['ecdsa']}\n")
    assets.run("ssh-keygen", "-H", "-f", known)
    assert works(login_with("StrictHostKeyChecking yes"))
    known.write_text(f"{name} {public_key(tmp_path / 'id')}\n")
    with pytest.raises(WrongHostKey, match="ssh-keygen -R"):
        Link(login_with())
    known.write_text(f"@revoked * {server.host_keys['ed25519']}\n")
    with pytest.raises(WrongHostKey, match="revoked"):
        Link(login_with())


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += 30

    def log_in(self, login, seconds=60):
        return pool.retry_ssh(
            lambda: works(login), login, seconds, lambda text: None, lambda: self.now, self.sleep
        )


def test_a_refused_key_is_an_error_at_once(server, login_with):
    server.authorized.write_text("")
    clock = Clock()
    with pytest.raises(Refused, match=f"{sshd.user()}@127.0.0.1:{server.port} refuses our keys"):
        clock.log_in(login_with())
    assert clock.now == 0


def test_a_new_machines_key_is_waited_for_three_minutes(login_with):
    def refuse():
        raise Refused("no")

    clock = Clock()
    with pytest.raises(Refused):
        pool.retry_ssh(refuse, login_with(is_new=True), 60, print, lambda: clock.now, clock.sleep)
    assert clock.now == 180


def test_a_closed_port_is_waited_for_until_the_deadline(login_with):
    with pytest.raises(Unreachable, match=r"does not answer .* after 90 s"):
        Clock().log_in(login_with(address="127.0.0.1:1"), 90)


def test_a_missing_key_file_is_named(login_with):
    with pytest.raises(NoLogin, match="key_file /no/key does not exist"):
        Link(login_with(key_file="/no/key"))


def test_a_login_never_prints_its_secrets():
    assert "hidden" not in repr(Login(address="a", private_key="hidden", sudo_password="hidden"))


def test_output_is_split_into_lines_and_progress(login_with):
    seen, link = [], pool.link(login_with())
    script = (
        r"import os, time; os.write(1, b'1%\r2%\r\xc3'); time.sleep(.1); os.write(1, b'\xa9\n')"
    )
    link.run(f"{sys.executable} -", script, on_line=seen.append)
    assert seen == [("1%", True), ("2%", True), ("é", False)]
