"""Ports that stay free until a test uses them.

The kernel may give a port from its own range to any other process meanwhile. These lie between that
range and the one of gpunode's plans.
"""

import collections
import itertools
import os
import socket

_PORTS = range(30_100, 32_768)
_RESERVED = 64  # a process's latest ports; an older one is in use by now, or done with

_turns, _locks = itertools.count(os.getpid() * _RESERVED), collections.deque()


def free_port():
    for _ in _PORTS:
        port, lock = _PORTS[next(_turns) % len(_PORTS)], socket.socket(socket.AF_UNIX)
        try:
            # Only one process can hold an abstract name, and it is free again after a kill.
            lock.bind(f"\0gpunode-tests-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            lock.close()
            continue
        _locks.append(lock)
        if len(_locks) > _RESERVED:
            _locks.popleft().close()
        return port
    raise AssertionError("all of the tests' ports are taken")
