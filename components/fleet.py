"""All nodes of a stack, their keys, and the stack's outputs."""

import asyncio
import functools
import os
import time
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import pulumi

from components import choices
from components.access_outputs import access_outputs, router_url
from components.billing import ledger
from components.billing.pricing import Pricing
from components.cluster import Cluster
from components.errors import plainly
from components.keyring import Keyring
from components.machines import FleetContext
from components.models import with_model_facts
from components.node import GpuNode, NodeEntry, expect_applied
from components.renaming import refuse_targets
from components.routing import NodeParts, Routing
from components.settings import all_keys
from components.settled import settled
from dynamic_providers._pulumi import config
from dynamic_providers._shared.past import first_names, past
from dynamic_providers._shared.timeline import summary
from dynamic_providers.api_key import ApiKey
from dynamic_providers.disks import Disks
from dynamic_providers.identity import Identity
from dynamic_providers.router import Router
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.plan.environment import Environment
from gpunode.plan.fleet import FleetPlan, engines_by_node, new_steps_at_once, plan_fleet
from gpunode.plan.nodes import NodePlan
from gpunode.plan.router.placement import RouterPlan
from gpunode.spec.outputs import SCHEMA
from gpunode.spec.providers.rented import Place

if TYPE_CHECKING:
    from gpunode.clouds.base import Cloud


class EndpointEntry(TypedDict):
    """One engine of a group in the output `endpoints`. Only nodes that are ready have a URL.

    A pool's URLs are the router's, and stay while the router has its nodes parked.
    """

    url: pulumi.Input[str] | None
    urls: dict[str, pulumi.Input[str]]
    access: str
    models: list[str]


