"""Declares the resource that keeps the record of what a fleet's nodes have cost."""

import asyncio
from collections.abc import Mapping

import pulumi

from components.node import GpuNode
from components.settled import settled
from dynamic_providers._shared.past import past
from dynamic_providers.ledger import Ledger
from gpunode.state.resources.base import DYNAMIC


def declare(name: str, nodes: Mapping[str, GpuNode], fleet: pulumi.Resource) -> None:
    """A stack has none until it has a node that is rented or has limits."""
    plans = [node.plan for node in nodes.values()]
    is_needed = any(plan.rental or plan.parking.has_watchdog for plan in plans)
    if not is_needed and (f"{DYNAMIC}Ledger", name) not in past().resources:
        return

    async def is_changing() -> bool:
        """Waits for the machines without depending on them, so that a failed one stops nothing."""
        ids = [await settled(node.machine.id) for node in nodes.values() if node.plan.rental]
        return pulumi.runtime.is_dry_run() and None in ids

    names = {plan.first_name: plan.name for plan in plans}
    Ledger(name, names, asyncio.ensure_future(is_changing()), pulumi.ResourceOptions(parent=fleet))
