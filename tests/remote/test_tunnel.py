import os

import httpx
import pytest

from gpunode.common.errors import GpunodeError
from gpunode.remote.tunnel import Tunnel


@pytest.fixture
def pinned(login_with, server):
    return login_with(host_key=server.host_keys["ecdsa"])


def test_a_tunnel_carries_data_and_reconnects(pinned, downloads):
    downloads.files["/file"] = os.urandom(5 << 20)
    with Tunnel(pinned, downloads.server_port, 0, print) as tunnel:
        assert tunnel.wait(20), tunnel.problem
        reply = httpx.get(f"http://127.0.0.1:{tunnel.local_port}/file")
        assert reply.content == downloads.files["/file"]
        with pytest.raises(GpunodeError, match="end the other tunnel"):
            Tunnel(pinned, 1, tunnel.local_port, print)