class Fleet(pulumi.ComponentResource):
    """Without `plan`, it follows the stack's `gpunode:` keys. `outputs` is ready to export."""

    def __init__(
        self, name: str, plan: FleetPlan | None = None, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        with plainly():
            plan = (plan or plan_from_config()).with_operator_ip(functools.cache(_operator))
        super().__init__("gpunode:index:Fleet", name, None, opts)
        plan = _continued(with_model_facts(plan, self))
        for warning in plan.warnings:
            pulumi.warn(warning, self)
        _mention_parallel_limit(plan)
        inside = pulumi.ResourceOptions(parent=self)
        refuse_targets(f"{name}/renames", plan, inside)
        identity = Identity(name, inside)
        api_keys = {
            client: ApiKey(f"{name}/{client}", client, inside).key for client in plan.clients
        }
        router_key = None
        if plan.router:
            Router(f"{name}/router", plan.router, inside)
            router_key = ApiKey(f"{name}/{ROUTER_CLIENT}", ROUTER_CLIENT, inside).key
        keyring = Keyring(name, plan, identity.private_key, api_keys, self, router_key)
        home = next((node for node in plan.nodes if node.runs_router), None)
        self._pricing = Pricing(plan, identity.token, self)
        fleet_context = FleetContext(
            identity.token,
            identity.private_key,
            plan.allow_from,
            self._pricing.cleared_token,
            self._pricing.obstacle,
            identity.public_key,
            self,
            Routing(home, plan.nodes, self) if home else None,
        )
        plans = {node.group: node.cluster for node in plan.nodes if node.cluster}
        clusters = {group: Cluster(cluster) for group, cluster in plans.items()}
        engines = engines_by_node(plan.nodes)
        self.nodes = {node.name: GpuNode(node, inside) for node in plan.nodes}

        def declare(chosen: NodePlan, context: FleetContext) -> None:
            node, routing = self.nodes[chosen.name], fleet_context.routing
            if routing:
                routing.add_plan(chosen)
            node.declare(chosen, context, clusters.get(chosen.group), keyring, engines)
            if routing:
                routing.add_parts(chosen.name, _parts(node))

        started = time.time()
        choices.declare_all(self.nodes, fleet_context, declare)
        self._pricing.announce(f"{name}/price", self.nodes)
        machines = [node.machine for node in self.nodes.values() if node.machine.disks]
        disks = {identity: disk for machine in machines for identity, disk in machine.disks.items()}
        staying = [node.first_name for node in plan.nodes if node.rental]
        gone = [node.first_name for node in plan.nodes if _has_lost_its_disk(node)]
        Disks(f"{name}/disks", disks, [settled(m.id) for m in machines], staying, gone, inside)
        ledger.declare(f"{name}/ledger", self.nodes, self)
        expect_applied(self.nodes.values())
        described = asyncio.ensure_future(self._describe_nodes())
        rented = [node.name for node in plan.nodes if node.rental]
        summary.tell_at_the_end(described, started, rented)
        self.outputs: dict[str, pulumi.Input[Any]] = {
            "schema": SCHEMA,
            "endpoints": pulumi.Output.from_input(self._endpoints(described, plan.router)),
            "nodes": pulumi.Output.all(described).apply(
                lambda one: pulumi.Output.from_input(one[0])
            ),
            "usd_per_hour": pulumi.Output.from_input(self._total()),
            "api_keys": pulumi.Output.secret(api_keys),
            "ssh_private_key": identity.private_key,
            **access_outputs(list(self.nodes.values()), keyring, plan.router),
        }
        self.register_outputs({})

    async def _describe_nodes(self) -> dict[str, NodeEntry]:
        return {
            name: await node.describe(await self._pricing.of(node) or 0)
            for name, node in self.nodes.items()
        }

    async def _total(self) -> float:
        return round(sum([await self._pricing.of(node) or 0 for node in self.nodes.values()]), 6)

    async def _endpoints(
        self, nodes: Awaitable[dict[str, NodeEntry]], router: RouterPlan | None
    ) -> dict[str, dict[str, EndpointEntry]]:
        groups: dict[str, dict[str, EndpointEntry]] = {}
        at_the_router = await router_url(list(self.nodes.values()), router)
        routers_access = self.nodes[router.node].plan.access if router and router.node else "tunnel"
        for name, described in (await nodes).items():
            plan = self.nodes[name].plan
            engines = groups.setdefault(plan.group, {})
            for engine, endpoint in plan.endpoints.items():
                empty: EndpointEntry = {
                    "url": None,
                    "urls": {},
                    "access": routers_access if plan.scale else plan.access,
                    "models": [],
                }
                entry = engines.setdefault(engine, empty)
                entry["models"] = list(dict.fromkeys([*entry["models"], *endpoint.models]))
                url = (
                    at_the_router if plan.scale else self.nodes[name].provisioning.reach.url(engine)
                )
                if described["status"] == "ready" and url is not None:
                    entry["urls"][name] = url
                    entry["url"] = next(iter(entry["urls"].values()))
        return groups


def _parts(node: GpuNode) -> NodeParts:
    pending = {name: step.pending for name, step in node.provisioning.steps.items()}
    machine = node.machine
    address = machine.login.get("address", "")
    return NodeParts(machine.instance, machine.route, address, machine.prices, pending)


def _has_lost_its_disk(node: NodePlan) -> bool:
    """Says whether a Choice rents for a node whose own disk has gone with its machine."""
    before = node.past and node.past.rental
    is_due = node.round and node.round.candidates and not node.round.is_moving
    return bool(is_due and before and not before.machine.LASTING_FOLDER)


def plan_from_config(
    overrides: Mapping[str, str] | None = None, with_router: bool = True
) -> FleetPlan:
    values = all_keys() | dict(overrides or {})
    file = Path(pulumi.get_root_directory() or ".", f"Pulumi.{pulumi.get_stack()}.yaml")
    environment = Environment(*first_names(), Path.cwd(), os.environ, past=past(), file=file)
    secret_keys = [key for key in values if config.is_secret(key)]
    return plan_fleet(values, secret_keys, environment, with_router)


@plainly()
def _continued(plan: FleetPlan) -> FleetPlan:
    """Holds the plan against what the clouds have: the nodes' machines, and their alternatives."""
    olds = plan.past.nodes.values()
    has_lists = any(n.alternatives for n in plan.nodes) or any(old.choice_claim for old in olds)
    if not (has_lists or any(old.rental for old in olds)):
        return plan
    from gpunode import clouds
    from gpunode.clouds.alternatives.selection import selected
    from gpunode.clouds.lifecycle.continuity import continued

    def connect(provider: str, place: Place) -> "Cloud":
        return clouds.connect(provider, plan.cloud_keys.get, place)

    return continued(selected(plan, connect) if has_lists else plan, connect)


def _operator() -> str:
    from gpunode.clouds import operator_address

    return operator_address.look_up()


def _mention_parallel_limit(plan: FleetPlan) -> None:
    wanted, allowed = new_steps_at_once(plan.nodes), config.parallel_limit()
    # Below that, the few that wait get their turn as soon as a short step has ended.
    if allowed and 2 * allowed <= wanted:
        pulumi.info(
            f"{wanted} steps could run at once, and Pulumi runs {allowed}; "
            f"add --parallel {wanted}, or set PULUMI_PARALLEL"
        )
