"""Lets a node's running answers finish before it is parked or leaves the stack.

A node that cannot be reached is not drained, and holds nothing up.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.common.errors import GpunodeError
from gpunode.state.login import Connection, Login

if TYPE_CHECKING:
    from gpunode.remote.session import Session

_LOGIN_SECONDS = 10  # a rented machine bills meanwhile

_members: list[Future[None]] = []


@contextlib.contextmanager
def with_its_cluster(is_a_member: bool) -> Iterator[None]:
    """Ends once every cluster's node that is in such a block has come to the end of its own.

    Only the head has answers to wait for, and those need its workers. Pulumi parks or deletes them
    all at the same time.
    """
    if not is_a_member:
        yield
        return
    own: Future[None] = Future()
    _members.append(own)
    try:
        yield
    finally:
        own.set_result(None)
    wait(list(_members))


def _reporter(row: ResourceLog) -> Callable[[str, str], None]:
    return lambda stream, text: (row.warn if stream == "warning" else row.progress)(text)


def owned_host(connection: Connection, row: ResourceLog) -> None:
    from gpunode.remote import pool  # late, like all that needs paramiko

    with contextlib.suppress(GpunodeError):
        pool.client(connection, retry=False).drain(_reporter(row))


def rented_machine(login: Login, row: ResourceLog) -> None:
    """Drains a machine for as long as its steps allow. A silent node ends the session sooner."""
    from gpunode.remote import client, pool, shell

    started: Future[Session | None] = Future()

    def log_in() -> None:
        try:
            found = shell.probe(pool.link(login, retry=False), login, 0, row.progress)
            python = found.python
            started.set_result(pool.session(login, python, found.use_sudo) if python else None)
        except Exception:  # nothing may keep the machine from going
            started.set_result(None)

    threading.Thread(target=log_in, daemon=True).start()
    with contextlib.suppress(GpunodeError, TimeoutError):
        if session := started.result(_LOGIN_SECONDS):
            client.drain(session, _reporter(row))
