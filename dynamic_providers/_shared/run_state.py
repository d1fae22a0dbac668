"""All that the provider's process remembers during one run of Pulumi.

A `delete` gets only the resource's old properties, and learns here what the program declares now:
Pulumi checks each resource of the program before it deletes any that has left. A `destroy` runs no
program and checks nothing, so there nothing counts as staying.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dynamic_providers._shared.handover import Plans
from gpunode.common.params.step import Outline
from gpunode.state.firewall import Rule
from gpunode.state.machine_id import MachineId
from gpunode.state.resources.base import Inputs

if TYPE_CHECKING:
    from gpunode.state.login import Connection, Login
    from gpunode.state.resources.base import Dump
    from gpunode.state.resources.machine import MachineProperties
    from gpunode.state.resources.step import NodeContext

_ONE_TRY_SECONDS = 1  # with 0, the end of a penalty of sshd's would not be waited for either


class Spot(NamedTuple):
    """A node as the state has it, which is enough to find it as it is now."""

    node: str
    machine: str  # a `MachineId` without its generation
    login: "Login"
    context: "NodeContext"


class Sight(NamedTuple):
    state: Literal["running", "changing", "parked", "unknown"]
    address: str  # for SSH; the stored one unless the node runs


class Refusal(NamedTuple):
    """Why a parked node that this run was to start stays parked."""

    text: str
    is_by_budget: bool


@dataclass
class Rollout:
    """The switch of one group's nodes to a changed engine, one node at a time."""

    turn: threading.Lock = field(default_factory=threading.Lock)
    failed: str = ""  # the title of the step that failed first


@dataclass
class RunState:
    """Many threads use it. Each change is one call of a set or a dictionary, and so is atomic."""

    config: Mapping[str, Any] | None = field(default=None, repr=False)  # once Pulumi has sent it

    # From the checks. A resource is named by its lifecycle, and by its title or its identity.
    declared: set[tuple[str, str]] = field(default_factory=set)  # by identity
    checked: set[tuple[str, str]] = field(default_factory=set)  # with its old inputs; by title
    replaced: set[tuple[str, str]] = field(default_factory=set)  # by `--replace`; by title
    inputs: dict[tuple[str, str], Inputs] = field(default_factory=dict, repr=False)  # handed over
    times_file: str = ""  # where the program reads how long the operations took
    nodes: dict[str, str] = field(default_factory=dict)  # by the titles of their resources
    hosts: set[str] = field(default_factory=set)  # their titles
    outlines: dict[str, dict[str, Outline]] = field(default_factory=dict)  # by node
    stored_steps: dict[str, list[str]] = field(default_factory=dict)  # by node
    engines: dict[str, list[str]] = field(default_factory=dict)  # by node
    firewall_rules: dict[MachineId, list[Rule]] = field(default_factory=dict)
    clusters: dict[str, dict[str, Spot]] = field(default_factory=dict, repr=False)  # of pools
    to_announce: dict[str, bool] = field(default_factory=dict)  # parked nodes that a change starts
    resumed: set[str] = field(default_factory=set)  # nodes whose steps all test their work again
    silent: set[str] = field(default_factory=set)  # machines that did not answer the refresh
    # Volumes go by their owners, such as `chat-0/data`.
    staying_volumes: set[str] = field(default_factory=set)
    disposable_volumes: set[str] = field(default_factory=set)

    # From the work that has been done.
    volume_ids: dict[str, str] = field(default_factory=dict)
    chosen: dict[str, "MachineProperties"] = field(default_factory=dict, repr=False)  # by token
    # The provider that each deleted Choice had picked, by its token and round.
    decided: dict[tuple[str, int], str] = field(default_factory=dict)
    swept: set[tuple[str, str]] = field(default_factory=set)  # each provider and token
    deleted_machines: set[str] = field(default_factory=set)
    new_machines: set[MachineId] = field(default_factory=set)
    # Nodes, by the name, key and folder of the host that they took. No step shows that there yet.
    claimed_hosts: dict[tuple[str, ...], str] = field(default_factory=dict)
    running: dict[str, str] = field(default_factory=dict)  # the present addresses, by machine
    waking: dict[str, threading.Lock] = field(default_factory=dict)  # by cluster or machine
    refusals: dict[str, Refusal] = field(default_factory=dict)  # by node
    # Each Host's connection, by its machine's name. It says nothing of whether that runs.
    awake: dict[str, "Dump[Connection]"] = field(default_factory=dict, repr=False)
    left_parked: set[str] = field(default_factory=set)  # nodes whose Host records what waits
    removed_steps: set[tuple[str, str]] = field(default_factory=set)  # by node and name
    rollouts: dict[str, Rollout] = field(default_factory=dict)  # by group
    failed: dict[str, str] = field(default_factory=dict)  # by node, the first title that failed

    def learn(self, node: str, plans: Plans) -> None:
        self.outlines[node] = plans["outlines"]
        if former := plans["former_name"]:  # a step that leaves knows its node by that name
            self.outlines.setdefault(former, plans["outlines"])
        self.stored_steps[node] = plans["stored_steps"]
        self.engines.update(plans["engines"])

    def patience(self, machine: str, login: "Login", written: float | None) -> float:
        """Returns how many seconds to wait for a login. A host that was just silent gets a try."""
        return (
            _ONE_TRY_SECONDS if machine in self.silent and not written else login.patience(written)
        )

    def note_failure(self, title: str) -> None:
        if node := self.nodes.get(title):
            self.failed.setdefault(node, title)

    def keeps_volume(self, owner: str) -> bool:
        """Says whether a volume leaves the stack for another reason than that its node does."""
        return owner in self.staying_volumes and owner not in self.disposable_volumes


_current = RunState()


def this_run() -> RunState:
    """Returns the state of the run. Pulumi starts a new process for each, and for its preview."""
    return _current
