"""The router's table, and the `router` step, which runs a router on a node with such a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from gpunode.common.params.pools import Pool
from gpunode.common.params.step import Secrets

# The router is one more client of each node. No name in a stack file starts like this one.
ROUTER_CLIENT = "_router"
STATUS_CLIENT = "_status"  # which may read what a router on the operator's machine is doing
TABLE_FORMAT = 1
REQUIREMENTS = "gpunode/router/requirements.txt"  # in the archive of the router's code
USAGE_FILE = "usage.sqlite"  # in the router's folder


def archive_name(code: str) -> str:
    """Returns the name under which a node asks for the code with this fingerprint."""
    return f"router-{code}.zip"


class ClientLimits(TypedDict, total=False):
    requests_per_minute: int
    concurrent: int
    tokens_per_day: int
    models: list[str]
    expires: float  # as `time.time()`


class Tls(TypedDict, total=False):
    """Holds PEM texts. Without `authority`, the system's authorities are trusted."""

    authority: str
    certificate: str
    key: str


class _ReplicaOptions(TypedDict, total=False):
    # Either `url`, or `login` and `port`, lead to the engine's proxy. A parked one needs neither.
    url: str  # without the final /v1
    tls: Tls
    login: Mapping[str, object]  # the fields of a `gpunode.state.login.Login`
    port: int
    routes: list[str]  # those of its proxy; without them any route is tried
    parked: bool
    # It has left the stack file. It gets requests while it answers, and none waits for it.
    leaving: bool


class Replica(_ReplicaOptions):
    """Describes one engine on one node."""

    node: str
    engine: str
    models: list[str]  # as planned; once the engine answers, its own list counts


class TableClient(TypedDict):
    key_sha256: str  # in hexadecimal
    limits: ClientLimits


class _TableOptions(TypedDict, total=False):
    pools: list[Pool]


class Table(_TableOptions):
    """Holds all that a router knows. On a node it is a file, and so a stored format."""

    format: int
    replicas: list[Replica]
    clients: dict[str, TableClient]  # `ROUTER_CLIENT` among them may read everyone's usage
    node_key: str  # the API key with which the router calls the nodes
    # If true, `node_key` serves only for probes. Each caller's own key goes on to the nodes.
    passes_keys_on: bool
    cors: list[str]
    hold: float  # in seconds


class _RouterOptions(TypedDict, total=False):
    pools: list[Pool]  # late; as in the table, but without private keys and clouds' credentials
    account_keys: list[str]  # the clouds whose key to the whole account may be put on the node


class RouterParams(_RouterOptions):
    port: int  # on loopback
    code: str  # a fingerprint of the router's code and dependencies
    hold: float
    cors: list[str]
    clients: dict[str, ClientLimits]
    replicas: list[Replica]  # late; their logins lack the private key


class RouterSecrets(Secrets, total=False):
    """`api_keys` has every client here, and `ROUTER_CLIENT`."""

    tunnel_key: str  # late: the private SSH key with which the router logs in to the nodes


class RouterMemory(TypedDict, total=False):
    table: str  # the checksum of the table's file
    files: dict[str, str]  # that of each other file that it wrote, by path
