import socket

import pytest

from dynamic_providers._shared import draining
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.keys import ssh_keys
from gpunode.state.login import Login


def test_a_machine_that_never_answers_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(draining, "_LOGIN_SECONDS", 0.2)
    key = ssh_keys.generate()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"root@127.0.0.1:{silent.getsockname()[1]}"
        login = Login(address=address, host_key=key.public, private_key=key.private, is_rented=True)
        draining.rented_machine(login, ResourceLog({}))
        with silent.accept()[0] as attempt:
            attempt.recv(1024)  # its greeting
            attempt.setblocking(False)
            with pytest.raises(BlockingIOError):  # the login has not even given up yet
                attempt.recv(1)
