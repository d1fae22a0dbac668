"""The outputs that let clients in. A node that failed is left out, and spoils no other's part."""

from collections.abc import Iterable
from typing import Any

import pulumi

from components.keyring import Keyring
from components.node import GpuNode
from components.settled import settled
from gpunode.plan import prometheus, wireguard
from gpunode.plan.nodes import Exposure
from gpunode.plan.router.placement import RouterPlan
from gpunode.plan.steps import kinds
from gpunode.spec.addresses import in_url


async def _wireguard_files(
    nodes: Iterable[GpuNode], keyring: Keyring
) -> dict[str, pulumi.Output[str]]:
    peers: dict[str, list[wireguard.Peer]] = {}
    for node in nodes:
        name, reach = node.plan.name, node.provisioning.reach
        if not (step := next((s for s in node.plan.steps if kinds.WIREGUARD.matches(s)), None)):
            continue
        address: str | None = await settled(reach.public_address)
        pair = keyring.wireguard_node(name)
        if address and (key := await settled(pair.apply(lambda keys: keys.public))):
            endpoint = f"{in_url(address)}:{kinds.WIREGUARD.params_of(step)['port']}"
            peer = wireguard.Peer(name, key, keyring.addresses[f"node/{name}"], endpoint)
            for client in keyring.api_keys if node.plan.runs_router else keyring.unlimited_keys:
                peers.setdefault(client, []).append(peer)

    def file_of(client: str) -> pulumi.Output[str]:
        pair, address = keyring.wireguard_clients[client], keyring.addresses[f"client/{client}"]
        return pair.apply(lambda keys: wireguard.client_file(keys.private, address, peers[client]))

    return {client: file_of(client) for client in peers}


async def _router_origin(
    nodes: list[GpuNode], router: RouterPlan | None
) -> tuple[Exposure, str] | None:
    """Returns how the router is reached and where, unless it has no address yet."""
    if not router:
        return None
    home = next((node for node in nodes if node.plan.runs_router), None)
    if not home or (origin := home.provisioning.reach.origin) is None:
        return Exposure(), f"http://127.0.0.1:{router.local_port}"
    known = await settled(origin)
    return (home.plan.exposure, known) if known else None


async def router_url(nodes: list[GpuNode], router: RouterPlan | None) -> str | None:
    found = await _router_origin(nodes, router)
    return f"{found[1]}/v1" if found else None


async def _prometheus(nodes: list[GpuNode], keyring: Keyring, router: RouterPlan | None) -> str:
    origins = []
    for node in (node for node in nodes if node.plan.exposure.metrics):
        origin = node.provisioning.reach.origin
        tunnel = f"http://127.0.0.1:{node.plan.exposure.metrics_port}"
        if known := tunnel if origin is None else await settled(origin):
            origins.append((node.plan, known))
    routers, keys = await _router_origin(nodes, router), keyring.unlimited_keys
    if not (keys and (origins or routers)):
        return ""
    key = await settled(keys[prometheus.client_of(keys)])
    return prometheus.configuration(origins, key or "", routers)


def access_outputs(
    nodes: list[GpuNode], keyring: Keyring, router: RouterPlan | None
) -> dict[str, pulumi.Input[Any]]:
    certificates = {
        client: {"certificate": made.certificate, "key": made.key}
        for client, made in keyring.client_certificates.items()
    }
    return {
        "url": pulumi.Output.from_input(router_url(nodes, router)),
        "ca_certificate": keyring.authority_certificate,
        "client_certificates": pulumi.Output.secret(certificates),
        "wireguard_peers": pulumi.Output.secret(_wireguard_files(nodes, keyring)),
        "prometheus": pulumi.Output.secret(_prometheus(nodes, keyring, router)),
    }
