"""A stack's keys, certificates and WireGuard addresses. Each is made when something needs it."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import pulumi

from components.settled import settled_now
from dynamic_providers._shared.past import first_names
from dynamic_providers.addresses import Addresses
from gpunode.common import files
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.keys import derived_keys
from gpunode.keys.ssh_keys import KeyPair
from gpunode.plan import wireguard
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.nodes import NodePlan
from gpunode.state.resources.keys import CertificateKind

if TYPE_CHECKING:
    from dynamic_providers.authority import Authority
    from dynamic_providers.certificate import Certificate


def public(pair: pulumi.Output[KeyPair]) -> pulumi.Output[str]:
    return pulumi.Output.unsecret(pair.apply(lambda keys: keys.public))


class Keyring:
    def __init__(
        self,
        name: str,
        plan: FleetPlan,
        private_key: pulumi.Output[str],
        api_keys: Mapping[str, pulumi.Output[str]],
        parent: pulumi.Resource,
        router_key: pulumi.Output[str] | None = None,
    ) -> None:
        self._name, self._plan, self._private_key = name, plan, private_key
        self._inside = pulumi.ResourceOptions(parent=parent)
        self._first_names = {node.name: node.first_name for node in plan.nodes}
        self.api_keys = api_keys  # every client's
        self.unlimited_keys = {client: api_keys[client] for client in plan.node_clients}
        own = {ROUTER_CLIENT: router_key} if router_key is not None else {}
        self._routers_own = own
        self.router_keys = {**api_keys, **own}
        self.authority_certificate: pulumi.Input[str] = ""  # until one is needed

    def _derived(
        self, derive: Callable[[str, str], KeyPair], source: pulumi.Input[str]
    ) -> pulumi.Output[KeyPair]:
        return pulumi.Output.all(self._private_key, source).apply(lambda both: derive(*both))

    def clients_of(self, node: NodePlan) -> list[str]:
        """Names the clients that may connect to a node. One with limits reaches only the router."""
        return list(
            self.api_keys if node.has_a_router and not node.scale else self.at_engines(node)
        )

    def at_engines(self, node: NodePlan) -> dict[str, pulumi.Output[str]]:
        """Returns the keys of the clients that a node's engines admit. A pool's admit none."""
        return {} if node.scale else self.unlimited_keys

    def node_keys(self, node: NodePlan) -> dict[str, pulumi.Output[str]]:
        """Returns all keys that a node's proxies admit, which includes the router's."""
        return self.at_engines(node) | self._routers_own

    @functools.cached_property
    def tunnel_keys(self) -> dict[str, pulumi.Output[KeyPair]]:
        derive = derived_keys.tunnel
        return {client: self._derived(derive, key) for client, key in self.router_keys.items()}

    @functools.cached_property
    def wireguard_clients(self) -> dict[str, pulumi.Output[KeyPair]]:
        derive = derived_keys.wireguard_client
        return {client: self._derived(derive, key) for client, key in self.api_keys.items()}

    def wireguard_node(self, node: str) -> pulumi.Output[KeyPair]:
        return self._derived(derived_keys.wireguard_node, self._first_names[node])

    @functools.cached_property
    def addresses(self) -> dict[str, str]:
        nodes, salt = wireguard.nodes_of(self._plan.nodes), "/".join(first_names())
        # A renamed node keeps its address, which is stored under its first name.
        first = {f"node/{node.name}": f"node/{node.first_name}" for node in nodes}
        members = {n: first.get(n, n) for n in wireguard.members(nodes, self._plan.clients)}
        subnet, names = str(nodes[0].needs.subnet), sorted(members.values())
        stored = Addresses(f"{self._name}/addresses", subnet, names, salt, self._inside)
        # A preview of a change knows none. They are these, unless two names have ever met.
        found = settled_now(stored.addresses) or wireguard.allot(subnet, names, salt, {})
        return {name: found[stored_as] for name, stored_as in members.items()}

    @functools.cached_property
    def _authority(self) -> "Authority":
        from dynamic_providers.authority import Authority  # X.509 is slow to import

        made = Authority(f"{self._name}/authority", self._plan.authority, self._inside)
        self.authority_certificate = made.certificate
        return made

    def certificate(
        self,
        kind: CertificateKind,
        name: str,
        names: list[pulumi.Input[str]],
        holder: pulumi.Input[str],
        parent: pulumi.Resource | None,
    ) -> "Certificate":
        from dynamic_providers.certificate import Certificate

        options = pulumi.ResourceOptions(parent=parent)
        return Certificate(kind, name, self._authority, names, holder, options)

    @functools.cached_property
    def client_certificates(self) -> dict[str, "Certificate"]:
        if not any(node.exposure.mutual_tls and node.exposure.port for node in self._plan.nodes):
            return {}
        holders = {
            c: pulumi.Output.unsecret(k.apply(files.fingerprint)) for c, k in self.api_keys.items()
        }
        return {
            client: self.certificate("client", client, [client], holder, self._inside.parent)
            for client, holder in holders.items()
        }
