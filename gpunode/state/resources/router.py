"""The properties of the resource that keeps a stack's router settings in its state."""

from typing import NotRequired

from gpunode.common.params.pools import Scale
from gpunode.common.params.router import ClientLimits
from gpunode.state.resources.base import Inputs


class RouterProperties(Inputs):
    node: NotRequired[str | None]  # on which it runs; without one, the operator runs it
    local_port: int  # of its URL, where that is on loopback
    hold: float
    cors: list[str]
    clients: dict[str, ClientLimits]  # all of the stack file's, with or without limits
    scales: NotRequired[dict[str, Scale] | None]  # by group
