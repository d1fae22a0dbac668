"""Copies files and folders to, from and between a stack's nodes."""

from collections.abc import Iterator
from typing import NamedTuple

from gpunode.common.errors import GpunodeError
from gpunode.control.state import State
from gpunode.remote import pool
from gpunode.remote.files import copy


class Place(NamedTuple):
    node: str | None  # None for this machine
    path: str  # on a node, a relative one starts at the home folder


def _end(state: State, place: Place, sudo: bool) -> tuple[copy.Side, str]:
    if place.node is None:
        return copy.here, place.path
    connection = state.node(place.node).connection
    is_root = connection.layout["kind"] != "user" and not connection.use_sudo
    client = pool.client(connection.model_copy(update={"use_sudo": sudo and not is_root}))
    return client.files, place.path if place.path.startswith(("/", "~")) else f"~/{place.path}"


def transfer(state: State, source: Place, target: Place, sudo: bool) -> Iterator[tuple[str, bool]]:
    """Copies as it is iterated, and yields each file's new path and whether it had to be sent."""
    if source.node is None and target.node is None:
        raise GpunodeError("neither path is on a node; write one as NODE:PATH")
    return copy.copy(*_end(state, source, sudo), *_end(state, target, sudo))
