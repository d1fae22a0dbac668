"""Works out from the hosts' facts how the router's node reaches the serving nodes."""

import contextlib
import ipaddress

from gpunode.common.facts import HostSummary
from gpunode.common.params.router import Replica
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import kinds
from gpunode.spec import machines
from gpunode.spec.addresses import in_url
from gpunode.state.login import Login

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def _addresses(*hosts: str | None) -> list[_Address]:
    """Returns those of the hosts that are addresses, and that another machine could use."""
    found = []
    for host in hosts:
        with contextlib.suppress(ValueError):
            found.append(ipaddress.ip_address(host or ""))
    return [address for address in found if not (address.is_loopback or address.is_link_local)]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"


def _own(facts: HostSummary) -> list[_Address]:
    private = facts.get("private")
    return _addresses(private["address"] if private else None, facts["inner"]["address"])


def _ssh_place(home: NodePlan, node: NodePlan, facts: HostSummary) -> tuple[str, int] | None:
    address, inner = facts["address"], facts["inner"]
    # A router on the operator's machine shares its loopback, but not its logins to jump hosts.
    shares_loopback = machines.kinds()[home.provider].ON_THIS_MACHINE
    if not inner["is_relayed"] and (shares_loopback or not _is_loopback(address)):
        return address, facts["ssh"]["port"]
    found = node.exposure.host_address or next(map(str, _own(facts)), None)
    return (found, inner["port"]) if found else None


def login(home: NodePlan, node: NodePlan, facts: HostSummary) -> dict[str, object] | None:
    """Returns the router's login to a node, without its key, or None if no address would do."""
    if node.scale and node.rental:  # each wake may move it, so the router asks its cloud
        where = f"{node.first_name}.invalid"
    elif place := _ssh_place(home, node, facts):
        where = f"{in_url(place[0])}:{place[1]}"
    else:
        return None
    address = f"{facts['inner']['tunnel_user']}@{where}"
    # As for a rented machine, its own key alone is offered.
    found = Login(address=address, host_key=facts["ssh"]["host_key"], is_rented=True)
    return found.model_dump(exclude_defaults=True)


def replicas(node: NodePlan, way_in: dict[str, object] | None, is_parked: bool) -> list[Replica]:
    """Describes the node's engines. Without `way_in`, they are on the router's own machine."""
    serving = [kinds.SERVE.params_of(step) for step in node.steps if kinds.SERVE.matches(step)]
    routes = {params["name"]: params["routes"] for params in serving}
    found = []
    for engine, endpoint in node.endpoints.items():
        replica: Replica = {
            "node": node.name,
            "engine": engine,
            "models": endpoint.models,
            "routes": routes[engine],
        }
        if is_parked:
            replica["parked"] = True
        elif way_in:
            replica["login"], replica["port"] = way_in, endpoint.port
        else:
            replica["url"] = f"http://127.0.0.1:{endpoint.port}"
        found.append(replica)
    return found


def sources(home: NodePlan, node: NodePlan, facts: HostSummary) -> tuple[list[str], bool]:
    """Returns the networks from which the router may come to a rented node, each of one address.

    `facts` are those of the router's host. The flag says whether one of them is likely to be the
    right one, which is not so for a host behind another's address.
    """
    if machines.kinds()[home.provider].IS_ON_LOOPBACK:
        return [], True  # it comes from the operator's address, which is admitted
    is_a_neighbour = home.provider == node.provider
    reached_at = None if facts["inner"]["is_relayed"] else facts["address"]
    found = _addresses(home.exposure.host_address, reached_at)
    found += [address for address in _own(facts) if is_a_neighbour or address.is_global]
    is_likely = any(is_a_neighbour or address.is_global for address in found)
    return sorted({str(ipaddress.ip_network(address)) for address in found}), is_likely
