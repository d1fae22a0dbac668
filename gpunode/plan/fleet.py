"""Turns a stack's configuration into the plans of its nodes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpunode.models.query import ModelFacts
from gpunode.plan import models, wireguard
from gpunode.plan.drafts import assign_ports, drafts_of, refuse_doubles
from gpunode.plan.environment import Environment
from gpunode.plan.node import plan_node
from gpunode.plan.nodes import BASE, NodePlan
from gpunode.plan.renames import follow_renames
from gpunode.plan.renting import allowed_sources, refuse_clashes, warn_of_no_firewall
from gpunode.plan.router import clients, placement, pools
from gpunode.plan.steps import access, kinds
from gpunode.plan.steps.concealing import concealed
from gpunode.plan.steps.custom import refuse_too_many
from gpunode.plan.steps.serving import hf_token
from gpunode.spec.loading import config_size, entries
from gpunode.spec.loading.load import cloud_keys, read_stack
from gpunode.spec.loading.namespaces import refuse_strays
from gpunode.spec.loading.numerals import refuse_changed_text
from gpunode.spec.loading.problems import Problems
from gpunode.spec.machines import MOST_ENTRIES
from gpunode.spec.stack import MOST_NODES, Stack
from gpunode.state.past import Past


@dataclass(frozen=True)
class FleetPlan:
    clients: list[str]
    nodes: list[NodePlan]
    warnings: list[str]
    allow_from: list[str] = field(default_factory=list)  # empty if no firewall needs it
    # The clouds' credentials, for `gpunode.clouds.connect`.
    cloud_keys: dict[str, str | None] = field(default_factory=dict, repr=False)
    hf_token: str | None = field(default=None, repr=False)
    authority: tuple[str, str] | None = field(default=None, repr=False)  # certificate and key
    past: Past = field(default_factory=Past, repr=False)
    router: placement.RouterPlan | None = None
    # For each group with a `machine` list: what a preview says of it, and by how much an hour its
    # new nodes could be dearer than is likely.
    choices: dict[str, list[str]] = field(default_factory=dict)
    surcharges: dict[str, float] = field(default_factory=dict)

    @property
    def node_clients(self) -> list[str]:
        """The clients that the nodes admit themselves, which are those without limits."""
        return [name for name in self.clients if not (self.router and self.router.clients[name])]

    def with_operator_ip(self, operator: Callable[[], str]) -> "FleetPlan":
        """Puts the operator's network in the place of `self`, wherever a cloud's rules need it."""
        located = functools.partial(access.with_operator_ip, operator=operator)
        return dataclasses.replace(
            self,
            allow_from=access.with_operator(self.allow_from, operator),
            nodes=[node.with_each_entry(located) for node in self.nodes],
        )

    def with_model_facts(self, facts: Mapping[str, ModelFacts]) -> "FleetPlan":
        """Adds what is known of the models. Raises a SpecError for those that cannot be served."""
        problems, passes = Problems(), [Problems() for _ in range(MOST_ENTRIES)]

        def informed(node: NodePlan) -> NodePlan:
            return models.with_model_facts(node, facts, passes[node.entry])

        nodes = [node.with_each_entry(informed) for node in self.nodes]
        entries.merge(passes, {n.group: [e.provider for e in n.entries] for n in nodes}, problems)
        problems.raise_if_any()
        return dataclasses.replace(self, nodes=nodes, warnings=self.warnings + problems.warnings)


def engines_by_node(nodes: Iterable[NodePlan]) -> dict[str, list[str]]:
    """Names the engines that run on each node, be it as a cluster's worker."""
    return {
        node.name: [kinds.SERVE.params_of(s)["name"] for s in node.steps if kinds.SERVE.matches(s)]
        for node in nodes
    }


def new_steps_at_once(nodes: Iterable[NodePlan]) -> int:
    """Counts the steps that have never run, and that could all run side by side."""
    return sum(
        len(step.after) == 1
        and step.name not in (BASE, *(node.past.step_names if node.past else ()))
        for node in nodes
        if not node.parking.is_wanted
        for step in node.steps
    )


def _with_pool_prices(nodes: list[NodePlan]) -> list[NodePlan]:
    """Tells each rental what the pools' parked machines may bill, which the stack's cap counts."""
    pasts = (node.past for node in nodes if node.is_woken_on_demand)
    prices = {past.instance: past.prices["running"] for past in pasts if past and past.prices}

    def told(node: NodePlan) -> NodePlan:
        if not (node.rental and node.rental.stack_cap and prices):
            return node
        rental = node.rental.model_copy(update={"pool_prices": prices})
        return dataclasses.replace(node, rental=rental)

    return [node.with_each_entry(told) for node in nodes]


