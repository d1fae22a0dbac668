"""What a stack's state says of its nodes before a run.

Volumes, ports, folders and labels follow from the names of the project, the stack and the node.
They keep following from the names that those first had, so a rename changes none of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

from gpunode.common import Json
from gpunode.common.facts import HostSummary
from gpunode.common.scaling.spending import Prices
from gpunode.state import properties
from gpunode.state.firewall import Rule
from gpunode.state.rental import Rental
from gpunode.state.resources.base import DYNAMIC, NODE
from gpunode.state.resources.choice import (
    ChoiceClaimProperties,
    ChoiceProperties,
    CloudClaim,
    loose_claims,
)
from gpunode.state.resources.fleet import NodeOutputs
from gpunode.state.resources.host import SshdInputs
from gpunode.state.resources.machine import ClaimInputs, FirewallInputs, OpenPortInputs, rental_of
from gpunode.state.resources.step import ShownStep, StepProperties, is_pending, machine_of

_WATCHDOG = "limits"  # the kind of step that guards a machine, and leaves no data on it


@dataclass
class PastNode:
    name: str
    group: str = ""
    first_name: str = ""
    rental: Rental | None = None  # of a rented one, as of the last `up`
    account: str = ""
    instance: str = ""  # the cloud's id of its machine
    route: str = ""  # the cloud's name for the address at which that is reached
    address: str = ""  # for SSH, as it was last seen
    prices: Prices | None = None
    is_pending: bool = False  # whether a change is stored that has not run on it
    # The machines, by id, on which its limits have run, and on which any other step has.
    guarded: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    resources: set[tuple[str, str]] = field(default_factory=set)  # each type and name
    # By machine, the cloud's rules for the ports at which clients reach it.
    open_ports: dict[str, list[Rule]] = field(default_factory=dict)
    router_from: list[str] = field(default_factory=list)  # as its cloud's firewall admits it
    facts: HostSummary | None = None
    token: str = ""
    host_key: str = ""
    volume_ids: dict[str, str] = field(default_factory=dict)  # by provider
    has_machine_resource: bool = False
    choice_claim: ChoiceClaimProperties | None = None
    choice: ChoiceProperties | None = None

    @property
    def loose_claims(self) -> list[CloudClaim]:
        own_round = self.rental.choice_round if self.rental else 0
        return loose_claims(self.choice_claim, self.choice, own_round)

    @property
    def step_names(self) -> list[str]:
        steps = (name for token, name in self.resources if token == f"{DYNAMIC}Step")
        return sorted(name.partition("/")[2] for name in steps)

    def ports_other_than(self, port: tuple[str, int] | None) -> dict[str, list[Rule]]:
        return {
            machine: [old for old in rules if (old.protocol, old.first_port) != port]
            for machine, rules in self.open_ports.items()
        }

    def former_name(self, token: str, name: str) -> str | None:
        """Returns the name that the state has for a resource of this node, if that is another."""
        if (token, name) in self.resources:
            return None
        part = name.partition("/")[2]
        same = (n for t, n in self.resources if t == token and n.partition("/")[2] == part)
        return next(same, None)

    def has_other_names_than(self, name: str) -> bool:
        """Says whether a rename is still to be done. A cloud's own parts keep the first name."""
        return any(
            known.partition("/")[0] != name
            for token, known in self.resources
            if token.startswith((DYNAMIC, NODE)) and not token.endswith(":VolumeClaim")
        )

    def _take(self, kind: str, inputs: Json, outputs: Json) -> None:
        """Takes what one exported resource says of this node."""
        if kind == NODE:
            own = cast(NodeOutputs, outputs)
            self.group, self.first_name = own.get("group", ""), own.get("first_name") or ""
        elif kind in ("Claim", "Machine"):  # the Machine comes later, and says more
            self._take_rental(rental_of(cast(ClaimInputs, inputs)), outputs, kind == "Machine")
        elif kind == "ChoiceClaim":
            self.choice_claim = properties.unpack(outputs)
            self.token = outputs["token"]
            for claim in self.choice_claim["claims"] if self.choice_claim else ():
                self.group = self.group or claim["rental"]["group"]
                self.first_name = claim["rental"].get("made_as") or claim["rental"]["node"]
        elif kind == "Volume" and outputs.get("disk"):
            self.volume_ids[outputs["provider"]] = outputs["disk"]
        elif kind == "Choice":
            self.choice = properties.unpack(outputs)
        elif kind == "OpenPort":
            port = cast(OpenPortInputs, inputs)
            rules = (Rule(*fields) for fields in port["rules"])
            self.open_ports.setdefault(port["instance"], []).extend(rules)
        elif kind == "Firewall":
            self.router_from = cast(FirewallInputs, inputs).get("router_from") or []
        elif kind == "Host":
            self.facts = properties.unpack(outputs.get("facts")) or None
            self.is_pending |= bool(outputs.get("pending"))
        elif kind == "Sshd":
            self.first_name = cast(SshdInputs, inputs)["folder"].rpartition("/")[2]
        elif kind == "Step":
            self._take_step(cast(ShownStep, inputs), has_run=bool(outputs.get("result")))
            self.is_pending |= is_pending(cast(StepProperties, outputs))

    def _take_rental(self, rental: Rental, outputs: Json, is_machine: bool) -> None:
        if self.rental and rental.choice_round < self.rental.choice_round:
            return  # an `up` has moved the node, and failed before it deleted this
        self.rental, self.has_machine_resource = rental, is_machine
        self.group, self.first_name = self.group or rental.group, rental.first_name
        self.account, self.instance = outputs.get("account", ""), outputs.get("instance", "")
        self.route, self.address = outputs.get("route", ""), outputs.get("address", "")
        self.token, self.host_key = outputs.get("token", ""), outputs.get("host_key", "")
        self.prices = properties.unpack(outputs.get("prices"))

    def _take_step(self, step: ShownStep, has_run: bool) -> None:
        if not (instance := machine_of(step).instance):
            return
        if step["kind"] != _WATCHDOG:
            self.used.add(instance)
            self.instance = self.instance or instance
        elif has_run:  # one that was added to a parked node has not
            self.guarded.add(instance)


