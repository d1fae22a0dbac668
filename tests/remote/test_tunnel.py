"""Tunnels through the real ssh, to a real sshd."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gpunode.common.errors import GpunodeError
from gpunode.remote.ssh import penalties
from gpunode.remote.tunnel import Tunnel, free_port
from gpunode.state.login import Login
from tests.support import assets, ports
from tests.support.machines.lines import Echo, Line, echoes, processes_with
from tests.support.machines.sshd import Sshd, make_key
from tests.support.stacks import eventually


@pytest.fixture
def echo():
    with Echo() as echo:
        yield echo


@pytest.fixture
def pinned(login_with, server):
    return lambda config="", **keys: login_with(
        config, **{"host_key": server.host_keys["ecdsa"], **keys}
    )


@pytest.fixture
def line(server):
    with Line(server.port) as line:
        yield line


def through(line, server):
    return server.address.replace(f":{server.port}", f":{line.port}")


@contextlib.contextmanager
def opened(login, port, report=print):
    with Tunnel(login, port, 0, report) as tunnel:
        assert tunnel.wait(30, or_problem=True), tunnel.problem
        yield tunnel


def problem_of(login):
    with Tunnel(login, 1, 0, print) as tunnel:
        assert not tunnel.wait(30, or_problem=True)
        return tunnel.problem


def test_a_tunnel_carries_data_and_reconnects(pinned, server, line, downloads):
    downloads.files["/file"], news = os.urandom(5 << 20), []
    login = pinned(address=through(line, server))
    with opened(login, downloads.server_port, news.append) as tunnel:
        url = f"http://127.0.0.1:{tunnel.local_port}/file"
        assert httpx.get(url).content == downloads.files["/file"]
        line.cut()
        eventually(lambda: len(news) == 2)
        assert "was lost" in news[0] and news[1] == "connected again"
        assert httpx.get(url).content == downloads.files["/file"]
        with pytest.raises(GpunodeError, match="end the other tunnel"):
            Tunnel(login, 1, tunnel.local_port, print)
    assert not tunnel.is_open and free_port(tunnel.local_port)


@pytest.mark.slow("real time")
def test_a_full_uplink_cuts_no_stream_but_a_dead_link_is_noticed(pinned, server, echo):
    """Both wait for ssh's probes, so they share the time."""
    uploads = ports.free_port()
    with (
        Line(server.port) as slow,
        Line(server.port) as dead,
        Echo(answers_at_the_end=True) as sink,
        Tunnel(
            pinned(address=through(slow, server)), echo.port, 0, print, {uploads: sink.port}
        ) as busy,
        opened(pinned(address=through(dead, server)), echo.port) as idle,
        ThreadPoolExecutor() as threads,
    ):
        assert busy.wait(30)
        logins, slow.bytes_a_second, dead.is_silent = server.logins(), 150_000, True
        with socket.create_connection(("127.0.0.1", busy.local_port)) as stream:
            assert echoes(stream)
            # It takes 20 s, in which nothing but sshd's receipts comes back.
            upload = threads.submit(sink.send, uploads, 3_000_000)
            eventually(lambda: not idle.is_open and idle.problem, 60)
            assert "was lost" in idle.problem
            assert echoes(busy.local_port)
            assert upload.result() == 3_000_000 and echoes(stream)
        assert server.logins() == logins


def test_it_follows_a_moved_port_and_stays_for_other_changes(pinned, server, line, echo):
    with opened(pinned(address=through(line, server)), echo.port) as tunnel:
        with socket.create_connection(("127.0.0.1", tunnel.local_port)) as stream:
            tunnel.follow(pinned(address=through(line, server), sudo=False))
            assert echoes(stream)
        line.is_silent = True
        tunnel.follow(pinned())
        assert tunnel.wait(10) and echoes(tunnel.local_port)


@pytest.mark.slow("ssh and sshd")
@pytest.mark.parametrize("is_picked", [True, False])
def test_it_is_not_open_while_a_stranger_has_its_port(pinned, server, line, echo, is_picked):
    login = pinned(address=through(line, server))
    with Tunnel(login, echo.port, 0 if is_picked else ports.free_port(), print) as tunnel:
        assert tunnel.wait(30)
        port, line.is_closed = tunnel.local_port, True
        line.cut()
        eventually(lambda: tunnel.problem)
        with socket.create_server(("127.0.0.1", port)):
            line.is_closed = False
            if is_picked:
                assert tunnel.wait(30) and tunnel.local_port != port
            else:
                eventually(lambda: f"cannot listen on port {port}" in (tunnel.problem or ""))
                assert not tunnel.is_open
        assert tunnel.wait(30) and echoes(tunnel.local_port)


@pytest.mark.slow("processes of its own")
def test_a_low_limit_of_open_files_turns_no_stream_away(pinned, echo):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            port = stack.enter_context(opened(pinned(), echo.port)).local_port
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for _ in range(300):
            stream = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
            stream.sendall(b"x")
            assert stream.recv(1) == b"x"


