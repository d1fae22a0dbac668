"""Keeps new requests from an engine, and waits until its running answers have ended."""

from __future__ import annotations

import contextlib
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.serve import ServeContext
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node import services
from gpunode.node.job.context import Job, Sink, discard
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import caddy, gate, live_config
from gpunode.node.system import locks

_USUAL_SECONDS = 120  # for a step whose record does not say
_LOOK_SECONDS = 0.1


@contextlib.contextmanager
def _marker(folder: Path) -> Iterator[None]:
    """Keeps a marker in a proxy's folder, and never for longer than this process lives.

    A child deletes it once our end of a pipe closes. If the child dies too, the marker is no
    longer locked, and the liveness monitor deletes it.
    """
    path = folder / f"{gate.MARKER}{secrets.token_hex(8)}"
    unseen = path.with_name(f".{path.name}")
    command = ["/bin/sh", "-c", 'read -r _; rm -f -- "$0"', str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        lock = locks.try_lock(unseen)
        assert lock
        with lock:
            unseen.rename(path)
            yield


class Drain(contextlib.ExitStack):
    """Drains engines when asked to, and lets requests through again when its block ends."""

    def __init__(self, job: Job[object, ServeContext]) -> None:
        super().__init__()
        self._job, self._manager = job, services.manager(job.layout)
        self._seconds: float = job.context.get("drain", _USUAL_SECONDS)
        self._refusing: set[str] = set()

    def prepare(self, engine: str) -> None:
        """Gives the engine's running proxy a gate, if it was started without one."""
        name, key = f"proxy.{engine}", gate.new_key()
        document = files.read_json(caddy.configuration_file(self._manager, name))
        if document and not gate.key_in(document):
            live_config.edit(self._job, name, lambda found: gate.add_to(found, name, key))

    def refuse(self, engine: str) -> None:
        """Makes the engine's proxy answer 503 to new requests, also if it starts only later."""
        folder = self._manager.folder(f"proxy.{engine}")
        if engine in self._refusing or not folder.is_dir():
            return
        self._refusing.add(engine)
        try:
            gate.open_abandoned(self._job.layout)
            self.enter_context(_marker(folder))
            self.prepare(engine)
        except Stopped:
            raise
        except (OSError, StepError) as error:  # a full disk must not block the change that frees it
            self._job.warn(f"{engine} cannot be drained, so answers may be cut off: {error}")

    def wait(self, engine: str, is_called_off: Callable[[], bool] = lambda: False) -> None:
        """Refuses new requests, and returns once none runs or `rollout.drain` is over."""
        self.refuse(engine)
        name = f"proxy.{engine}"
        document = files.read_json(caddy.configuration_file(self._manager, name))
        end = time.monotonic() + self._seconds - self._drained_for(name)
        while not is_called_off() and (running := gate.answers(document)):
            if (left := end - time.monotonic()) <= 0:
                self._job.warn(
                    f"{engine} still has {running} running after {self._seconds:g} s, which may be "
                    "cut off; raise rollout.drain to give answers more time"
                )
                return
            self._job.progress(f"draining {engine}: {running} running (at most {left:.0f} s more)")
            time.sleep(_LOOK_SECONDS)

    def _drained_for(self, service: str) -> float:
        """Returns the age of the oldest marker, so that several waits share one allowance."""
        stamps = filter(None, map(files.stamp, gate.markers(self._job.layout, service)))
        return max([0, *(time.time() - stamp[1] / 1e9 for stamp in stamps)])


class NodeDrain(contextlib.ExitStack):
    """Makes the engines of `node`, or all of them, refuse new requests until it is closed."""

    def __init__(self, layout: Layout, node: str | None = None, sink: Sink = discard) -> None:
        super().__init__()
        self._drains: dict[str, Drain] = {}
        with contextlib.ExitStack() as undo:
            for stored in StepFiles.all(layout):
                record = stored.read()
                if record.get("kind") == "serve" and node in (None, record["node"]):
                    engine = stored.name.partition(".")[2]
                    drain = Drain(stored.job(stored.recorded_request(), sink))
                    self._drains[engine] = undo.enter_context(drain)
                    drain.refuse(engine)
            self.push(undo.pop_all())

    def wait(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        for engine, drain in self._drains.items():
            drain.wait(engine, is_called_off)


_until_exit: list[NodeDrain] = []


def whole_node(layout: Layout, node: str | None, sink: Sink) -> None:
    """Drains the engines of `node`, or all of them. That lasts until this process ends."""
    _until_exit.append(drain := NodeDrain(layout, node, sink))
    drain.wait()
