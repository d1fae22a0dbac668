"""A fleet's price: estimated in a preview, and held against the caps before anything is rented."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pulumi

from components.errors import plainly
from components.node import GpuNode
from components.settled import settled
from dynamic_providers._shared.resource import later
from dynamic_providers.price import Price
from gpunode.common.scaling.spending import Prices
from gpunode.models import fit
from gpunode.plan.fleet import FleetPlan
from gpunode.state.rental import Rental
from gpunode.state.resources.fleet import PriceContext

if TYPE_CHECKING:
    from gpunode.clouds.pricing.forecast import Forecast


async def _prices(node: GpuNode) -> Prices | None:
    return await settled(node.machine.prices)


def _billing(nodes: Mapping[str, GpuNode]) -> list[Rental]:
    rentals = (node.plan.rental for node in nodes.values())
    return [rental for rental in rentals if rental and rental.bills]


class Pricing:
    def __init__(self, plan: FleetPlan, token: pulumi.Output[str], fleet: pulumi.Resource) -> None:
        self._all_rentals = [node.rental for node in plan.nodes if node.rental]
        self._choices, self._surcharges = plan.choices, plan.surcharges
        self._nodes = plan.nodes
        self._keys = plan.cloud_keys
        self._fleet = fleet
        self._past = plan.past
        self._forecast: Forecast | None = None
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
        for group, said in self._choices.items():
            pulumi.info("\n".join(f"{group}: {line}" for line in said), self._fleet)
        for group, text in result.choices.items():
            pulumi.info(f"{group}: the cheapest machine that fits is {text}", self._fleet)
            demands = next(r.load.demands for r in self._all_rentals if r.group == group)
            if unsure := fit.unsure_choice(demands):
                pulumi.warn(f"{group}: {unsure}", self._fleet)
        if lines := await asyncio.to_thread(cost_summary, self._nodes, result):
            pulumi.info("\n".join(lines), self._fleet)
        self._forecast = result
        return result.prices

    def obstacle(self, group: str) -> pulumi.Output[str]:
        """Says why a group cannot rent now. A preview says nothing, as it may lack the keys."""

        def reason(_: object) -> str:
            if pulumi.runtime.is_dry_run() or not self._forecast:
                return ""
            return self._forecast.obstacles.get(group, "")

        return pulumi.Output.all(self._estimates).apply(reason)

    async def of(self, node: GpuNode) -> float | None:
        """Returns a node's price, which in a pool is that of running, whether it runs or not."""
        if node.plan.rental and not node.plan.rental.has_price:
            return None
        if node.plan.is_woken_on_demand and (prices := await _prices(node)):
            return round(prices["running"], 6)
        known: float | None = await settled(node.machine.usd_per_hour)
        if known is None and pulumi.runtime.is_dry_run():
            return (await self._estimates).get(node.plan.name)
        return known

    async def _parked_price(self, node: GpuNode) -> float:
        if prices := await _prices(node):
            return prices["parked"]
        await self._estimates
        return self._forecast.parked_prices.get(node.plan.name, 0) if self._forecast else 0

    async def _at_min(self, nodes: Mapping[str, GpuNode]) -> dict[str, float]:
        """Returns what each pool bills while only `scale.min` of its nodes run."""
        prices: dict[str, list[float]] = {}
        for node in (nodes[rental.node] for rental in _billing(nodes) if rental.has_price):
            if (scale := node.plan.scale) and node.plan.is_woken_on_demand:
                its = prices.setdefault(node.plan.group, [])
                runs = (0 if node.plan.cluster else len(its)) < scale["min"]
                its.append((await self.of(node) or 0) if runs else await self._parked_price(node))
        return {group: round(sum(its), 6) for group, its in prices.items()}

    async def _present(self) -> dict[str, float]:
        """Returns what the groups bill now whose nodes have stopped since the last `up`."""
        await self._estimates
        if not (forecast := self._forecast):
            return {}
        stopped, sums = set(), dict[str, float]()
        for node in (node for node in self._nodes if node.name in forecast.prices):
            is_gone = node.past and node.past.instance and node.name not in forecast.present
            if (is_gone or node.name in forecast.resumed) and not node.is_woken_on_demand:
                stopped.add(node.group)
            sums[node.group] = sums.get(node.group, 0) + forecast.present.get(node.name, 0)
        # The forecast has no price for a node that leaves.
        leaving = {p.group for name, p in self._past.nodes.items() if name not in forecast.prices}
        return {group: round(sums[group], 6) for group in stopped - leaving}

    def announce(self, name: str, nodes: Mapping[str, GpuNode]) -> None:
        rentals = _billing(nodes)

        async def groups() -> dict[str, float]:
            sums: dict[str, float] = {}
            for rental in (rental for rental in rentals if rental.has_price):
                price = await self.of(nodes[rental.node]) or 0
                sums[rental.group] = round(sums.get(rental.group, 0) + price, 6)
            return sums

        async def unknown() -> list[str]:
            return [r.node for r in rentals if await self.of(nodes[r.node]) is None]

        if rentals:
            context: PriceContext = {
                "unknown": later(unknown()),
                "at_min": later(self._at_min(nodes)),
                "present": later(self._present()),
            }
            if self._choices and pulumi.runtime.is_dry_run():  # an `up` knows what it has got
                context |= {"choices": self._choices, "surcharge": sum(self._surcharges.values())}
            Price(name, groups(), context, pulumi.ResourceOptions(parent=self._fleet))
