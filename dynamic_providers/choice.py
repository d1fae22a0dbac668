"""Rents a node's machine from the first entry of its list that has one. Its Machine adopts that.

If every entry fails and no machine is left, the resource records that and succeeds. The program
then fails the `up`, after the other nodes have been set up.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import pulumi

from dynamic_providers import machine
from dynamic_providers._shared import cloud, spending
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds.alternatives.choosing import Chooser, Member
from gpunode.clouds.alternatives.prospects import entry_name
from gpunode.common.errors import GpunodeError
from gpunode.plan.nodes import NodePlan
from gpunode.state.rental import dollars
from gpunode.state.resources.choice import ChoiceInputs, ChoiceMember, ChoiceProperties, Decision
from gpunode.state.resources.machine import MachineInputs, MachineProperties, rental_of

_Props = TypeVar("_Props", bound=MachineInputs)


def _completed(inputs: _Props, token: str, news: ChoiceInputs) -> _Props:
    """Adds what all entries share, and makes the reports go to the Choice's row."""
    context = inputs["context"] | {"urn": news["context"].get("urn", "")}
    shared = {"token": token, "private_key": news["context"]["private_key"], "context": context}
    return cast(_Props, {**inputs, **shared})


def _member(
    member: ChoiceMember, news: ChoiceInputs, rented: dict[tuple[str, str], MachineProperties]
) -> Member:
    """Each machine that is rented goes into `rented`, by its token and its entry."""
    token = member["token"]
    machines = {entry: _completed(its, token, news) for entry, its in member["machines"].items()}

    def rent(entry: str, account: str) -> None:
        rented[token, entry] = machine.rent(machines[entry] | {"account": account})

    give_up = None
    if leaving := member.get("leaving"):
        give_up = functools.partial(machine.LIFECYCLE.delete, _completed(leaving, token, news))
    rentals = {entry: rental_of(inputs) for entry, inputs in machines.items()}
    return Member(token, member, rentals, rent, member["staying"], give_up, member["kept_on"])


def _is_spent(member: ChoiceMember, news: ChoiceInputs) -> bool:
    """Says whether the node's budget forbids a machine. Its Machine then says so."""
    if not (first := next(iter(member["machines"].values()), None)):
        return False
    inputs, rental = _completed(first, member["token"], news), rental_of(first)
    is_replaced = bool(member.get("leaving"))
    return bool(spending.refusal(inputs, rental.first_name, rental.parking.budget, is_replaced))


def _decide(news: ChoiceInputs) -> Decision:
    if decided := news["context"].get("decided"):
        return decided
    members = news["context"]["members"]
    if any(member["round"] != member["wanted_round"] for member in members):
        raise GpunodeError("no cloud may be asked without a claim; run pulumi up without --target")
    if sum(_is_spent(member, news) for member in members):  # each also notes its start
        members = [member | {"machines": {}, "leaving": None} for member in members]
    rented: dict[tuple[str, str], MachineProperties] = {}
    report = ResourceLog(news)
    decision = Chooser([_member(m, news, rented) for m in members], cloud.connect, report).choose()
    for member in members:
        if made := rented.get((member["token"], decision["entry"])):
            this_run().chosen[member["token"]] = made
        if inputs := member["machines"].get(decision["entry"]):
            rental = rental_of(inputs)
            price = made and made["usd_per_hour"]
            rate = f", which bills {dollars(price)} an hour" if price else ""
            report.tell(f"{rental.node}: {entry_name(decision['entry'], rental)}{rate}")
    return decision


class ChoiceLifecycle(Lifecycle[ChoiceInputs, ChoiceProperties]):
    OUTPUTS = ("decision",)
    COMPARED = ("round",)
    NOT_REPLACEABLE = "the record of the node's cloud"

    def create(self, news: ChoiceInputs) -> ChoiceProperties:
        urn = news["context"].get("urn", "")
        return {**news, "context": {"urn": urn}, "decision": _decide(news)}

    def delete(self, olds: ChoiceProperties) -> None:
        this_run().decided[olds["token"], olds["round"]] = olds["decision"]["provider"]


LIFECYCLE = ChoiceLifecycle()


def member_of(
    plan: NodePlan, claim: Mapping[str, object], machines: Mapping[int, MachineInputs]
) -> ChoiceMember:
    """Describes a node to a Choice. `claim` has its ChoiceClaim's outputs."""
    assert plan.round
    old = plan.past
    member = {
        **claim,
        "wanted_round": plan.round.number,
        "machines": {str(entry): inputs for entry, inputs in machines.items()},
        "staying": old.instance if old else "",
        "kept_on": plan.round.kept_on,
        "leaving": machine.as_stored(old) if old and plan.round.is_moving else None,
    }
    return cast(ChoiceMember, member)


def inputs_of(
    plan: NodePlan,
    token: pulumi.Input[str],
    members: Sequence[ChoiceMember],
    private_key: pulumi.Input[str],
    decided: pulumi.Input[Decision] | None,
) -> ChoiceInputs:
    assert plan.round
    inputs: ChoiceInputs = {
        "title": f"{plan.name}: choice",
        "token": later(token),
        "round": plan.round.number,
        "context": {},
    }
    if plan.round.is_due and decided is not None:
        inputs["context"] = {"decided": cast(Decision, decided)}
    elif plan.round.is_due:
        inputs["context"] = {"members": list(members), "private_key": later(private_key)}
    return inputs


class Choice(StoredResource, module="gpunode", name="Choice"):
    round: pulumi.Output[int]
    if TYPE_CHECKING:  # Pulumi would take this type for a class of its own
        decision: pulumi.Output[Decision]

    def __init__(self, node: str, inputs: ChoiceInputs, opts: pulumi.ResourceOptions) -> None:
        super().__init__(LIFECYCLE, f"{node}/choice", inputs, opts, node)
