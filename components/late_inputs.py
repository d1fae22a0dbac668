"""Adds to a node's steps what the plan cannot know: keys, addresses, and what resources put out.

`gpunode.plan.steps.kinds` says which kind of step takes which of these inputs.
"""

import asyncio
import dataclasses
import functools
import ipaddress
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, cast

import pulumi

from components.cluster import Cluster
from components.errors import plainly
from components.keyring import Keyring, public
from components.machines import Machine
from components.node_access import NodeAccess
from components.routing import Routing
from dynamic_providers._shared.resource import later
from dynamic_providers.host import Host
from dynamic_providers.step import Step
from gpunode.common.params.agent import FilledTemplates
from gpunode.common.params.engine import EngineResult
from gpunode.common.params.firewall import Admission
from gpunode.common.params.limits import LimitsContext
from gpunode.common.params.models import ModelsResult
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.common.params.wireguard import WireGuardPeer
from gpunode.plan import wireguard
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import access, kinds
from gpunode.plan.steps.step import Late, StepPlan
from gpunode.spec.addresses import SELF
from gpunode.state import properties
from gpunode.state.resources.step import NodeContext

if TYPE_CHECKING:
    from dynamic_providers.certificate import Certificate
    from gpunode.plan.steps.agent_templates import EngineOnNode

T = TypeVar("T")


def _network(address: str) -> str:
    return str(ipaddress.ip_network(address))