@dataclass
class Past:
    first_names: tuple[str, str] | None = None  # of the project and of the stack
    nodes: dict[str, PastNode] = field(default_factory=dict)
    resources: set[tuple[str, str]] = field(default_factory=set)  # each type and name


def _first_names(inputs: Json) -> tuple[str, str] | None:
    context = inputs.get("context", {})
    found = context.get("rental") or inputs.get("owner") or context.get("first_names")
    return (found["project"], found["stack"]) if isinstance(found, dict) else None


def read_past(resources: Iterable[Json]) -> Past:
    """Reads the resources of `pulumi stack export`, in which parents come first."""
    past, owners = Past(), dict[str, PastNode]()
    for resource in (resource for resource in resources if not resource.get("delete")):
        token, urn = resource["type"], resource["urn"]
        name, kind = urn.rpartition("::")[2], token.removeprefix(DYNAMIC)
        if token == NODE:
            past.nodes[name] = owners[urn] = PastNode(name)
        elif parent := owners.get(resource.get("parent", "")):
            owners[urn] = parent
        if node := owners.get(urn):
            node.resources.add((token, name))
        if resource.get("pendingReplacement") or not token.startswith((DYNAMIC, NODE)):
            continue
        past.resources.add((token, name))
        inputs = properties.unpack(resource.get("inputs", {}))
        past.first_names = past.first_names or _first_names(inputs)
        if node:
            node._take(kind, inputs, resource.get("outputs", {}))
    for node in past.nodes.values():
        node.first_name = node.first_name or node.name
    return past
