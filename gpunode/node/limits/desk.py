"""Decides on the routers' leases, and on their requests to park and resume the node."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable

from gpunode.common.scaling import leases, pauses
from gpunode.common.scaling.leases import Ask, Standing
from gpunode.common.step_errors import StepError
from gpunode.node.limits import parking, use
from gpunode.node.limits.clock import Settings
from gpunode.node.limits.folder import Folder
from gpunode.node.limits.leaving import Leaving
from gpunode.node.limits.meter import Meter

DRAINED_SECONDS = 180  # a rented node that still runs after that was not parked, and serves again
_RESERVED_SECONDS = 60  # for the router's call to the cloud, which no other router may cross
_LONGEST_LEASE = 3600


@dataclasses.dataclass
class _Parking:
    """One router's request to park the node."""

    holder: str
    leaving: Leaving
    granted: float = math.inf  # when the drain ended; from then on it cannot be called off


class Desk:
    def __init__(
        self, folder: Folder, settings: Settings, meter: Meter, log: Callable[[str], None]
    ) -> None:
        self._folder, self._layout, self._settings = folder, folder.layout, settings
        self._meter, self._log = meter, log
        self._lock = threading.Lock()  # for the fields below; never held while waiting
        self._switching = threading.Lock()  # held while a parking is carried out or undone
        self._leases: dict[str, float] = {}  # when each holder's runs out, as `time.monotonic()`
        self._was_leased = False  # since the watchdog's last look
        self._parking: _Parking | None = None
        self._is_leaving_by_itself = False

    def _holders(self) -> list[str]:
        now = time.monotonic()
        self._leases = {holder: end for holder, end in self._leases.items() if end > now}
        return list(self._leases)

    def _is_leaving(self) -> bool:
        return self._parking is not None or self._is_leaving_by_itself

    # The watchdog's side.

    def look(self) -> bool:
        """Says whether a lease has lived since the last look, and ends a drain that is overdue."""
        with self._lock:
            is_leased = bool(self._holders())
            was_leased, self._was_leased = self._was_leased, is_leased
            asked = self._parking
        is_overdue = asked and time.monotonic() > asked.granted + DRAINED_SECONDS
        if asked and is_overdue and self._settings["is_rented"]:
            self._log("the router has not parked it, so it serves again")
            self._end(asked)
        return is_leased or was_leased

    def may_leave(self, limit: str) -> bool:
        """Grants no more leases, unless one that has just come keeps `idle` from being reached."""
        with self._lock:
            if limit == "idle" and self._holders():
                return False
            self._is_leaving_by_itself = True
            return True

    def set_own_leaving(self, is_leaving: bool) -> None:
        with self._lock:
            self._is_leaving_by_itself = is_leaving

    # The routers' side.

    def answer(self, path: str, ask: Ask) -> Standing:
        intervals = self._meter.exchange(ask["intervals"])  # first, since they may spend a budget
        if not self._settings.get("is_scaled"):
            refusal = "" if path == leases.LEASE else "its group has no scale"
        else:
            act = {leases.LEASE: self._lease, leases.PARK: self._park, leases.RESUME: self._resume}
            refusal = act[path](ask)
        with self._lock:
            is_leaving = self._is_leaving()
        return {
            "refusal": refusal,
            "is_parked": parking.is_parked(self._layout),
            "is_leaving": is_leaving,
            "is_held": parking.is_held(self._layout),
            "intervals": intervals,
        }

    def _grant(self, ask: Ask) -> None:
        self._leases[ask["holder"]] = time.monotonic() + min(ask["seconds"], _LONGEST_LEASE)
        self._was_leased |= ask["seconds"] > 0

    def _lease(self, ask: Ask) -> str:
        with self._lock:
            if not self._is_leaving() or not ask["seconds"]:
                self._grant(ask)
        return ""

    def _end(self, asked: _Parking) -> None:
        asked.leaving.end()
        with self._lock:
            if self._parking is asked:
                self._parking = None

    def _park(self, ask: Ask) -> str:
        visitor = use.visitor(self._layout)
        with self._lock:
            self._leases.pop(ask["holder"], None)
            if self._parking:
                return "it is being parked already"
            if parking.is_parked(self._layout):
                return "it is parked already"
            if self._holders():
                return "another router holds a lease on it"
            if visitor:
                return f"it is in use by {visitor}"
            asked = self._parking = _Parking(ask["holder"], Leaving(self._layout, self._log))
        stays_drained = False
        try:
            asked.leaving.wait()
            refusal = self._carry_out(asked)
            stays_drained = self._settings["is_rented"] and not refusal
        finally:
            if not stays_drained:
                self._end(asked)
        return refusal

    def _carry_out(self, asked: _Parking) -> str:
        with self._switching:
            if visitor := use.visitor(self._layout):
                return f"it is in use by {visitor}"
            with self._lock:
                if self._parking is not asked:
                    return "a router has resumed it meanwhile"
                asked.granted = time.monotonic()
            self._log("a router parks it")
            if self._settings["is_rented"]:
                self._folder.expect_parking()
            else:
                parking.park(self._layout)
                self._end(asked)
        return ""

    def _resume(self, ask: Ask) -> str:
        if parking.is_held(self._layout):
            return pauses.BY_HAND
        if spent := self._meter.spent():
            return str(spent)
        reserved = min(_RESERVED_SECONDS, self._settings.get("idle", math.inf) / 2)
        with self._switching:
            with self._lock:
                asked = self._parking
                if self._is_leaving_by_itself:
                    return "it has reached a limit, and is parking itself"
                is_anothers = asked is not None and asked.holder != ask["holder"]
                if asked and is_anothers and 0 <= time.monotonic() - asked.granted < reserved:
                    return "another router is parking it"
                self._parking = None
                self._grant(ask)
            if asked:
                asked.leaving.end()
                with contextlib.suppress(OSError):
                    self._folder.parking.unlink(missing_ok=True)
            if parking.is_parked(self._layout):
                self._log("a router resumes it")
                try:
                    parking.start_services(self._layout)
                except (StepError, OSError) as error:
                    return f"its services did not start ({error})"
        return ""