@dataclass
class LateInputs:
    plan: NodePlan
    machine: Machine
    host: Host
    reach: NodeAccess
    api_keys: Mapping[str, pulumi.Input[str]]
    where: NodeContext  # says who parks the node
    steps: Mapping[str, Step]  # those that are declared so far
    keyring: Keyring | None
    cluster: Cluster | None
    routing: Routing | None
    parent: pulumi.Resource

    def complete(self, step: StepPlan) -> StepPlan:
        for late in kinds.named(step.kind).late:
            step = _SUPPLIERS[late](self, step)
        return step

    def _api_keys(self, step: StepPlan) -> StepPlan:
        keys = {client: later(key) for client, key in self.api_keys.items()}
        return dataclasses.replace(step, secrets=step.secrets | {"api_keys": keys})

    def _keys_at_the_router(self) -> dict[str, str]:
        return {client: later(key) for client, key in self.reach.keyring.router_keys.items()}

    def _router_keys(self, step: StepPlan) -> StepPlan:
        keyring = self.keyring
        has_more = keyring and keyring.clients_of(self.plan) != list(keyring.at_engines(self.plan))
        if not (self.plan.runs_router or has_more):
            return step
        secrets = kinds.BASE.secrets_of(step) | {"router_keys": self._keys_at_the_router()}
        return kinds.BASE.edited(step, secrets=secrets)

    def _router_table(self, step: StepPlan) -> StepPlan:
        from gpunode.remote import router_code

        assert self.routing
        params, secrets = kinds.ROUTER.params_of(step).copy(), kinds.ROUTER.secrets_of(step).copy()
        params["code"] = router_code.fingerprint()
        params["replicas"] = later(asyncio.ensure_future(self.routing.replicas()))
        if self.routing.has_pools:
            params["pools"] = later(asyncio.ensure_future(self.routing.pools()))
        own = self.reach.keyring.tunnel_keys[ROUTER_CLIENT]
        secrets["api_keys"] = self._keys_at_the_router()
        secrets["tunnel_key"] = later(own.apply(lambda keys: keys.private))
        return kinds.ROUTER.edited(step, params, secrets=secrets)

    def _device(self, step: StepPlan) -> StepPlan:
        params = kinds.VOLUME.params_of(step).copy()
        params["device"] = later(self.machine.device)
        if self.machine.volume_gb is not None:
            params["size_gb"] = later(self.machine.volume_gb)
        return kinds.VOLUME.edited(step, params)

    def _cloud(self, step: StepPlan) -> StepPlan:
        context = cast(LimitsContext, {**step.context, **self.where})
        return kinds.LIMITS.edited(step, context=context)

    def _local_port(self, step: StepPlan) -> StepPlan:
        if not (endpoint := self.plan.endpoints.get(kinds.SERVE.params_of(step)["name"])):
            return step  # a cluster's worker has none
        context = kinds.SERVE.context_of(step) | {"local_port": endpoint.local_port}
        return kinds.SERVE.edited(step, context=context)

    def _tunnel_keys(self, step: StepPlan) -> StepPlan:
        if not self.keyring:
            return step
        pairs, params = self.keyring.tunnel_keys, kinds.BASE.params_of(step)
        clients = {name: later(public(pairs[name])) for name in self.keyring.clients_of(self.plan)}
        keys = {ROUTER_CLIENT: later(public(pairs[ROUTER_CLIENT]))} if self.plan.is_routed else {}
        tunnel, context = params.get("tunnel"), kinds.BASE.context_of(step)
        if tunnel is not None and self.plan.access == "tunnel":
            keys |= clients
        else:  # a tunnel that is there from before stays open to them until the `up` has succeeded
            context = context | {"tunnel_keys": clients}
        if tunnel is not None:
            params = params | {"tunnel": tunnel | {"keys": keys}}
        return kinds.BASE.edited(step, params, context=context)

    def _admitted(self) -> Admission:
        sources = written = self.plan.exposure.sources
        if SELF in written:

            def with_operator(ours: str) -> list[str]:
                return access.with_operator(written, lambda: _network(ours)) if ours else []

            sources = later(self.reach.fact("operator").apply(with_operator))
        peers = later(self.cluster.others(self.plan.name)) if self.cluster else None
        return {"sources": sources, "peers": peers}

    def _admission(self, step: StepPlan) -> StepPlan:
        inside = later(self.reach.address) if self.plan.access == "wireguard" else None
        params = kinds.FIREWALL.params_of(step)
        return kinds.FIREWALL.edited(
            step, {**params, **self._admitted(), "wireguard_address": inside}
        )

    def _wireguard_network(self, step: StepPlan) -> StepPlan:
        keyring = self.reach.keyring
        peers: dict[str, WireGuardPeer] = {
            client: {"key": later(public(pair)), "address": keyring.addresses[f"client/{client}"]}
            for client, pair in keyring.wireguard_clients.items()
            if client in keyring.clients_of(self.plan)
        }
        own = keyring.wireguard_node(self.plan.name).apply(lambda keys: keys.private)
        params = kinds.WIREGUARD.params_of(step)
        return kinds.WIREGUARD.edited(
            step,
            params | {"address": later(self.reach.address), "mtu": wireguard.MTU, "peers": peers},
            secrets=kinds.WIREGUARD.secrets_of(step) | {"private_key": later(own)},
        )

    def _gateway_identity(self, step: StepPlan) -> StepPlan:
        plan, reach = self.plan, self.reach
        if reach.origin is None:
            return step
        params = kinds.GATEWAY.params_of(step) | {"origin": later(reach.origin)}
        if plan.access == "wireguard":
            params["address"], params["sources"] = later(reach.address), [str(plan.needs.subnet)]
            return kinds.GATEWAY.edited(step, params)
        params, secrets = {**params, **self._admitted()}, kinds.GATEWAY.secrets_of(step).copy()
        if plan.exposure.has_domain:
            params["points_at"] = later(reach.fact("address"))
        else:
            name = pulumi.Output.from_input(reach.address).apply(lambda a: a or "parked.invalid")
            own = reach.keyring.certificate("node", plan.name, [name], "", self.parent)
            params["certificate"], secrets["key"] = later(own.certificate), later(own.key)
        if plan.exposure.mutual_tls:
            from gpunode.keys.certificates import key_pin

            params["client_keys"] = {
                client: later(made.certificate.apply(key_pin))
                for client, made in reach.keyring.client_certificates.items()
                if client in reach.keyring.clients_of(plan)
            }
            params["authority"] = later(reach.keyring.authority_certificate)
        return kinds.GATEWAY.edited(step, params, secrets=secrets)

    @functools.cached_property
    def _agents_certificate(self) -> "Certificate":
        name = self.plan.name
        return self.reach.keyring.certificate("agent", name, [name], "", self.parent)

    def _engine_on_node(self, name: str) -> "EngineOnNode":
        installed = cast("pulumi.Output[EngineResult]", self.steps[f"engine.{name}"].result)
        fetched = cast("pulumi.Output[ModelsResult]", self.steps[f"models.{name}"].result)
        return {
            "url": later(self.reach.url(name)),
            "binary": later(installed.apply(lambda result: result.get("binary", ""))),
            "models_dir": later(fetched.apply(lambda result: result.get("folder", ""))),
        }

    def _filled(self, step: StepPlan) -> pulumi.Output[tuple[FilledTemplates, dict[str, str]]]:
        """Fills an agent's templates once the node and its engines are known."""
        from gpunode.plan.steps import agent_templates

        agent = self.plan.agents[kinds.AGENT.params_of(step)["name"]]

        @plainly()
        def fill(known: Mapping[str, object]) -> tuple[FilledTemplates, dict[str, str]]:
            secrets = kinds.AGENT.secrets_of(step)["env"]
            learned = agent_templates.Learned(**properties.unpack(known), secrets=secrets)
            if not (learned.facts and all(all(e.values()) for e in learned.engines.values())):
                return {}, {}  # the node is parked, and that part of it was never set up
            return agent_templates.filled(agent, learned)

        return pulumi.Output.all(
            facts=self.host.facts,
            root=self.host.connection.apply(lambda c: c["layout"]["root"] if c else ""),
            address=self.reach.address,
            engines={name: self._engine_on_node(name) for name in self.plan.endpoints},
            api_keys=self.keyring.at_engines(self.plan) if self.keyring else {},
        ).apply(fill)

    def _agent_settings(self, step: StepPlan) -> StepPlan:
        params, secrets = kinds.AGENT.params_of(step).copy(), kinds.AGENT.secrets_of(step).copy()
        agent, filled = self.plan.agents[params["name"]], self._filled(step)

        def shown(part: Callable[[FilledTemplates], T | None]) -> T:
            value = filled.apply(lambda both: properties.pack(part(both[0])))
            return cast(T, pulumi.Output.unsecret(value))

        params["arguments"] = shown(lambda templates: templates.get("arguments"))
        params["env"] = shown(lambda templates: templates.get("env"))
        params["files"] = shown(lambda templates: templates.get("files"))
        params["join_urls"] = shown(lambda templates: templates.get("join_urls"))
        params["node"], params["authority"] = self.plan.name, agent.trust or None
        secrets["files"] = later(filled.apply(lambda both: properties.pack(both[1])))
        if agent.spec.certificate:
            own = self._agents_certificate
            params["certificate"], secrets["key"] = later(own.certificate), later(own.key)
            ours = self.reach.keyring.authority_certificate
            params["authority"] = later(pulumi.Output.concat(ours, agent.trust))
        return kinds.AGENT.edited(step, params, secrets=secrets)

    def _cluster_guard(self, step: StepPlan) -> StepPlan:
        if not self.cluster:
            return step
        guard = self.cluster.guard(self.plan.name)
        return kinds.BASE.edited(step, kinds.BASE.params_of(step) | {"guard": guard})

    def _cluster_watchdogs(self, step: StepPlan) -> StepPlan:
        if not self.cluster:
            return step
        peers = self.cluster.watchdogs(self.plan.name)
        return kinds.LIMITS.edited(step, kinds.LIMITS.params_of(step) | {"peers": peers})

    def _cluster_rank(self, step: StepPlan) -> StepPlan:
        if not (self.cluster and self.cluster.spans(step)):
            return step
        rank = later(self.cluster.rank(self.plan.name))
        return kinds.SERVE.edited(step, kinds.SERVE.params_of(step) | {"cluster": rank})


_SUPPLIERS: Mapping[Late, Callable[[LateInputs, StepPlan], StepPlan]] = {
    Late.API_KEYS: LateInputs._api_keys,
    Late.ROUTER_KEYS: LateInputs._router_keys,
    Late.ROUTER_TABLE: LateInputs._router_table,
    Late.COMMITS: lambda inputs, step: step,  # `FleetPlan.with_model_facts` has added them
    Late.DEVICE: LateInputs._device,
    Late.CLOUD: LateInputs._cloud,
    Late.LOCAL_PORT: LateInputs._local_port,
    Late.TUNNEL_KEYS: LateInputs._tunnel_keys,
    Late.ADMISSION: LateInputs._admission,
    Late.WIREGUARD_NETWORK: LateInputs._wireguard_network,
    Late.GATEWAY_IDENTITY: LateInputs._gateway_identity,
    Late.AGENT_SETTINGS: LateInputs._agent_settings,
    Late.CLUSTER_GUARD: LateInputs._cluster_guard,
    Late.CLUSTER_WATCHDOGS: LateInputs._cluster_watchdogs,
    Late.CLUSTER_RANK: LateInputs._cluster_rank,
}
