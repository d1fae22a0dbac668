"""Decides which ports a node opens, and to whom. Several kinds of step go by that."""

import contextlib
import dataclasses
import ipaddress
import re
from collections.abc import Callable
from typing import TypedDict

from gpunode.plan.drafts import GATEWAY, ROUTER, Draft
from gpunode.plan.environment import Environment
from gpunode.plan.nodes import Exposure, NodePlan
from gpunode.plan.renting import UNWRITTEN_UNDER_CI
from gpunode.spec.addresses import SELF
from gpunode.spec.agents import split_control_plane
from gpunode.spec.loading.problems import Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.stack import Stack
from gpunode.state.firewall import Rule, rule

USE_TUNNEL = "use access.mode: tunnel"
EXPORTER_PORT = 9100
_INSIDE_WIREGUARD, _WIREGUARD, _CHALLENGE = 8480, 51820, 80
_EVERYONE = "0.0.0.0/0"


def _sources(draft: Draft, stack: Stack) -> list[str]:
    return sorted(set(draft.group.access.allow_from or stack.allow_from))


def challengers(draft: Draft, stack: Stack) -> list[str]:
    """Returns who may reach port 80, where a public authority checks the node's domain."""
    access = draft.group.access
    if not (access.domain and draft.is_exposed):
        return []
    return access.challenge_from or [s for s in _sources(draft, stack) if s.endswith("/0")]


def domain_of(draft: Draft) -> str | None:
    domain = draft.group.access.domain
    return domain and domain.replace("{node}", re.sub(r"[._]", "-", draft.name.lower()))


def outer_port(draft: Draft) -> int:
    """Returns the port that clients connect to, under `https` or `wireguard`."""
    access = draft.group.access
    usual = _WIREGUARD if access.mode == "wireguard" else 443 if access.domain else 8443
    return access.port or usual


def gateway_port(draft: Draft) -> int | None:
    if not (draft.is_exposed and draft.has_gateway):
        return None
    return outer_port(draft) if draft.group.access.mode == "https" else _INSIDE_WIREGUARD


def gateway_ports(draft: Draft) -> list[int]:
    ports = [draft.proxy_port(GATEWAY), gateway_port(draft)] if draft.has_gateway else []
    return list(filter(None, ports))


def router_ports(draft: Draft) -> list[int]:
    return [draft.proxy_port(ROUTER)] if draft.runs_router else []


def _watchdog_ports(draft: Draft) -> list[int]:
    """Returns the watchdog's port, if a router reaches that through sshd."""
    port = draft.watchdog_port
    return [port] if port and not (draft.is_local or draft.runs_router) else []


def _written_ports(draft: Draft) -> list[str]:
    return draft.group.firewall.ports if draft.group.firewall else []


def _protocol(draft: Draft) -> str:
    return "tcp" if draft.group.access.mode == "https" else "udp"


def open_ports(draft: Draft) -> list[str]:
    """Returns all ports that are opened to the network, each as in `8000-8010/tcp`."""
    port, protocol = outer_port(draft), _protocol(draft)
    ours = [f"{port}-{port}/{protocol}"] if draft.is_exposed else []
    return sorted({*ours, *_written_ports(draft)})


def control_planes(draft: Draft) -> list[str]:
    written = (plane for agent in draft.group.agents.values() for plane in agent.control_planes)
    return sorted({split_control_plane(plane)[1] for plane in written})


def _needs_root(draft: Draft) -> dict[tuple[str, ...], tuple[str, str]]:
    """Returns, for each key that takes root and systemd, its feature and what to do without."""
    access, found = draft.group.access, dict[tuple[str, ...], tuple[str, str]]()
    if access.mode == "wireguard":
        found["access", "mode"] = ("WireGuard", USE_TUNNEL)
    elif access.domain:
        found["access", "domain"] = ("a public certificate", "remove access.domain")
    elif access.mode == "https" and outer_port(draft) < 1024:
        found["access", "port"] = (f"port {access.port}", "write an access.port of 1024 or more")
    if _written_ports(draft):
        found["firewall", "ports"] = ("the firewall", "remove firewall.ports")
    return found


def _refuse(draft: Draft, stack: Stack, environment: Environment, problems: Problems) -> None:
    group, access, machine = draft.group, draft.group.access, draft.group.machine
    if access.mode == "https" and not machine.HAS_OWN_KERNEL:
        text = f"is https, and on {machine.provider} only SSH is published; {USE_TUNNEL}"
        problems.add([*draft.path, "access", "mode"], text)
    elif not machine.HAS_OWN_KERNEL or draft.host.sudo is False:
        lacking = draft.name if machine.HAS_OWN_KERNEL else machine.provider
        for path, (what, fix) in _needs_root(draft).items():
            text = f"{what} needs root and systemd, which {lacking} lacks; {fix}"
            problems.add([*draft.path, *path], text)
    if access.domain and draft.is_exposed:
        path = ("groups", draft.group_name, "access")
        count = group.count or len(machine.nodes(draft.group_name, None))
        is_alone = count == 1 or (draft.cluster and len(draft.engines) == 1 and not group.metrics)
        if "{node}" not in access.domain and not is_alone:
            fix = f"write {{node}}.{access.domain}"
            problems.add([*path, "domain"], f"would name several nodes; {fix}")
        if not challengers(draft, stack):
            why = "the authority checks the domain on port 80, from addresses that it does not tell"
            problems.add([*path, "challenge_from"], f"is missing; {why}, so write {_EVERYONE}")
    is_written = access.allow_from or "allow_from" in stack.model_fields_set
    if open_ports(draft) and environment.is_ci and not is_written:
        problems.add(["allow_from"], UNWRITTEN_UNDER_CI)


