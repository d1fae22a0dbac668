"""A fleet's price: estimated in a preview, and held against the caps before anything is rented."""

import asyncio
from collections.abc import Mapping

import pulumi

from components.errors import plainly
from components.node import GpuNode
from components.settled import settled
from dynamic_providers.price import Price
from gpunode.models import fit
from gpunode.plan.fleet import FleetPlan


class Pricing:
    def __init__(self, plan: FleetPlan, token: pulumi.Output[str], fleet: pulumi.Resource) -> None:
        self._all_rentals = [node.rental for node in plan.nodes if node.rental]
        self._rentals = [rental for rental in self._all_rentals if rental.bills]
        self._nodes = plan.nodes
        self._keys = plan.cloud_keys
        self._fleet = fleet
        self._obstacles: dict[str, str] = {}
        self._estimates = asyncio.ensure_future(self._estimate(token))
        self.cleared_token = pulumi.Output.all(token, self._estimates).apply(
            lambda both: str(both[0])
        )

    async def _estimate(self, token: pulumi.Output[str]) -> dict[str, float]:
        if not self._all_rentals and not any(node.parking.has_watchdog for node in self._nodes):
            return {}
        from gpunode import clouds
        from gpunode.clouds.pricing.cost_summary import cost_summary
        from gpunode.clouds.pricing.forecast import forecast

        with plainly():
            result = await asyncio.to_thread(
                forecast,
                self._all_rentals,
                await settled(token),
                lambda provider, place: clouds.connect(provider, self._keys.get, place),
            )
        for warning in result.warnings:
            pulumi.warn(warning, self._fleet)
        for group, text in result.choices.items():
            pulumi.info(f"{group}: the cheapest machine that fits is {text}", self._fleet)
            demands = next(r.load.demands for r in self._rentals if r.group == group)
            if unsure := fit.unsure_choice(demands):
                pulumi.warn(f"{group}: {unsure}", self._fleet)
        if lines := await asyncio.to_thread(cost_summary, self._nodes, result):
            pulumi.info("\n".join(lines), self._fleet)
        self._obstacles = result.obstacles
        return result.prices

    def obstacle(self, group: str) -> pulumi.Output[str]:
        """Says why a group cannot rent now. A preview says nothing, as it may lack the keys."""
        return pulumi.Output.all(self._estimates).apply(
            lambda _: "" if pulumi.runtime.is_dry_run() else self._obstacles.get(group, "")
        )

    async def of(self, node: GpuNode) -> float | None:
        if node.plan.rental and not node.plan.rental.has_price:
            return None
        known: float | None = await settled(node.machine.usd_per_hour)
        if known is None and pulumi.runtime.is_dry_run():
            return (await self._estimates).get(node.plan.name)
        return known

    def announce(self, name: str, nodes: Mapping[str, GpuNode]) -> None:
        async def groups() -> dict[str, float]:
            sums: dict[str, float] = {}
            for rental in (rental for rental in self._rentals if rental.has_price):
                price = await self.of(nodes[rental.node]) or 0
                sums[rental.group] = round(sums.get(rental.group, 0) + price, 6)
            return sums

        async def unknown() -> list[str]:
            return [r.node for r in self._rentals if await self.of(nodes[r.node]) is None]

        if self._rentals:
            Price(name, groups(), unknown(), pulumi.ResourceOptions(parent=self._fleet))
