"""The watchdog's files, which the engines' user cannot read. These paths are stored data."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import cast

from gpunode.common import files
from gpunode.common.node_key import Key
from gpunode.common.params.limits import counts_use
from gpunode.common.protocol import LimitsReport
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import Interval
from gpunode.common.step_errors import StepError
from gpunode.node.lasting import keeping
from gpunode.node.layout import Layout
from gpunode.node.limits.clock import Clock, Settings
from gpunode.node.limits.ledger import Ledger
from gpunode.node.system import locks

_COPY_SECONDS, _SAVE_SECONDS = 2, 600


class Folder:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.path = layout.root / "limits"
        self.code = self.path / "code.zip"
        self.script = self.path / "start.sh"
        self.lock = self.path / "lock"
        self.log = self.path / "log"  # without systemd
        self.settings = self.path / "settings.json"
        self.key = self.path / "key.json"
        self.new_key = self.path / "new-key.json"
        self.clock = self.path / "clock.json"
        self.parking = self.path / "parking"  # so that the next boot is known to be a resume
        self.ledger = Ledger(layout)

    def deliver(self, archive: bytes, key: Key) -> None:
        """Stores the watchdog's code and its key to the cloud.

        They come in a call of their own, so that no cloud's key is among a resource's inputs.
        """
        self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        with files.replacing(self.code, 0o600) as file:
            file.write(archive)
        files.write_json(self.new_key, key)

    def read_clock(self) -> Clock:
        return cast(Clock, files.read_json(self.clock))

    def read_settings(self) -> Settings:
        return cast(Settings, files.read_json(self.settings))

    def own_port(self) -> int | None:
        """Returns the port on which a running watchdog listens for the router."""
        is_running = os.access(self.settings, os.R_OK) and locks.is_held(self.lock)
        is_listening = is_running and self.read_clock().get("listens")
        return self.read_settings().get("router_port") if is_listening else None

    def intervals(self, told: list[Interval]) -> list[Interval]:
        """Stores the intervals that another witness tells, and returns all that the node knows."""
        unsaved, now = self.read_clock().get("unsaved", []), time.time()
        if told := spending.until(told, now):
            with contextlib.suppress(OSError):  # the caller keeps them too
                self.ledger.add(told)
        return spending.until([*self.ledger.read(), *unsaved, *told], now)

    def watches_use(self) -> bool:
        """Says whether `idle` is in force. After a failed `up` the stack file may say otherwise."""
        return counts_use(self.read_settings())

    def expect_parking(self) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep a node billing
            self.parking.touch()
        if unsaved := self.read_clock().get("unsaved"):
            with contextlib.suppress(OSError):
                self.ledger.add(unsaved)
        self.ledger.copy_soon().join(_COPY_SECONDS)  # the volume may outlive the machine
        saving = threading.Thread(target=self._save, daemon=True)  # a volume can hang
        saving.start()
        saving.join(_SAVE_SECONDS)
        os.sync()

    def _save(self) -> None:
        with contextlib.suppress(StepError):  # a full volume must not keep a node billing either
            keeping.save(self.layout)

    def report(self) -> LimitsReport:
        """Returns what `gpunode status` and `gpunode watch` show. It is empty without limits."""
        if not (clock := self.read_clock()):
            return {}
        shown: LimitsReport = {
            "left": clock["left"],
            "busy": clock["busy"],
            "failure": clock["failure"],
            "enforced_by": clock["enforced_by"],
            "then": clock["then"],
            "spent": clock.get("spent", ""),
            "is_parked": self.layout.parked_file.exists(),
        }
        if not locks.is_held(self.lock):
            return shown | {"left": {}, "failure": "its watchdog does not run; run pulumi up"}
        return shown
