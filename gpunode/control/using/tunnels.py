"""Keeps SSH tunnels open to a profile's endpoints, and in line with them when they change."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpunode.common.errors import GpunodeError
from gpunode.control.endpoints import Forward
from gpunode.remote.tunnel import Tunnel


@dataclass
class _Open:
    node: str
    ports: dict[int, int]  # the node's, by the local ones
    tunnel: Tunnel


class Tunnels:
    """Runs one ssh for each node. A port that comes later gets another, so that no stream is cut.

    `report` gets a node's name and news of the connection to it, from another thread.
    """

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._open: list[_Open] = []

    def follow(self, forwards: Sequence[Forward]) -> dict[str, GpunodeError]:
        """Carries those forwards that have a login. Returns, by node, why some cannot be."""
        logins = {forward.node: forward.login for forward in forwards if forward.login}
        wanted = {f.local_port: (f.node, f.port) for f in forwards if f.login}
        for one in list(self._open):
            fits = {wanted[n] == (one.node, port) for n, port in one.ports.items() if n in wanted}
            if fits == {True}:
                one.tunnel.follow(logins[one.node])
            else:  # it serves nothing any longer, or holds a port that must lead elsewhere
                self._open.remove(one)
                one.tunnel.__exit__()
        held, failures = {local for one in self._open for local in one.ports}, {}
        for node, login in logins.items():
            ports = {n: port for n, (of, port) in wanted.items() if of == node and n not in held}
            if not ports:
                continue
            (local, port), *more = ports.items()
            try:
                tunnel = Tunnel(
                    login, port, local, functools.partial(self._report, node), dict(more)
                )
            except GpunodeError as error:
                failures[node] = error
            else:
                self._open.append(_Open(node, ports, tunnel.__enter__()))
        return failures

    def wait(self, seconds: float) -> None:
        """Waits until each tunnel is open or has failed once."""
        end = time.monotonic() + seconds
        for one in self._open:
            one.tunnel.wait(end - time.monotonic(), or_problem=True)

    def close(self) -> None:
        while self._open:
            self._open.pop().tunnel.__exit__()
