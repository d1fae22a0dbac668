"""Looks at, starts and parks one machine that exists, with no more rights than that takes.

The router and `gpunode resume` use it. It never rents or deletes.
"""

import contextlib
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Literal, NamedTuple, NotRequired, TypedDict

from gpunode import clouds
from gpunode.clouds.base import Configured, Instance, Report
from gpunode.clouds.capabilities import SupportsParking
from gpunode.clouds.errors import BadKey
from gpunode.clouds.lifecycle import parking
from gpunode.clouds.lifecycle.starting import Start
from gpunode.common.node_key import RouterKey
from gpunode.spec.providers.rented import Place
from gpunode.state.rental import Rental
from gpunode.state.resources.machine import MachineProperties, rental_of

_turns: dict[tuple[str, str], threading.Lock] = {}  # by provider and machine


class Handle(TypedDict):
    """Holds what finds a machine in its cloud. A router's table stores it."""

    provider: str
    place: Place
    instance: str
    route: str
    keeps_address: bool
    boot_seconds: float
    address: NotRequired[str]  # host:port, where that lasts and the cloud's client cannot tell it
    account: NotRequired[str]  # in which the machine is, so that another's key is refused
    credentials: NotRequired[RouterKey]  # for a router on a node, in place of the operator's


class Sighting(NamedTuple):
    """A machine is also `changing` while it is off or broken without being parked."""

    state: Literal["running", "changing", "parked", "gone"]
    status: str  # in the cloud's own words
    place: tuple[str, int] | None = None  # the host and the port of its SSH, while it runs


def handle_for(rental: Rental, instance: str, route: str, address: str = "") -> Handle:
    """`address` is the machine's login. It is kept only where no park or wake changes it."""
    handle: Handle = {
        "provider": rental.provider,
        "place": rental.place,
        "instance": instance,
        "route": route,
        "keeps_address": rental.parking.keeps_address,
        "boot_seconds": rental.boot_seconds,
    }
    if rental.machine.HAS_LASTING_ADDRESS:
        handle["address"] = address.rpartition("@")[2]
    return handle


def handle_of(machine: MachineProperties) -> Handle:
    handle = handle_for(
        rental_of(machine), machine["instance"], machine["route"], machine["address"]
    )
    handle["account"] = machine["account"]
    return handle


class Power:
    """Each method blocks, and raises a `GpunodeError` whose text a waiting client may see."""

    def __init__(self, handle: Handle, configured: Configured) -> None:
        self._handle, self._key = handle, handle.get("credentials")
        if self._key:
            self._cloud = clouds.connect_as_router(handle["provider"], self._key)
        else:
            found = clouds.connect(handle["provider"], configured, handle["place"])
            self._cloud = SupportsParking.of(found)

    @contextlib.contextmanager
    def _naming_the_key(self) -> Iterator[None]:
        """A client's own advice is about the operator's credentials."""
        try:
            yield
        except BadKey:
            if not self._key:
                raise
            fix = "run pulumi up"
            if self._key["scope"] == "own" and self._cloud.SPEC.API_KEY:
                fix += f", if need be with {self._handle['provider']} in router.account_keys"
            raise BadKey(f"{self._cloud.TITLE} refuses the router's credential; {fix}") from None

    def _find(self, oldest: float = 0) -> Instance | None:
        if instance := self._cloud.glance(self._handle["instance"], oldest):
            return instance
        if not self._key:  # a router's own has been tried on this very machine
            self._cloud.expect_account(self._handle.get("account", ""))
        return None

    def _address(self, instance: Instance, takes_any: bool = True) -> str | None:
        """Where a cloud has slow routes, they and the others lead to the same SSH."""
        address = self._handle.get("address") or instance.addresses.get(self._handle["route"])
        if not address and takes_any and self._cloud.LAST_RESORTS:
            return next(iter(instance.addresses.values()), None)
        return address

    def _sighting(self, instance: Instance | None) -> Sighting:
        if not instance:
            return Sighting("gone", "gone")
        if instance.state == "running" and (address := self._address(instance)):
            parts = urllib.parse.urlsplit(f"//{address}")
            return Sighting("running", instance.status, (str(parts.hostname), parts.port or 22))
        return Sighting("parked" if instance.is_parked else "changing", instance.status)

    def look(self) -> Sighting:
        with self._naming_the_key():
            return self._sighting(self._find())

    def start(self, report: Report) -> Sighting:
        """Returns as soon as the machine runs and has an address. One that is parking finishes
        that first, and one that is starting is not asked again. If its GPU is taken, any queued
        start is cancelled, and `NoStock` is raised. One that is gone raises `Gone`."""
        handle = self._handle
        start = Start(self._cloud, self._find, self._address, lambda: self.park(report), report)
        turn = _turns.setdefault((handle["provider"], handle["instance"]), threading.Lock())
        with turn, self._naming_the_key():
            return self._sighting(start.run(handle["route"], handle["boot_seconds"]))

    def park(self, report: Report) -> None:
        handle = self._handle
        with self._naming_the_key():
            parking.park(
                self._cloud, handle["instance"], handle["keeps_address"], report, self._find
            )
