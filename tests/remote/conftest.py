import sys

import pytest

from gpunode.state.login import Connection, Login
from tests.support.machines.sshd import Sshd, make_key


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "server", make_key(tmp_path / "id")) as server:
        yield server


@pytest.fixture
def login_with(tmp_path, server):
    """Makes a login whose ssh config is the given text, and none of this machine's."""

    def make(config="", **keys):
        defaults = (
            f"Host *\nIdentityFile {tmp_path}/absent\nIdentityAgent none\n"
            f"UserKnownHostsFile {tmp_path}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
        )
        (tmp_path / "config").write_text(f"{config}\n{defaults}")
        given = {"address": server.address, "key_file": str(tmp_path / "id"), **keys}
        return Login(ssh_config=str(tmp_path / "config"), **given)

    return make


@pytest.fixture
def connection(login_with):
    layout = {"root": "/nonexistent"}
    return Connection(**login_with().model_dump(), python=sys.executable, layout=layout, owner={})
