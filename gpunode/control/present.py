"""Sees a stack's nodes as they are now.

A node parks itself, and a router or `gpunode resume` wakes it, perhaps at another address. None of
them writes Pulumi's state.
"""

import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from gpunode.common import files
from gpunode.common.errors import GpunodeError
from gpunode.control.machines import Machines
from gpunode.control.state import Node, State
from gpunode.spec.addresses import moved
from gpunode.state.parking import Event

_PATIENCE = 10  # seconds; a silent cloud or host must not hold up a command


class _Seen(NamedTuple):
    state: Literal["running", "parked", "gone"]
    place: tuple[str, int] | None = None  # of its SSH, if the cloud tells


def _marks(state: State) -> Path:
    return state.usage_folder() / "moved"


def note_move(state: State, node: Node) -> None:
    """Tells the other commands on this machine that the node has been parked or resumed."""
    with contextlib.suppress(OSError):  # they find it out later
        files.write(_marks(state) / files.fingerprint(node.first_name), str(time.time_ns()))


def moves(state: State) -> list[str | None]:
    """Returns a value that changes with each `note_move`."""
    marks = files.children(_marks(state)) if state.nodes else []
    return [files.checksum_if_present(path) for path in marks]


def _may_be_parked(state: State, host: Node) -> bool:
    """Says whether an owned host is worth a login. Its address never changes."""
    if host.parking.has_watchdog or host.phase.is_parked:
        return True
    return (_marks(state) / files.fingerprint(host.first_name)).exists()


def _ask(node: Node, machines: Machines) -> _Seen | None:
    if not node.claim:
        from gpunode.remote import pool  # late, since paramiko is slow to import

        return _Seen("parked" if pool.client(node.connection).is_parked() else "running")
    found = machines.power(node).look()
    return None if found.state == "changing" else _Seen(found.state, found.place)


def at(node: Node, place: tuple[str, int] | None) -> Node:
    """Returns a rented node as running, with its SSH at this host and port."""
    node = dataclasses.replace(node, phase=node.phase.after(Event.FOUND_RUNNING), is_gone=False)
    if not (place and node.login and node.host):
        return node
    (host, port), address = place, moved(node.login.address, place)
    if address == node.login.address:
        return node
    facts = node.host["facts"]
    facts = facts | {"address": host, "ssh": facts["ssh"] | {"port": port}}
    login = node.login.model_copy(update={"address": address})
    return dataclasses.replace(node, login=login, host=node.host | {"facts": facts})


def _as_seen(node: Node, seen: _Seen | None) -> Node:
    if not seen:
        return node
    if seen.state == "running":
        return at(node, seen.place)
    phase = node.phase.after(Event.FOUND_PARKED)
    return dataclasses.replace(node, phase=phase, is_gone=seen.state == "gone")


def _stored(node: Node) -> tuple[object, ...]:
    return node.name, node.instance, node.generation, node.phase, node.login and node.login.address


class Lookout:
    """Looks again and again. Of a node that it cannot ask about, it keeps what it saw last."""

    def __init__(self) -> None:
        self._seen: dict[tuple[object, ...], _Seen] = {}  # until an `up` knows better
        self._asking: dict[str, threading.Thread] = {}

    def _note(self, node: Node, machines: Machines) -> None:
        with contextlib.suppress(GpunodeError):
            if seen := _ask(node, machines):
                self._seen[_stored(node)] = seen

    def look(self, machines: Machines, nodes: Iterable[Node], asks_all: bool = False) -> State:
        state, end, started = machines.state, time.monotonic() + _PATIENCE, []
        for node in nodes:
            if node.claim:
                is_due = bool(node.instance)
            else:
                is_due = bool(node.login) and (asks_all or _may_be_parked(state, node))
            if is_due and not (node.name in self._asking and self._asking[node.name].is_alive()):
                thread = threading.Thread(target=self._note, args=(node, machines), daemon=True)
                self._asking[node.name] = thread
                thread.start()
                started.append(thread)
        for thread in started:
            thread.join(max(end - time.monotonic(), 0))
        now = copy.copy(state)
        now.nodes = {
            n: _as_seen(one, self._seen.get(_stored(one))) for n, one in state.nodes.items()
        }
        return now


def look(state: State, nodes: Iterable[Node] | None = None, asks_all: bool = False) -> State:
    """Returns a copy of the state with the present phase and address of `nodes`, or of all.

    A node stays as the state has it if its cloud or its host cannot be asked. Without `asks_all`,
    only those owned hosts are asked of which anything here suggests that they may be parked.
    """
    return Lookout().look(
        Machines(state), state.nodes.values() if nodes is None else nodes, asks_all
    )
