"""The `base` step, on which all others rest: users, folders, tunnel keys and port guards."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.host import Mirror
from gpunode.common.params.router import ClientLimits
from gpunode.common.params.step import Context, Secrets


class Guard(TypedDict, total=False):
    """Describes the firewall around the ports that an engine opens between its own processes."""

    optional: bool  # a host that cannot have it is accepted
    peers: list[str]  # late: the addresses of a cluster's other nodes
    port: int  # late: where a cluster's nodes meet


class Tunnel(TypedDict, total=False):
    ports: list[int]  # to which clients may forward; the watchdog's is for the router alone
    keys: dict[str, str]  # late: each client's public SSH key


class LocalAccess(TypedDict):
    """Says who on the node, beside root, may reach the engines directly."""

    agents: bool


class BaseParams(TypedDict, total=False):
    guard: Guard  # even an empty one asks for the firewall
    tunnel: Tunnel
    engines: LocalAccess  # set if the node has any engine
    router_clients: dict[str, ClientLimits]  # on the router's node: all that it admits
    mirror: Mirror  # only the proxy, so that the step runs again when that changes


class BaseContext(Context, total=False):
    tunnel_keys: dict[str, str]  # late: for a tunnel that has left the stack file but is still open


class BaseSecrets(Secrets, total=False):
    """`api_keys` has only those that the engines' proxies admit."""

    router_keys: dict[str, str]  # on the router's node: every client's, and `ROUTER_CLIENT`'s


class BaseMemory(TypedDict, total=False):
    guard: str  # a fingerprint of the rules as nftables lists them


class BaseResult(TypedDict, total=False):
    tunnel_user: str  # set if the clients' keys are in place
