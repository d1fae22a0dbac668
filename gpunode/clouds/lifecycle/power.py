"""Looks at, starts and parks one machine that exists, with no more rights than that takes.

The router and `gpunode resume` use it. It never rents or deletes.
"""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from gpunode.clouds.base import Configured, Report
from gpunode.spec.providers.rented import Place
from gpunode.state.resources.machine import MachineProperties


class Handle(TypedDict):
    """Holds what finds a machine in its cloud. A router's table stores it."""

    provider: str
    place: Place
    instance: str
    route: str
    keeps_address: bool
    boot_seconds: float
    credentials: NotRequired[dict[str, str]]  # for a router on a node, in place of the operator's


class Sighting(NamedTuple):
    state: Literal["running", "changing", "parked", "gone"]
    status: str  # in the cloud's own words
    place: tuple[str, int] | None = None  # the host and the port of its SSH, while it runs


def handle_of(machine: MachineProperties) -> Handle:
    raise NotImplementedError


class Power:
    """Each method blocks, and raises a `GpunodeError` whose text a waiting client may see."""

    def __init__(self, handle: Handle, configured: Configured) -> None:
        raise NotImplementedError

    def look(self) -> Sighting:
        raise NotImplementedError

    def start(self, report: Report) -> Sighting:
        """Returns as soon as the machine runs and has an address. One that is parking finishes
        that first, and one that is starting is not asked again. If its GPU is taken, any queued
        start is cancelled, and `NoStock` is raised."""
        raise NotImplementedError

    def park(self, report: Report) -> None:
        raise NotImplementedError
