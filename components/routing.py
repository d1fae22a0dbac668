"""Lets the router's node and the serving nodes learn of each other.

Nothing here depends on a Host. Each is awaited as far as it settles, and one that fails counts as
the state last had it, so that a dead node keeps no table from the router.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pulumi

from components.settled import settled
from dynamic_providers.host import Host
from gpunode.common.facts import HostSummary
from gpunode.common.params.pools import Pool
from gpunode.common.params.router import Replica
from gpunode.common.scaling.spending import Prices
from gpunode.plan.nodes import NodePlan
from gpunode.plan.router import members, reach

_Declared = tuple[Host, pulumi.Output[bool | None]]  # with whether no request may wake its engines


class NodeParts(NamedTuple):
    """Holds the outputs of a node's machine and steps that a pool's entry in the table needs."""

    instance: pulumi.Input[str]
    route: pulumi.Input[str]
    address: pulumi.Input[str]
    prices: pulumi.Input[Prices | None]
    pending: Mapping[str, pulumi.Output[bool | None]]  # by step


class Routing:
    def __init__(self, home: NodePlan, nodes: Sequence[NodePlan], fleet: pulumi.Resource) -> None:
        self._home_name, self._fleet = home.name, fleet
        self._plans = {node.name: node for node in nodes}
        loop = asyncio.get_event_loop()
        self._hosts: dict[str, asyncio.Future[_Declared | None]] = {
            node.name: loop.create_future() for node in nodes
        }
        self._parts: dict[str, asyncio.Future[NodeParts | None]] = {
            node.name: loop.create_future() for node in nodes
        }
        self._sources: dict[tuple[str, int], Awaitable[list[str]]] = {}

    @property
    def _home(self) -> NodePlan:
        return self._plans[self._home_name]

    async def _nodes(self) -> list[NodePlan]:
        """Returns the plans once each node has been declared, on whichever cloud it has got."""
        await asyncio.gather(*self._hosts.values())
        return list(self._plans.values())

    def add_plan(self, plan: NodePlan) -> None:
        self._plans[plan.name] = plan

    def leave_out(self, nodes: Iterable[str]) -> None:
        """Takes nodes that will not be declared, since no machine could be rented for them."""
        for node in nodes:
            if (old := self._plans[node].past) and old.rental:
                self._plans[node] = dataclasses.replace(self._plans[node], rental=old.rental)
            self._hosts[node].set_result(None)
            self._parts[node].set_result(None)

    def add_host(self, node: str, host: Host, is_parked: pulumi.Output[bool | None]) -> None:
        self._hosts[node].set_result((host, is_parked))

    def add_parts(self, node: str, parts: NodeParts) -> None:
        self._parts[node].set_result(parts)

    async def _facts(self, node: NodePlan) -> HostSummary | None:
        declared = await self._hosts[node.name]
        facts = await settled(declared[0].facts) if declared else None
        if facts is None and node.past:
            facts = node.past.facts
        return facts if facts and "inner" in facts else None

    async def _replicas_on(self, node: NodePlan) -> list[Replica]:
        declared = await self._hosts[node.name]
        is_parked = await settled(declared[1]) if declared else None
        if is_parked is None:
            is_parked = node.parking.is_wanted
        if is_parked or not node.is_routed:
            return reach.replicas(node, None, is_parked)
        if not (facts := await self._facts(node)):
            return []  # it has never passed its preflight
        if login := reach.login(self._home, node, facts):
            return reach.replicas(node, login, False)
        fix = "write the host's public_address or discovery.address"
        pulumi.warn(f"{node.name}: the router knows no address to reach it at; {fix}", self._fleet)
        return []

    async def replicas(self) -> list[Replica]:
        serving = (node for node in await self._nodes() if node.endpoints)
        return [replica for node in serving for replica in await self._replicas_on(node)]

    async def _pending(self, node: NodePlan, parts: NodeParts) -> list[str]:
        """Names what this `up` could not apply. Only a parked node's steps are waited for."""
        declared = await self._hosts[node.name]
        assert declared
        host = declared[0]
        is_parked = await settled(host.parked) if node.is_woken_on_demand else None
        if not is_parked:
            return []
        steps = [name for name, flag in parts.pending.items() if await settled(flag)]
        return [*(await settled(host.pending) or []), *steps]

    async def _known(self, node: NodePlan) -> members.Known:
        parts, facts = await self._parts[node.name], await self._facts(node)
        login = reach.login(self._home, node, facts) if facts and node.is_routed else None
        pending = await self._pending(node, parts) if parts else []
        if not node.rental:
            return members.Known(login, pending=pending)
        from gpunode.clouds.lifecycle import power

        instance: str | None = await settled(parts.instance) if parts else None
        route: str | None = await settled(parts.route) if parts else None
        address: str | None = await settled(parts.address) if parts else None
        prices: Prices | None = await settled(parts.prices) if parts else None
        if instance is None and (past := node.past):
            instance, route, address, prices = past.instance, past.route, past.address, past.prices
        if not instance:
            return members.Known(login, pending=pending)
        handle = power.handle_for(node.rental, instance, route or "", address or "")
        return members.Known(login, handle, prices, pending)

    async def pools(self) -> list[Pool]:
        nodes = await self._nodes()
        known = {node.name: await self._known(node) for node in nodes if node.router_port}
        return members.pools(nodes, known)

    @property
    def has_pools(self) -> bool:
        return any(node.router_port for node in self._plans.values())

    async def _find_sources(self, node: NodePlan) -> list[str]:
        if not (facts := await self._facts(self._home)):
            return []
        networks, is_likely = reach.sources(self._home, node, facts)
        if not is_likely:
            pulumi.warn(
                f"{node.group}: its firewall must admit the router, but the public address of "
                f"{self._home.name} is not known; have it in gpunode:allow_from",
                self._fleet,
            )
        return networks

    def sources(self, node: NodePlan) -> Awaitable[list[str]]:
        """Returns the networks from which a group's cloud must admit the router to SSH."""
        if (key := (node.group, node.entry)) not in self._sources:
            self._sources[key] = asyncio.ensure_future(self._find_sources(node))
        return self._sources[key]
