"""What Provisioning needs to know of a machine, and what a machine needs to know of its stack."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import pulumi

from components.routing import Routing
from gpunode.common.scaling.spending import Prices
from gpunode.state.resources.fleet import StoredDisk

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    id: pulumi.Input[str]  # when it changes, the host key is pinned anew and all steps run again
    login: Mapping[str, pulumi.Input[Any]] = field(repr=False)  # keys of gpunode.state.login.Login
    generation: pulumi.Input[int] = 0  # when it changes, all steps look at their work again
    opened: pulumi.Input[Any] = 0  # when it changes, a host that did not answer is tried again
    device: pulumi.Input[str] = ""  # of the volume for the models
    usd_per_hour: pulumi.Input[float] = 0
    parked: pulumi.Input[bool | None] = None  # by its cloud
    deleted_with: pulumi.Resource | None = None  # takes the machine along, so nothing is undone
    volume_gb: pulumi.Input[int] | None = None  # of a volume that can grow
    disks: Mapping[str, StoredDisk] = field(default_factory=dict)
    # These are for a machine of `gpunode.clouds`.
    instance: pulumi.Input[str] = ""  # the cloud's id
    route: pulumi.Input[str] = ""  # the cloud's name for its address
    may_move: bool = False  # whether that address may change whenever the machine starts
    prices: pulumi.Input[Prices | None] = None


@dataclass(frozen=True)
class FleetContext:
    token: pulumi.Output[str]  # a host or a machine that carries another is not this stack's
    private_key: pulumi.Output[str] = field(repr=False)
    allow_from: list[str]
    # The same token, once the price caps have been checked.
    cleared_token: pulumi.Output[str]
    obstacle: Callable[[str], pulumi.Input[str]]  # why a group could not rent now
    public_key: pulumi.Output[str]
    fleet: pulumi.Resource
    routing: Routing | None = None  # if a node runs the router
    _shared: dict[Hashable, object] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns what several nodes use, and makes it for the first that asks."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])
