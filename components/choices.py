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
from gpunode.state.resources.choice import Decision
from gpunode.state.resources.machine import MachineInputs

Declare = Callable[[NodePlan, FleetContext], None]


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


def _after(choice: Choice, plan: NodePlan, context: FleetContext, has_run: bool) -> FleetContext:
    """Returns the context in which a node's own resources come after its Choice, and go before."""
    token = pulumi.Output.all(context.cleared_token, choice.urn).apply(lambda both: str(both[0]))
    if not (plan.round and plan.round.candidates):
        return dataclasses.replace(context, cleared_token=token)
    # Without its token, no resource can rent past a Choice that has failed or been skipped.
    token = token if has_run else values.unknown(choice)
    return dataclasses.replace(context, cleared_token=token, obstacle=lambda group: "")


async def _decision(plans: list[NodePlan], choices: dict[str, Choice]) -> Decision | None:
    """Returns nothing after a failure, `--target`, or in a `destroy --run-program`."""
    decision = None
    for plan in plans:
        if plan.round and plan.round.is_due:
            decision = await settled(choices[plan.name].decision)
            if await settled(choices[plan.name].round) != plan.round.number:
                return None
    return decision


def _on_its_entry(plan: NodePlan, decision: Decision | None) -> NodePlan:
    if not (plan.round and plan.round.candidates):
        return plan
    if decision:
        return plan.on_entry(int(decision["entry"] or plan.entry))
    # Another plugin would make a machine's parts without a token, and is never the first entry.
    return plan.on_entry(0) if plan.rental and plan.rental.machine.PLUGIN else plan


def _failure(plans: list[NodePlan], decision: Decision) -> str:
    lines = "".join(f"\n  {line}" for line in decision["failure"].split("\n"))
    return f"{', '.join(plan.name for plan in plans)}: no entry of machine could be rented:{lines}"


def declare_all(nodes: dict[str, GpuNode], context: FleetContext, declare: Declare) -> None:
    """Returns once every node is declared. While it waits for one, Pulumi sets up the others."""
    waiting: dict[asyncio.Future[Decision | None], list[NodePlan]] = {}
    choices: dict[str, Choice] = {}
    failures: list[str] = []

    def declare_together(plans: list[NodePlan], has_run: bool) -> None:
        for plan in sorted(plans, key=lambda p: bool(p.cluster and p.cluster.head == p.name)):
            choice = choices.get(plan.name)
            declare(plan, _after(choice, plan, context, has_run) if choice else context)

    for plans in by_choice(node.plan for node in nodes.values()):
        choices |= _choices([nodes[plan.name] for plan in plans], context)
        if any(p.round and p.round.is_due for p in plans) and not pulumi.runtime.is_dry_run():
            waiting[asyncio.ensure_future(_decision(plans, choices))] = plans
        else:
            declare_together(plans, has_run=True)
    while waiting:
        # Declaring may wait for an Output, so it is done here and never in two tasks at once.
        done, _ = values.wait_for(asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))
        for future in done:
            plans, decision = waiting.pop(future), future.result()
            if decision and decision["failure"]:
                failures.append(_failure(plans, decision))
                if context.routing:
                    context.routing.leave_out(plan.name for plan in plans)
            else:
                declare_together([_on_its_entry(plan, decision) for plan in plans], bool(decision))
    if failures:
        raise pulumi.RunError("\n".join(sorted(failures)))
