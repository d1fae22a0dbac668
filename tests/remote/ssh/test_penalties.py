"""Logins to a real sshd that has PerSourcePenalties."""

import contextlib
import time
import types

import pytest

from gpunode.clouds import pace
from gpunode.clouds.errors import BootFailed, CloudError
from gpunode.clouds.lifecycle import first_login
from gpunode.keys import ssh_keys
from gpunode.remote import pool
from gpunode.remote.errors import Refused, TurnedAway
from gpunode.remote.ssh import sshd
from gpunode.remote.ssh.link import Link
from gpunode.state.login import Login
from tests.support.machines.sshd import Sshd
from tests.support.stacks import eventually

FASTER = 5
USUAL = "PerSourcePenalties authfail:1s min:3s\n"  # the defaults, on a clock that is that faster
HARSH = "PerSourcePenalties authfail:10m min:1s\n"
KEY = ssh_keys.generate()


class Clock:
    """Its sleep is real if it has a speed. It calls `meanwhile` after each."""

    def __init__(self, speed=None, meanwhile=lambda: None):
        self.seconds, self._speed, self._meanwhile = 0.0, speed, meanwhile

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds if self._speed else 60
        time.sleep(seconds / self._speed if self._speed else 0)
        self._meanwhile()


def login_to(server):
    return Login(address=server.address, private_key=KEY.private, is_rented=True, is_new=True)


def by_waiting(server, clock, monkeypatch):
    login = login_to(server)
    pool.retry_ssh(lambda: Link(login).close(), login, 60, print, clock.now, clock.sleep)


def by_renting(server, clock, monkeypatch):
    monkeypatch.setattr(pace, "now", clock.now)
    monkeypatch.setattr(pace, "sleep", clock.sleep)
    cloud = types.SimpleNamespace(
        routes=lambda instance, order: {"direct": f"127.0.0.1:{server.port}"},
        PLANTS_HOST_KEY=False,
        LAST_RESORTS=(),
        SILENT_BOOT_FAILS=True,
    )
    order = types.SimpleNamespace(
        machine=types.SimpleNamespace(
            login_user=sshd.user(), jump_hosts=None, FIRST_LOGIN_SCRIPT=""
        ),
        private_key=KEY.private,
        token="t",
        ssh_seconds=60,
    )
    first_login.find_way(cloud, lambda: None, order, types.SimpleNamespace(progress=print))


def refusals(server):
    return server.log.read_text().count("authenticating user")


@pytest.mark.slow("real time")
@pytest.mark.parametrize("log_in", [by_waiting, by_renting])
def test_a_key_that_arrives_late_earns_no_penalty(tmp_path, monkeypatch, log_in):
    with Sshd(tmp_path / "sshd", "", USUAL) as server:

        def deliver():
            if refusals(server) >= 5:
                server.authorized.write_text(KEY.public)

        log_in(server, Clock(FASTER, deliver), monkeypatch)
        assert server.logins() == 1
        assert "activating" not in server.log.read_text()


def test_those_who_ask_again_and_again_get_one_refusal(tmp_path):
    """As a tunnel's requests do."""
    with Sshd(tmp_path / "sshd", "") as server:
        for _ in range(10):
            with pytest.raises(Refused):
                pool.link(login_to(server))
        assert "activating" not in server.log.read_text()


@pytest.mark.parametrize(("log_in", "kind"), [(by_waiting, TurnedAway), (by_renting, CloudError)])
def test_a_penalty_is_named_and_waited_for(tmp_path, monkeypatch, log_in, kind):
    with Sshd(tmp_path / "sshd", "", HARSH) as server:
        with pytest.raises(Refused):
            Link(login_to(server))
        eventually(lambda: "seconds for penalty" in server.log.read_text())
        clock = Clock()
        with pytest.raises(kind, match=r"is up, but .*PerSourcePenalties.*; stop what") as raised:
            log_in(server, clock, monkeypatch)
    assert not isinstance(raised.value, BootFailed)
    assert clock.seconds > 600


def test_failures_of_others_do_not_lock_us_out_of_a_local_node(tmp_path):
    ours = Login(address="localhost", local_folder=str(tmp_path), private_key=KEY.private)
    try:
        address = f"{sshd.user()}@127.0.0.1:{sshd.ensure_running(tmp_path, KEY.private)}"
        theirs = Login(address=address, private_key=ssh_keys.generate().private, is_rented=True)
        for _ in range(15):
            with pytest.raises(Refused):
                Link(theirs)
        with contextlib.closing(Link(ours)) as link:
            assert link.run("echo hello", "") == (0, ["hello"])
    finally:
        sshd.stop(tmp_path)
