"""Our lines come and go in `authorized_keys`, and all else there stays."""

import os

import pytest

from gpunode.common import files
from gpunode.node.access import tunnel_keys
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.limits.folder import Folder

TUNNEL = {"tunnel": {"ports": [7000], "keys": {"laptop": "ssh-ed25519 AAAA"}}}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    layout = Layout("user", tmp_path / "root", tmp_path / "models")
    return Job(layout, "base", TUNNEL, {}, {"start_at_boot": True}, {})


@pytest.mark.parametrize("own", [b"", b"# caf\xe9\r\n\nssh-rsa BBBB no end of line"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_authorized_keys_keeps_content_owner_mode_and_links(job, tmp_path, own, link):
    def state():
        status = real.stat()
        return status.st_mode, status.st_uid, status.st_gid, path.samefile(real)

    real, path = tmp_path / "dotfile", tmp_path / ".ssh/authorized_keys"
    real.write_bytes(own)
    real.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(real, 4321, 4322)
    link(real, path)
    before = state()
    tunnel_keys.apply(job)
    assert b"AAAA" in real.read_bytes() and own in real.read_bytes() and state() == before
    tunnel_keys.remove(job)
    assert real.read_bytes() == own and state() == before


def test_an_authorized_keys_that_we_made_goes_with_our_lines(job, tmp_path):
    tunnel_keys.apply(job)
    assert (tmp_path / ".ssh/authorized_keys").stat().st_mode & 0o777 == 0o600
    tunnel_keys.remove(job)
    assert not list((tmp_path / ".ssh").iterdir())


def test_the_routers_key_neither_ends_nor_starts_the_clients_tunnel(job, tmp_path):
    """Under https the plan has only the router's key, and the context has the clients'."""

    def apply():
        tunnel_keys.apply(job)
        lines = (tmp_path / ".ssh/authorized_keys").read_text().splitlines()
        return [line.split()[2] for line in lines]

    job.params = {"tunnel": {"ports": [7000], "keys": {"_router": "ssh-ed25519 RRRR"}}}
    https, job.context["tunnel_keys"] = job.params, TUNNEL["tunnel"]["keys"]
    assert apply() == apply() == ["RRRR"]
    job.params = TUNNEL
    assert apply() == ["AAAA"]
    job.params = https
    assert apply() == ["RRRR", "AAAA"]
    gateway = {"node": "n", "kind": "gateway", "revision": 1, "context": {}}
    gateway["params"] = {"port": 443, "inner_port": 7001}
    StepFiles(job.layout, "gateway").save(gateway, fingerprint="")
    assert apply() == ["RRRR"]


def test_only_the_router_may_forward_to_the_watchdog(job, tmp_path):
    files.write_json(Folder(job.layout).settings, {"router_port": 7100})
    keys = {"_router": "ssh-ed25519 RRRR", "laptop": "ssh-ed25519 AAAA"}
    for ports, clients_port in (([7000, 7100], 7000), ([7100], 1)):
        job.params = {"tunnel": {"ports": ports, "keys": keys}}
        tunnel_keys.apply(job)
        routers, clients = (tmp_path / ".ssh/authorized_keys").read_text().splitlines()
        assert 'permitopen="127.0.0.1:7100"' in routers and ":7100" not in clients
        assert f'permitopen="127.0.0.1:{clients_port}"' in clients
