"""Reads a stack's nodes and keys from its state, which a failed `up` also keeps current."""

import datetime
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypedDict, TypeVar, cast

from gpunode.common.errors import GpunodeError, suggestion
from gpunode.common.params.gateway import GatewayParams
from gpunode.common.params.router import ROUTER_CLIENT, ClientLimits
from gpunode.common.scaling import spending
from gpunode.control.project import ExportedResource, Project
from gpunode.plan.drafts import natural_order
from gpunode.plan.steps import kinds
from gpunode.state import properties
from gpunode.state.login import Connection
from gpunode.state.parking import Phase, Policy
from gpunode.state.resources.base import DYNAMIC, NODE, Dump
from gpunode.state.resources.choice import (
    ChoiceClaimProperties,
    ChoiceProperties,
    as_claim,
    loose_claims,
)
from gpunode.state.resources.fleet import NodeOutputs
from gpunode.state.resources.host import HostProperties
from gpunode.state.resources.keys import (
    ApiKeyProperties,
    AuthorityProperties,
    CertificateProperties,
    IdentityProperties,
)
from gpunode.state.resources.machine import (
    ClaimProperties,
    FirewallProperties,
    MachineInputs,
    MachineProperties,
    rental_of,
)
from gpunode.state.resources.router import RouterProperties
from gpunode.state.resources.step import StepProperties, is_pending, workers_of

_SECRET_MARK = "4dabf18193072939515e22adb298388d"  # Pulumi's key for a special value


class PublishedEndpoint(TypedDict, total=False):
    urls: dict[str, str]  # by node


class _StackOutputs(TypedDict, total=False):
    """Holds the outputs that are read here. A failed `up` leaves them as they were."""

    endpoints: dict[str, dict[str, PublishedEndpoint]]  # by group, and then by engine
    url: str | None  # the router's
    wireguard_peers: dict[str, str]


