"""Tells a hung service from one that is loading or busy."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpunode.common import files
from gpunode.node.job.context import output_of
from gpunode.node.services import Manager
from gpunode.node.serving import gate, loopback, proxy
from gpunode.node.serving.liveness import activity

_LEAST_LOAD = 0.02  # of one core. An idle server's timers, and our probes, take less
_REASONS = {
    "stopped": "a signal has stopped one of its processes",
    "idle": "it has neither answered nor worked for {:.0f} s",
    "stalled": "its start has made no progress for {:.0f} s",
    "spinning": "it has not answered for {:.0f} s, and has no client",
}


class Patience(NamedTuple):
    """Says for how many seconds a service may stay in each state before it counts as hung."""

    stopped: float  # by a signal
    idle: float  # without an answer, and doing nothing
    stalled: float = 600  # the same before its first answer, when it is loading
    spinning: float = 600  # without an answer, and working for no client


@dataclasses.dataclass
class Probe:
    """Describes the request by which a service shows that it is alive."""

    address: loopback.Address | None  # a cluster's further nodes answer nobody
    path: str = "/"
    status: int | None = None  # any answer will do, unless it is given
    ports: list[int] = dataclasses.field(default_factory=list)  # that its clients connect to
    container: str | None = None
    awaits_peers: bool = False

    def is_answered(self) -> bool:
        status = loopback.status_of(self.address, self.path) if self.address else None
        return status is not None and self.status in (None, status)


def probe_file(manager: Manager, name: str) -> Path:
    return manager.folder(name) / "probe.json"


def _is_stopped(family: dict[int, activity.Process]) -> bool:
    return any(process.state == "T" for process in family.values())


class Watch:
    """Follows one process of one service."""

    def __init__(
        self,
        manager: Manager,
        name: str,
        pid: int,
        probe: Probe,
        patience: Patience,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pid, self.probe, self.is_ready = pid, probe, False
        self._patience, self._clock = patience, clock
        self._answered_file = manager.folder(name) / "answered.json"
        self._proxy_file = manager.folder(f"proxy.{name.partition('.')[2]}") / proxy.FILE
        self._is_an_engine = name.startswith("engine.")
        self._has_answered = False
        self._container_pid = 0
        self._since: dict[str, float] = {}
        self._looked, self._before = clock(), self._family()

    def _family(self) -> dict[int, activity.Process]:
        if self.probe.container and not self._container_pid:  # it descends from Docker's daemon
            command = ["docker", "inspect", "--format={{.State.Pid}}", self.probe.container]
            said = "".join(output_of(*command).tail)
            self._container_pid = int(said) if said.isdigit() else 0
        return activity.family([self.pid, self._container_pid])

    def _note_answer(self, family: dict[int, activity.Process]) -> None:
        """Records the first answer in a file, so that a later watch knows that it has loaded."""
        if self._has_answered or self.pid not in family:
            return
        life = {"pid": self.pid, "started": family[self.pid].started}
        self._has_answered = self.is_ready or files.read_json(self._answered_file) == life
        if self.is_ready and self._answered_file.parent.exists():
            with contextlib.suppress(OSError):  # a full disk must not end the watch
                files.write_json(self._answered_file, life)

    def _has_worked(self, family: dict[int, activity.Process], seconds: float) -> bool:
        before = self._before
        if not family or family.keys() != before.keys():
            return True
        used = sum(process.seconds - before[pid].seconds for pid, process in family.items())
        has_read = any(process.faults != before[pid].faults for pid, process in family.items())
        return used > _LEAST_LOAD * seconds or has_read or any(map(activity.waits_its_turn, family))

    def _has_clients(self) -> bool:
        """Says whether someone waits for an answer. A router that asks for the models does not."""
        settings = files.read_json(self._proxy_file) if self._is_an_engine else {}
        is_called_directly = activity.connections_to(self.probe.ports) > gate.listings(settings)
        return is_called_directly or gate.answers(settings) > 0

    def is_stopped(self) -> bool:
        return _is_stopped(self._before)

    def look(self) -> str | None:
        """Probes the service once, and returns why it counts as hung, if it does."""
        family, now = self._family(), self._clock()
        is_stopped = _is_stopped(family)
        works = self._has_worked(family, now - self._looked)  # before the probe gives it work
        self.is_ready = not is_stopped and self.probe.is_answered()
        self._note_answer(family)
        is_silent = not self.is_ready and bool(self.probe.address)
        self._looked, self._before = now, family
        loaded = self._has_answered
        states = {
            "stopped": is_stopped,
            "idle": is_silent and loaded and not works,
            "stalled": is_silent and not loaded and not works and not self.probe.awaits_peers,
            "spinning": is_silent and loaded and not self._has_clients(),
        }
        self._since = {name: self._since.get(name, now) for name, holds in states.items() if holds}
        for name, since in self._since.items():
            if now - since >= getattr(self._patience, name):
                return _REASONS[name].format(now - since)
        return None

    def kill(self) -> None:
        """Kills its processes. Its manager starts it again, unless told to stop it meanwhile."""
        for pid in self._family():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
