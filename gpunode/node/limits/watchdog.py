"""The watchdog's process. It always counts, and parks or destroys the node if it has the means."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from pathlib import Path
from typing import cast

from gpunode.common import files
from gpunode.common.params.limits import counts_use, seconds_by_limit
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.layout import Layout
from gpunode.node.limits import clock, parking, self_stop, use
from gpunode.node.limits.desk import Desk
from gpunode.node.limits.folder import Folder
from gpunode.node.limits.leaving import Leaving
from gpunode.node.limits.meter import Meter, whole_budgets
from gpunode.node.limits.peers import Peers
from gpunode.node.limits.server import Server
from gpunode.node.limits.use import UNSEEN, Use
from gpunode.node.serving import gate
from gpunode.node.serving.liveness.watch import Probe, probe_file
from gpunode.node.system import locks

_LONGEST_PAUSE = 60  # between two calls to the cloud
_LONGEST_UP = 600  # for so long an `up` may go on after a budget is spent


def machine_uuid() -> str:
    try:
        return Path("/sys/class/dmi/id/product_uuid").read_text().strip().lower()
    except OSError:
        return ""


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not keep a node billing
        print(text, flush=True)


class Watchdog:
    def __init__(self, folder: Folder, settings: clock.Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._clock = folder.read_clock()
        self._use = Use(folder.layout)
        self._peers = Peers(peers) if (peers := settings.get("peers")) else None
        self._next_call, self._pause = 0.0, 1.0
        self._failure: str | None = None
        self._is_under_way_until = 0.0  # by a call that was, or may have been, accepted
        self._spent_since: float | None = None
        # Now, since an `up` replaces the zip from which its code would be imported later.
        self._manager = services.manager(folder.layout)
        self._meter = Meter(folder.ledger, settings, self._clock.get("unsaved", []))
        self._leaving: Leaving | None = None  # because a budget is spent
        self.desk = Desk(folder, settings, self._meter, _log)
        self._server: Server | None = None
        if port := settings.get("router_port"):
            self._server = Server(folder.layout, port, self.desk, _log)

    def tick(self) -> None:
        folder, settings, now = self._folder, self._settings, clock.Moment.now()
        before, is_parked = self._clock, parking.is_parked(folder.layout)
        asked, is_new_boot = files.stamp(folder.parking), before.get("boot") != now.boot
        is_woken = before.get("is_parked", False) and not is_parked
        counted = self._clock = clock.advanced(before, settings, now, bool(asked))
        counted["is_parked"] = is_parked
        if is_woken:
            counted["idle"] = -clock.STARTING_SECONDS
        busy = self._count_use()
        if is_parked:
            counted["uptime"] = counted["idle"] = 0
        self._meter.count(before, now, bool(asked), is_parked)
        left = clock.left(counted, settings)
        left |= self._budgets_left(before, now, has_started=is_new_boot or is_woken)
        reached = "" if is_parked else next((name for name in left if not left[name]), "")
        if not reached:
            self._failure, self._pause = None, 1.0
        self._save(left, busy)
        if asked and (is_new_boot or now.time - asked[1] / 1e9 > clock.LONGEST_REBOOT):
            folder.parking.unlink(missing_ok=True)
        is_due = bool(reached) and settings["enforced_by"] == "node"
        if not is_due:
            self.desk.set_own_leaving(self._leaving is not None)
        elif time.monotonic() >= self._next_call and self.desk.may_leave(reached):
            self._act(reached)
            is_under_way = time.monotonic() < self._is_under_way_until and settings["is_rented"]
            self.desk.set_own_leaving(is_under_way or self._leaving is not None)
            self._save(left, busy)

    def _count_use(self) -> str:
        """Brings the idle time up to date, and names what uses the node."""
        counted, is_scaled = self._clock, self._settings.get("is_scaled", False)
        is_leased, busy = self.desk.look(), self._use.look()
        if busy == UNSEEN and not counts_use(self._settings):  # the proxies then need not count
            busy = ""
        busy = busy or ("a router" if is_leased else "")
        if busy:
            counted["idle"] = 0
        others = self._peers.idle() if self._peers else math.inf
        if is_scaled and counted["idle"] < 0 and self._has_started():
            counted["idle"] = 0
        # A pool's worker cannot see the engine load, so its head's start counts as use.
        if self._peers and (busy or (is_scaled and counted["idle"] < 0)):
            self._peers.used = time.monotonic()
        counted["idle"] = min(counted["idle"], others)
        return busy

    def _has_started(self) -> bool:
        names = [name for name in self._manager.names() if name.startswith("engine.")]
        stored = [files.read_json(probe_file(self._manager, name)) for name in names]
        if not all(stored) or (self._peers and self._peers.silent):
            return False
        return all(Probe(**probe).is_answered() for probe in stored if probe["address"])

    def _budgets_left(
        self, before: clock.Clock, now: clock.Moment, has_started: bool
    ) -> dict[str, float]:
        """Returns the seconds until each budget ends the node, and drains it for a spent one."""
        counted, layout = self._clock, self._folder.layout
        left, spent = self._meter.left(), self._meter.spent()
        counted["spent"], counted["unsaved"] = str(spent or ""), self._meter.unsaved
        if not spent or counted["is_parked"]:
            counted["respite"], self._spent_since = 0, None
            if self._leaving:
                self._leaving.end()
                self._leaving = None
            return left
        if has_started:  # perhaps by an `up` that brings a larger budget, and has yet to log in
            counted["respite"] = self._meter.respite(spent.limit)
        else:
            counted["respite"] = max(before.get("respite", 0) - (now.age - before["age"]), 0)
        if self._spent_since is None:
            self._spent_since = now.age
        if self._settings["enforced_by"] == "node" and not self._leaving:
            self.desk.set_own_leaving(True)
            self._leaving = Leaving(layout, _log)
        spared = counted["respite"]
        if use.deployment(layout):
            spared = max(spared, self._spent_since + _LONGEST_UP - now.age)
        if self._leaving and self._leaving.is_drained():
            left[spent.limit] = 0  # the last seconds were only for running answers
        return {name: max(seconds, spared) for name, seconds in left.items()}

    def _save(self, left: dict[str, float], busy: str) -> None:
        silent = ", ".join(self._peers.silent) if self._peers else ""
        unheard = silent and f"it does not hear from {silent}, whose use does not count"
        if busy == UNSEEN:
            unheard = "it cannot see whether it is idle; run pulumi up"
        failure = self._failure or unheard or (self._server.failure if self._server else None)
        told: clock.Clock = {
            "enforced_by": self._settings["enforced_by"],
            "then": self._settings["then"],
        }
        told |= {"left": left, "busy": busy, "failure": failure}
        told["listens"] = bool(self._server and not self._server.failure)
        with contextlib.suppress(OSError):  # a full disk must not keep a node billing
            files.write_json(self._folder.clock, self._clock | told)

    def _expect_effect(self, seconds: float) -> None:
        self._is_under_way_until = max(self._is_under_way_until, time.monotonic() + seconds)

    def _stop_services(self, limit: str) -> None:
        with contextlib.ExitStack() as afterwards:
            if limit == "idle":  # a request may have come since the last look
                leaving = Leaving(self._folder.layout, _log)
                afterwards.callback(leaving.end)
                leaving.wait()
            parking.park(self._folder.layout)

    def _act(self, limit: str) -> None:
        """Parks or destroys the node.

        It is called again for as long as the node runs, since a cloud may accept a call and then
        not act on it.
        """
        then = self._settings["then"]
        _log(f"{limit} is reached: asking to {then}")  # the power may go before the call returns
        try:
            if self._settings["is_rented"]:
                self._folder.expect_parking()
                self_stop.call(self_stop.read_key(self._folder.key), "act")
            else:
                self._stop_services(limit)
        except Exception as error:
            if isinstance(error, self_stop.OutcomeUnknown) and not self._failure:
                self._expect_effect(_LONGEST_PAUSE)
            # A cloud that is already parking the node refuses to do it twice.
            if time.monotonic() > self._is_under_way_until:
                self._folder.parking.unlink(missing_ok=True)
            said = error if isinstance(error, StepError) else type(error).__name__
            self._failure = f"it could not {then} itself, and keeps trying: {said}"
            _log(self._failure)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._expect_effect(clock.LONGEST_REBOOT)
            self._failure = None
            self._pause = _LONGEST_PAUSE if self._settings["is_rented"] else 1
        self._next_call = time.monotonic() + self._pause


def main() -> None:
    """Runs the watchdog for ever. It ends with status 0 if it is not needed, or runs already."""
    settings = cast(clock.Settings, files.read_json(Path(sys.argv[1])))
    # A copy of the disk, as from a snapshot, must not end the machine that it was taken from.
    if not settings or settings["uuid"] not in ("", machine_uuid()):
        return
    folder = Folder(Layout.from_json(settings["layout"]))
    for _ in range(5):  # a report holds it for a moment
        if lock := locks.try_lock(folder.lock):
            break
        time.sleep(0.1)
    else:
        return
    with lock:
        gate.open_abandoned(folder.layout)  # it may have been drained for its parking
        watchdog = Watchdog(folder, settings)
        shortest = min([*seconds_by_limit(settings).values(), *whole_budgets(settings).values()])
        while True:
            watchdog.tick()
            time.sleep(min(max(shortest / 20, 0.2), 5))
