"""Ports that stay free until a test uses them.

The kernel may give a port from its own range to any other process meanwhile. These lie between that
range and the one of gpunode's plans, and each worker has its own.
"""

import contextlib
import itertools
import os
import socket

_FIRST, _EACH, _WORKERS = 30_100, 160, 16
_turns = itertools.count()


def free_port():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % _WORKERS
    for _ in range(_EACH):
        port = _FIRST + worker * _EACH + next(_turns) % _EACH
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("all of this worker's ports are taken")
