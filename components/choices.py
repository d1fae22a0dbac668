"""Declares each node as soon as it is known which entry of its `machine` list it gets."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence

import pulumi

from components.machines import FleetContext
from components.machines.rented import guard_of, way_out_of
from components.node import GpuNode
from components.settled import settled
from dynamic_providers import choice, machine
from dynamic_providers._pulumi import values
from dynamic_providers.choice import Choice
from dynamic_providers.choice_claim import ChoiceClaim
from gpunode.plan.nodes import NodePlan, by_choice
from gpunode.state.resources.machine import MachineInputs

Declare = Callable[[NodePlan, pulumi.Resource | None], None]  # takes the node's Choice, if any


def _machine(plan: NodePlan, context: FleetContext) -> MachineInputs:
    assert plan.rental
    guard, way_out = guard_of(plan, context), way_out_of(plan, context)
    return machine.inputs_of(plan.rental, context.allow_from, guard, way_out)


def _choices(nodes: Sequence[GpuNode], context: FleetContext) -> dict[str, Choice]:
    """Declares the Choices of one node, or of a cluster, for which the first one rents."""
    claims: dict[str, ChoiceClaim] = {}
    members = []
    for node in nodes:
        if (plan := node.plan).round and plan.rental:
            token = context.cleared_token.apply(plan.rental.token_in)
            claims[plan.name] = ChoiceClaim(plan, token, pulumi.ResourceOptions(parent=node))
            machines = {e: _machine(plan.entries[e], context) for e in plan.round.candidates}
            members.append(choice.member_of(plan, claims[plan.name].outputs, machines))
    made: dict[str, Choice] = {}
    decided = None
    for node in (node for node in nodes if node.plan.name in claims):
        plan = node.plan
        assert plan.round
        rents = bool(plan.round.candidates)
        own = members if rents else [members[len(made)]]
        inputs = choice.inputs_of(plan, claims[plan.name].token, own, context.private_key, decided)
        made[plan.name] = Choice(plan.name, inputs, pulumi.ResourceOptions(parent=node))
        if rents and decided is None:
            decided = made[plan.name].decision
    return made


async def _chosen(plans: list[NodePlan], choices: dict[str, Choice]) -> list[NodePlan]:
    """Returns the plans under the entry that was rented, or raises why there is none."""
    names = ", ".join(plan.name for plan in plans)
    entry = plans[0].entry
    for plan in (plan for plan in plans if plan.round and plan.round.is_due):
        assert plan.round
        made = choices[plan.name]
        decision = await settled(made.decision)
        if not decision or await settled(made.round) != plan.round.number:
            raise pulumi.RunError(f"{names}: no entry of machine was chosen")
        if failure := decision["failure"]:
            lines = "".join(f"\n  {line}" for line in failure.split("\n"))
            raise pulumi.RunError(f"{names}: no entry of machine could be rented:{lines}")
        entry = int(decision["entry"] or entry)
    return [plan if plan.entry == entry else plan.on_entry(entry) for plan in plans]


def after(choice: pulumi.Resource | None, plan: NodePlan, context: FleetContext) -> FleetContext:
    """Returns the context in which a node's own resources come after its Choice, and go before."""
    if not choice:
        return context
    token = pulumi.Output.all(context.cleared_token, choice.urn).apply(lambda both: str(both[0]))
    context = dataclasses.replace(context, cleared_token=token)
    has_rented = plan.round and plan.round.candidates
    return dataclasses.replace(context, obstacle=lambda group: "") if has_rented else context


def declare_all(nodes: dict[str, GpuNode], context: FleetContext, declare: Declare) -> None:
    """Returns once every node is declared. While it waits for one, Pulumi sets up the others."""
    waiting: dict[asyncio.Future[list[NodePlan]], list[NodePlan]] = {}
    choices: dict[str, Choice] = {}
    failures: list[str] = []

    def declare_together(plans: list[NodePlan]) -> None:
        for plan in sorted(plans, key=lambda p: bool(p.cluster and p.cluster.head == p.name)):
            declare(plan, choices.get(plan.name))

    for plans in by_choice(node.plan for node in nodes.values()):
        choices |= _choices([nodes[plan.name] for plan in plans], context)
        if any(p.round and p.round.is_due for p in plans) and not pulumi.runtime.is_dry_run():
            waiting[asyncio.ensure_future(_chosen(plans, choices))] = plans
        else:
            declare_together(plans)
    while waiting:
        # Declaring may wait for an Output, so it is done here and never in two tasks at once.
        done, _ = values.wait_for(asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))
        for future in done:
            plans = waiting.pop(future)
            if isinstance(error := future.exception(), pulumi.RunError):
                failures.append(str(error))
                for plan in plans if context.routing else ():
                    assert context.routing
                    context.routing.leave_out(plan.name)
            else:
                declare_together(future.result())
    if failures:
        raise pulumi.RunError("\n".join(sorted(failures)))