def test_each_failure_is_told_with_its_fix(pinned, server, tmp_path):
    other = make_key(tmp_path / "other")
    assert "is not the pinned one; if the machine" in problem_of(pinned(host_key=other))
    assert "refuses our keys; run ssh-add" in problem_of(pinned(key_file=f"{tmp_path}/other"))
    assert problem_of(pinned(address="nobody@127.0.0.1:1")) == (
        "nobody@127.0.0.1:1 does not answer (Connection refused)"
    )
    assert server.logins() == 0


def test_a_port_that_cannot_be_reached_is_reported(pinned, server, echo):
    server.authorized.write_text(f'permitopen="127.0.0.1:1" {server.authorized.read_text()}')
    for port, said in ((echo.port, "forbids forwarding"), (1, "Connection refused")):
        with opened(pinned(), port, (news := []).append) as tunnel:
            assert not echoes(tunnel.local_port)
            assert tunnel.wait(0)
            eventually(lambda: news)
            assert said in news[0]


@pytest.mark.slow("real time")
def test_a_refused_key_is_tried_seldom_enough_for_sshd(pinned, server, echo):
    key = server.authorized.read_text()
    server.authorized.write_text("")
    with Tunnel(pinned(), echo.port, 0, print) as tunnel:
        assert not tunnel.wait(30, or_problem=True)
        refused = time.monotonic()
        server.authorized.write_text(key)
        assert tunnel.wait(60) and time.monotonic() - refused > penalties.PAUSE_SECONDS / 2


@pytest.mark.slow("ssh and sshd")
def test_a_jump_host_needs_no_shell_of_the_user(pinned, server, echo, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELL", "/usr/sbin/nologin")
    with Sshd(tmp_path / "jump", server.authorized.read_text()) as jump:
        keys = {jump.address: jump.host_keys["ed25519"]}
        with opened(pinned(jump=jump.address, jump_keys=keys), echo.port) as tunnel:
            assert echoes(tunnel.local_port) and jump.logins() == 1
        wrong = {jump.address: server.host_keys["ed25519"]}
        assert "not the pinned one" in problem_of(pinned(jump=jump.address, jump_keys=wrong))


@pytest.mark.slow("processes of its own")
def test_a_key_that_others_may_read_works_after_its_files_are_gone(login_with, tmp_path, echo):
    """The keys of the connection are renewed several times on the way."""
    key = (tmp_path / "id.pub").read_text()
    (tmp_path / "id").chmod(0o644)
    with Sshd(tmp_path / "renews", key, "RekeyLimit 64K\n") as server:
        login = login_with(address=server.address, host_key=server.host_keys["ed25519"])
        with opened(login, echo.port) as tunnel:
            assert all(echoes(tunnel.local_port, bytes(50_000)) for _ in range(10))


@pytest.mark.slow("ssh and sshd")
def test_a_passphrase_comes_from_the_users_program(pinned, server, echo, tmp_path, monkeypatch):
    server.authorized.write_text(make_key(tmp_path / "locked", passphrase="sesame"))
    login = pinned(key_file=f"{tmp_path}/locked")
    monkeypatch.delenv("SSH_ASKPASS", raising=False)
    assert "run ssh-add" in problem_of(login)
    (program := tmp_path / "ask").write_text("#!/bin/sh\necho sesame\n")
    program.chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(program))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    with opened(login, echo.port) as tunnel:
        assert echoes(tunnel.local_port)


@pytest.mark.slow("ssh and sshd")
def test_an_agent_signs_and_its_many_keys_hide_no_key_file(pinned, server, echo, tmp_path):
    place, keys = tmp_path / "agent", [tmp_path / f"key{number}" for number in range(7)]
    public = [make_key(path) for path in keys]
    with subprocess.Popen(["ssh-agent", "-D", "-a", place], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(place.exists)
            assets.run("ssh-add", *keys, env=os.environ | {"SSH_AUTH_SOCK": str(place)})
            with opened(pinned(f"IdentityAgent {place}"), echo.port) as tunnel:
                assert echoes(tunnel.local_port)
            server.authorized.write_text(public[0])
            with opened(pinned(f"IdentityAgent {place}", key_file=None), echo.port) as tunnel:
                assert echoes(tunnel.local_port)
        finally:
            agent.terminate()


@pytest.mark.slow("processes of its own")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("logs_in", [True, False])
def test_nothing_outlives_its_process(server, line, tmp_path, ending, logs_in):
    key, line.is_silent = (tmp_path / "id").read_text(), not logs_in
    address, host_key = through(line, server), server.host_keys["ed25519"]
    login = Login(address=address, private_key=key, host_key=host_key, is_rented=True)
    program = f"""
import sys, time
sys.modules["paramiko"] = sys.modules["cryptography"] = None  # a router's node has neither
from gpunode.remote.tunnel import Login, Tunnel
with Tunnel(Login(**{login.model_dump()!r}), 1, 0, print) as tunnel:
    print(tunnel.wait({30 * logs_in}), flush=True)
    time.sleep(600)
"""
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == f"{logs_in}\n"
            eventually(lambda: line.connections)
            assert processes_with(str(temporary))
            assert len([*temporary.glob("*/key")]) == (not logs_in)
        finally:
            process.send_signal(ending)
    eventually(lambda: not (processes_with(str(temporary)) or [*temporary.iterdir()]), 10)
