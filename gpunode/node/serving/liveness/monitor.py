"""The service that kills hung services. It starts nothing, so a parked node stays parked."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable

from gpunode.common import files
from gpunode.node import services
from gpunode.node.layout import Layout
from gpunode.node.logs import times
from gpunode.node.serving import gate
from gpunode.node.serving.liveness.watch import Patience, Probe, Watch, probe_file

PATIENCE = Patience(stopped=20, idle=120)
_PAUSE = 10


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, flush=True)


class Monitor:
    def __init__(
        self, manager: services.Manager, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._manager, self._clock = manager, clock
        self._watches: dict[str, Watch] = {}

    def tick(self) -> None:
        manager, former, self._watches = self._manager, self._watches, {}
        gate.open_abandoned(manager.layout)
        for name in [] if manager.layout.parked_file.exists() else manager.names():
            settings = files.read_json(probe_file(manager, name))
            if not settings or not (pid := manager.pid(name)):
                continue
            watch, probe = former.get(name), Probe(**settings)
            if not watch or (watch.pid, watch.probe) != (pid, probe):
                watch = Watch(manager, name, pid, probe, PATIENCE, self._clock)
            if reason := watch.look():
                _log(f"restarting {name}: {reason}")
                watch.kill()
            else:
                self._watches[name] = watch


def main() -> None:
    layout = Layout.from_json(json.loads(sys.argv[1]))
    gate.open_abandoned(layout)  # at once, since this may be the boot after a power cut
    times.record_in_the_background(layout)
    monitor = Monitor(services.manager(layout))
    while True:
        time.sleep(_PAUSE)
        monitor.tick()