class AccessNeeds(TypedDict):
    """Holds the fields of `HostRequirements` that follow from how a node is reached."""

    systemd_for: dict[str, str]
    tunnel_ports: list[int]
    subnet: str | None
    operator: bool
    inner_ssh: bool


def host_needs(
    draft: Draft, stack: Stack, environment: Environment, problems: Problems
) -> AccessNeeds:
    _refuse(draft, stack, environment, problems)
    access, is_rented = draft.group.access, isinstance(draft.group.machine, RentedMachine)
    admits_self = open_ports(draft) and SELF in _sources(draft, stack)
    return {
        "systemd_for": dict(_needs_root(draft).values()),
        "tunnel_ports": sorted({*tunnel_ports(draft), *_watchdog_ports(draft)}),
        "subnet": access.subnet if access.mode == "wireguard" else None,
        "operator": bool(admits_self and not is_rented) or SELF in control_planes(draft),
        "inner_ssh": draft.is_routed or draft.runs_router,
    }


def _networks(hosts: list[str]) -> list[str]:
    """Returns a network for each host that is written as an address, and skips the names."""
    found = []
    for host in hosts:
        with contextlib.suppress(ValueError):
            found.append(str(ipaddress.ip_network(host)))
    return found


def cloud_rules(draft: Draft, stack: Stack) -> list[Rule]:
    machine = draft.group.machine
    if not (isinstance(machine, RentedMachine) and machine.HAS_FIREWALL):
        return []
    rules = [rule("tcp", source, _CHALLENGE) for source in challengers(draft, stack)]
    for ports in open_ports(draft):
        first, last, protocol = re.split(r"[-/]", ports)
        for source in [*_sources(draft, stack), *_networks(control_planes(draft))]:
            rules.append(rule(protocol, source, int(first), int(last)))
    return rules


def with_operator(sources: list[str], operator: Callable[[], str]) -> list[str]:
    return sorted({operator() if source == SELF else source for source in sources})


def with_operator_ip(node: NodePlan, operator: Callable[[], str]) -> NodePlan:
    """Puts the operator's address in place of `self`, for a rented node's two firewalls.

    Any other host learns that address from the login.
    """
    if not (node.rental and node.rental.opened):
        return node
    opened = [
        (protocol, *with_operator([source], operator), first, last)
        for protocol, source, first, last in node.rental.opened
    ]
    sources = with_operator(node.exposure.sources, operator)
    return dataclasses.replace(
        node,
        rental=node.rental.model_copy(update={"opened": opened}),
        exposure=dataclasses.replace(node.exposure, sources=sources),
    )


def scraped(draft: Draft) -> dict[str, tuple[str, int]]:
    """Returns each source of metrics, with its path on the gateway and its own port."""
    if not draft.group.metrics:
        return {}
    found = {"": ("/_metrics/node", EXPORTER_PORT)}
    for engine in draft.engines:
        if engine.name in draft.served and engine.rules.metrics_arguments(engine.spec) is not None:
            port = draft.proxy_port(engine.name)
            found[engine.name] = (f"/_metrics/engines/{engine.name}", port)
    return found


def exposure(draft: Draft, stack: Stack) -> Exposure:
    return Exposure(
        sources=_sources(draft, stack) if open_ports(draft) else [],
        public_address=domain_of(draft) or draft.host.public_address,
        host_address=draft.host.public_address,
        port=gateway_port(draft),
        outer_port=(_protocol(draft), outer_port(draft)) if draft.is_exposed else None,
        has_domain=bool(draft.group.access.domain),
        mutual_tls=draft.group.access.mutual_tls,
        metrics={name: path for name, (path, _) in scraped(draft).items()},
        metrics_port=draft.ports.get((GATEWAY, "local_port")),
    )


def tunnel_ports(draft: Draft) -> list[int]:
    """Returns the ports to which SSH keys may forward: those of clients, or the router's alone."""
    routed = [*map(draft.proxy_port, draft.served)]
    routed += _watchdog_ports(draft) if draft.is_routed else []
    if draft.group.access.mode == "tunnel" and not draft.is_local:
        return sorted([*routed, *gateway_ports(draft), *router_ports(draft)])
    return sorted(routed) if draft.is_routed else []