def _revealed(value: object) -> object:
    """Replaces each secret of an export that shows them by its plain value."""
    if isinstance(value, list):
        return [_revealed(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    if _SECRET_MARK in value:
        return _revealed(json.loads(value["plaintext"]) if "plaintext" in value else value["value"])
    return {key: _revealed(inner) for key, inner in value.items()}


@dataclass
class Node:
    """Holds what the state has of one node. A part is None until an `up` has made it."""

    name: str
    urn: str
    group: str = ""
    first_name: str = ""  # before any rename of its group
    planned: list[str] = field(default_factory=list)  # its steps, as of the last `up`
    planned_ports: dict[str, int] = field(default_factory=dict)  # of its tunnels, by engine
    metrics_port: int | None = None
    parking: Policy = field(default_factory=Policy)
    claim: ClaimProperties | None = None  # only a rented node has these two
    machine: MachineProperties | None = field(default=None, repr=False)
    # After an `up` that was cut short while it chose: each cloud that may have its machine.
    loose_claims: list[ClaimProperties] = field(default_factory=list, repr=False)
    choice_claim: ChoiceClaimProperties | None = field(default=None, repr=False)
    choice: ChoiceProperties | None = field(default=None, repr=False)
    choice_round: int = 0  # of its Claim and its Machine
    host: HostProperties | None = field(default=None, repr=False)  # after its preflight
    login: Connection | None = field(default=None, repr=False)  # the host's
    phase: Phase = Phase.RUNNING  # as of the last `up` or `refresh`, unless `present` has looked
    is_gone: bool = False  # only `present` finds that out; it then counts as parked
    allow_from: list[str] = field(default_factory=list)  # whom its cloud's firewall admits to SSH
    steps: dict[str, StepProperties] = field(default_factory=dict, repr=False)  # that succeeded
    changed: float = 0  # when an `up` last changed its machine or its limits, as `time.time()`
    created: float = 0  # when its host joined the stack

    @property
    def pending(self) -> list[str]:
        """Names the steps that the last `up` planned, and that have not run as planned."""
        waiting = [n for n in self.planned if n not in self.steps or is_pending(self.steps[n])]
        return [*waiting, *((self.host and self.host.get("pending")) or ())]

    @property
    def prices(self) -> spending.Prices:
        return (self.machine and self.machine.get("prices")) or spending.FREE

    @property
    def is_pooled(self) -> bool:
        """Says whether a router parks and wakes it. It then admits nobody else."""
        return self.parking.is_scaled

    @property
    def parked_text(self) -> str:
        """Tells the user that the node is parked, and how to wake it."""
        if self.parking.is_wanted:
            return f"{self.name} is parked; write state: running, and run pulumi up"
        if self.is_gone:
            return f"{self.name} has no machine any longer; run gpunode resume to rent another"
        also = ", or send the router a request" if self.is_pooled else ""
        return f"{self.name} is parked; run gpunode resume{also}"

    @property
    def connection(self) -> Connection:
        """Returns `login`, for a caller that cannot do without it."""
        if not self.login:
            raise GpunodeError(f"{self.name} has not passed its preflight; run gpunode doctor")
        return self.login

    @property
    def instance(self) -> str | None:
        """Returns the cloud's id of its machine."""
        return self.machine["instance"] if self.machine else None

    @property
    def generation(self) -> int:
        """Says how often an `up` has resumed its machine."""
        return self.machine["generation"] if self.machine else 0

    @property
    def base_step(self) -> StepProperties | None:
        return next(filter(kinds.BASE.matches, self.steps.values()), None)

    @property
    def limits_step(self) -> StepProperties | None:
        return next(filter(kinds.LIMITS.matches, self.steps.values()), None)

    @property
    def gateway(self) -> GatewayParams | None:
        step = next(filter(kinds.GATEWAY.matches, self.steps.values()), None)
        return kinds.GATEWAY.params_of(step) if step else None

    @property
    def router_step(self) -> StepProperties | None:
        return next(filter(kinds.ROUTER.matches, self.steps.values()), None)

    def admits(self, client: str) -> bool:
        """Says whether one of its proxies takes the client's key. The base step revokes first."""

        def has_it(step: StepProperties | None) -> bool:
            return bool(step and client in step["secrets"].get("api_keys", {}))

        return has_it(self.base_step) and any(map(has_it, self.serve_steps.values()))

    @property
    def serve_steps(self) -> dict[str, StepProperties]:
        """Returns the steps that serve, by engine."""
        serving = filter(kinds.SERVE.matches, self.steps.values())
        return {kinds.SERVE.params_of(step)["name"]: step for step in serving}


def _add_rented(node: Node, kind: str, inputs: MachineInputs, outputs: MachineProperties) -> None:
    choice_round = inputs["context"]["rental"].get("choice_round", 0)
    if choice_round < node.choice_round:
        return  # an `up` has moved the node, and failed before it deleted this
    node.choice_round = choice_round
    if kind == "Claim":
        node.claim = cast(ClaimProperties, outputs)
    else:
        node.machine, node.phase = outputs, Phase.of(outputs)
        node.allow_from = inputs["context"].get("allow_from", [])


def _add_loose_claims(node: Node) -> None:
    if not (stored := node.choice_claim):
        return
    loose = loose_claims(stored, node.choice, node.choice_round)
    node.loose_claims = [as_claim(cloud, stored) for cloud in loose]
    if node.loose_claims and not node.claim:  # so the node itself was never declared
        node.claim = node.loose_claims[0]
        rental = rental_of(node.claim)
        node.group, node.first_name = rental.group, rental.first_name
        node.parking = rental.parking.policy


class _InGroup(Protocol):
    @property
    def group(self) -> str: ...


T = TypeVar("T", bound=_InGroup)


def select(nodes: Mapping[str, T], names: Sequence[str]) -> list[T]:
    """Returns the nodes that `names` name, themselves or by their group. No name means all."""
    known = [*nodes, *(node.group for node in nodes.values())]
    for name in names:
        if name not in known:
            raise GpunodeError(f"there is no node or group {name}; {suggestion(name, known)}")
    return [node for name, node in nodes.items() if not names or {name, node.group} & {*names}]


class State:
    """Holds one reading of a stack's state, with its secrets. Make another to see later changes."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.name = self.token = self.private_key = self.authority = ""
        self.certificates: dict[str, CertificateProperties] = {}  # these three are by client
        self.wireguard_files: dict[str, str] = {}
        self.api_keys: dict[str, str] = {}
        self.router: RouterProperties | None = None
        self.router_key = ""  # with which it calls the nodes; it is no client's
        self.nodes: dict[str, Node] = {}
        self.published_url = ""
        self.ledger = ""  # the record of what the nodes have cost, as its resource stores it
        self.published: dict[str, dict[str, PublishedEndpoint]] = {}  # by the last good `up`
        self._owners: dict[str, Node] = {}  # of each resource within a node, by its URN
        for resource in project.resources():  # a parent comes before its children
            if not resource.get("delete", False):
                self._take(resource)
        self.nodes = {name: self.nodes[name] for name in sorted(self.nodes, key=natural_order)}
        for node in self.nodes.values():
            _add_loose_claims(node)
        self.router_key = self.api_keys.pop(ROUTER_CLIENT, "")
        if not self._has_working_router():
            self.router = None
        self._drop_revoked_keys()

    def _take(self, resource: ExportedResource) -> None:
        name, kind = resource["urn"].rpartition("::")[2], resource["type"].removeprefix(DYNAMIC)
        values = properties.unpack(_revealed(resource.get("outputs", {})))
        owner, _, part = name.partition("/")
        # During a rename, and after one that was cut short, only the parent has the new name.
        node = self._owners.get(resource.get("parent", "")) or self.nodes.get(owner)
        if kind == "pulumi:pulumi:Stack":
            outputs = cast(_StackOutputs, values)
            self.name = resource["urn"].split("::")[0].rpartition(":")[2]
            self.published = outputs.get("endpoints", {})
            self.published_url = outputs.get("url") or ""
            self.wireguard_files = outputs.get("wireguard_peers", {})
        elif kind == "Identity":
            identity = cast(IdentityProperties, values)
            self.token, self.private_key = identity["token"], identity["private_key"]
        elif kind == "Authority":
            self.authority = cast(AuthorityProperties, values)["certificate"]
        elif kind == "Certificate":
            certificate = cast(CertificateProperties, values)
            if certificate["kind"] == "client":
                self.certificates[certificate["name"]] = certificate
        elif kind == "ApiKey":
            key = cast(ApiKeyProperties, values)
            self.api_keys[key["client"]] = key["key"]
        elif kind == "Router":
            self.router = cast(RouterProperties, values)
        elif kind == "Ledger":
            self.ledger = values.get("record", "")
        elif kind == NODE:
            self._add_node(name, resource["urn"], cast(NodeOutputs, values))
            node = self.nodes[name]
        elif kind == "ChoiceClaim" and node:
            node.choice_claim = cast(ChoiceClaimProperties, values)
        elif kind == "Choice" and node:
            node.choice = cast(ChoiceProperties, values)
        elif kind in ("Claim", "Machine") and node:
            # Only the inputs follow a context that has changed alone.
            inputs = properties.unpack(_revealed(resource.get("inputs", {}))) or values
            _add_rented(node, kind, inputs, values)
        elif kind == "Firewall" and node:
            node.allow_from = cast(FirewallProperties, values)["allow_from"]
        elif kind == "Host" and node:
            self._add_host(node, cast(HostProperties, values))
            if when := resource.get("created"):
                node.created = datetime.datetime.fromisoformat(when).timestamp()
        elif kind == "Step" and node:
            step = cast(StepProperties, values)
            node.steps[step["name"]] = step
        if node and (kind == NODE or resource.get("parent") in self._owners):
            self._owners[resource["urn"]] = node
        starts_uptime = kind == NODE or part in ("machine", kinds.LIMITS.name)
        if starts_uptime and (when := resource.get("modified")) and node:
            node.changed = max(node.changed, datetime.datetime.fromisoformat(when).timestamp())

    def _add_node(self, name: str, urn: str, outputs: NodeOutputs) -> None:
        self.nodes[name] = Node(
            name,
            urn,
            outputs.get("group", ""),
            outputs.get("first_name") or name,
            outputs.get("steps", []),
            outputs.get("local_ports", {}),
            outputs.get("metrics_port"),
            Policy(**(outputs.get("parking") or Dump())),
        )

    def _add_host(self, node: Node, host: HostProperties) -> None:
        if host["connection"]:  # a node that has been parked from its start has none
            node.host = host
            node.login = self.project.with_full_paths(Connection(**host["connection"]))
        if not node.claim:
            node.phase = Phase.of(host)

    def _has_working_router(self) -> bool:
        """Says whether the nodes admit a router, which a failed `up` may leave half removed."""
        serving = [node for node in self.nodes.values() if node.serve_steps]
        is_admitted = any(node.admits(ROUTER_CLIENT) for node in serving)
        return bool(self.router_key) and (is_admitted or not serving)

    def _drop_revoked_keys(self) -> None:
        """Drops each key that nothing takes any longer. A failed `up` leaves those in the state."""
        if self.router:
            self.api_keys = {c: k for c, k in self.api_keys.items() if c in self.router["clients"]}
            return
        bases = filter(None, (node.base_step for node in self.nodes.values()))
        if given := [kinds.BASE.secrets_of(base).get("api_keys", self.api_keys) for base in bases]:
            self.api_keys = {c: k for c, k in self.api_keys.items() if any(c in g for g in given)}

    @property
    def status_key(self) -> str:
        """Returns a key that opens only the status of a router on this machine.

        While that router does not run, another user may have its port, and gets what is sent.
        """
        return hashlib.sha256(f"status/{self.router_key}".encode()).hexdigest()

    def limits_of(self, client: str) -> ClientLimits:
        """Returns a client's limits. With any, the router alone admits it."""
        return self.router["clients"][client] if self.router else {}

    def usage_folder(self) -> Path:
        """Returns where a router on this machine counts. It outlasts a rename and a `destroy`."""
        first_names = (node.host["owner"]["stack"] for node in self.nodes.values() if node.host)
        name = next(first_names, self.name) or self.project.full_name().rpartition("/")[2]
        return self.project.usage_folder(name)

    def expect_nodes(self) -> None:
        if not self.nodes:
            raise GpunodeError(
                "the stack has no nodes; run pulumi up, or name another with --stack"
            )

    def select(self, names: Sequence[str]) -> list[Node]:
        """Returns the nodes of these names or groups, or all without a name."""
        self.expect_nodes()
        return select(self.nodes, names)

    def cluster_of(self, node: Node) -> list[Node]:
        """Returns the nodes that park and wake with this one. A cluster's head comes first."""
        for head in self.nodes.values():
            workers = {name for step in head.steps.values() for name in workers_of(step)}
            if workers and node.name in {head.name, *workers}:
                return [head, *(one for one in self.nodes.values() if one.name in workers)]
        return [node]

    def clusters(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Returns the cluster of each of the nodes, once."""
        return list({its[0].name: its for its in map(self.cluster_of, nodes)}.values())

    def node(self, name: str | None) -> Node:
        """Returns the one node that `name` leaves, and refuses one whose machine is parked."""
        found = [self.nodes[name]] if name in self.nodes else self.select([name] if name else [])
        if len(found) > 1:
            raise GpunodeError(f"name one node of: {', '.join(node.name for node in found)}")
        if found[0].phase.is_parked and found[0].claim:
            raise GpunodeError(found[0].parked_text)
        return found[0]

    def client(self, client: str | None) -> str:
        """Checks a client's name. Without one, it returns the only client, or else `default`."""
        if client is None:
            client = next(iter(self.api_keys)) if len(self.api_keys) == 1 else "default"
        if client not in self.api_keys:
            fix = suggestion(client, self.api_keys)
            raise GpunodeError(f"there is no client {client} for --client; {fix}")
        return client