def own_authority(stack: Stack, problems: Problems) -> tuple[str, str] | None:
    if not (stack.ca_certificate and stack.ca_key):
        if stack.ca_certificate or stack.ca_key:
            key = "ca_key" if stack.ca_certificate else "ca_certificate"
            problems.add([key], "is missing; an authority needs both ca_certificate and ca_key")
        return None
    from gpunode.keys import certificates  # its library is slow to import

    try:
        return certificates.checked_authority(stack.ca_certificate, stack.ca_key)
    except certificates.Unusable as error:
        problems.add([error.key], str(error))
        return None


class _Pass(NamedTuple):
    """The stack as it is planned with one entry of each `machine` list."""

    nodes: list[NodePlan]
    router: placement.RouterPlan | None
    problems: Problems


def _plan_pass(
    stack: Stack, entry: int, environment: Environment, with_router: bool, has_errors: bool
) -> _Pass:
    groups = {name: group.with_entry(entry) for name, group in stack.groups.items()}
    stack, problems = stack.model_copy(update={"groups": groups}), Problems(has_errors)
    drafts = list(drafts_of(stack, problems))
    if len(drafts) > MOST_NODES:
        problems.add(["groups"], f"has {len(drafts)} nodes; split it into stacks of {MOST_NODES}")
        return _Pass([], None, problems)
    refuse_too_many(drafts, problems)
    is_whole = not problems.has_errors
    placement.place(stack, drafts, problems)
    if with_router:
        clients.check(stack, drafts, problems)
    pools.plan(stack, drafts, is_whole, problems)
    refuse_doubles(drafts, problems)
    follow_renames(drafts, environment.past, problems)
    written_port = stack.router.port if stack.router else None
    router_port = assign_ports(drafts, written_port, environment, problems)
    nodes = [
        dataclasses.replace(concealed(plan_node(draft, stack, environment, problems)), entry=entry)
        for draft in drafts
        if entry < len(draft.group.entries)
    ]
    warn_of_no_firewall(stack, problems)
    router = None if problems.has_errors else placement.plan_router(stack, drafts, router_port)
    return _Pass(nodes, router, problems)


def _usual_entry(node: NodePlan) -> int:
    """Guesses a node's entry without asking any cloud, which only the program does."""
    before = node.past and node.past.rental
    on_its_cloud = (e.entry for e in node.entries if before and e.provider == before.provider)
    return next(on_its_cloud, 0) if node.former_entry is None else node.former_entry


def _joined(passes: list[_Pass]) -> list[NodePlan]:
    """Returns each node's plan under the entry that it had, with those under all its entries."""
    plans: dict[tuple[str, str], list[NodePlan]] = {}
    for node in (node for one in passes for node in one.nodes):
        plans.setdefault((node.group, node.name), []).append(node)
    firsts = (
        dataclasses.replace(its[0], alternatives=its) if its[1:] else its[0]
        for its in plans.values()
    )
    return [node.on_entry(_usual_entry(node)) for node in firsts]


def plan_fleet(
    config: Mapping[str, Any],
    secret_keys: Collection[str],
    environment: Environment,
    with_router: bool = True,
) -> FleetPlan:
    """Plans every node of the stack. Raises one SpecError with all that is wrong.

    `with_router=False` is for nodes outside the Fleet, which the stack's router does not know.
    """
    problems = Problems()
    config_size.check(config, problems)
    stack = read_stack(config, secret_keys, problems)
    if not with_router:
        stack = stack.model_copy(update={"router": None})
    refuse_strays(config, environment.project, environment.folder, problems)
    if environment.file:
        refuse_changed_text(environment.file, config, problems)
    environment = dataclasses.replace(environment, mirror=stack.mirror)
    providers = {name: [e.provider for e in group.entries] for name, group in stack.groups.items()}
    passes = [
        _plan_pass(stack, entry, environment, with_router, problems.has_errors)
        for entry in range(max(map(len, providers.values()), default=1))
    ]
    entries.merge([one.problems for one in passes], providers, problems)
    nodes = _joined(passes)
    refuse_clashes([e.rental for node in nodes for e in node.entries if e.rental], problems)
    sources = allowed_sources(stack, environment, problems)
    wireguard.refuse_clashes(nodes, list(stack.clients), problems)
    authority = own_authority(stack, problems)
    problems.raise_if_any()
    return FleetPlan(
        sorted(stack.clients),
        _with_pool_prices(nodes),
        problems.warnings,
        sources,
        cloud_keys(stack, config),
        hf_token(stack, environment),
        authority,
        environment.past,
        passes[0].router,
    )
