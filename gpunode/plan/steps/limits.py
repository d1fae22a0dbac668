"""A node's limits: who can enforce them, their step, and what a preview says of them."""

import dataclasses
import posixpath

from gpunode.common.params.base import BaseParams
from gpunode.common.params.limits import LimitsParams
from gpunode.node.limits.clock import span
from gpunode.plan.drafts import Draft
from gpunode.plan.environment import Environment
from gpunode.plan.nodes import BASE, LIMITS, NodePlan
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.loading.problems import Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.stack import Group
from gpunode.state.parking import Parking, Policy
from gpunode.state.rental import dollars


def _loss(group: Group) -> str:
    machine, folder = group.machine, posixpath.normpath(f"/./{group.models_dir}") + "/"
    wiped = machine.WIPED_BY_PARKING if isinstance(machine, RentedMachine) else None
    if wiped and folder.startswith(f"{wiped}/") and not group.volume:
        return f"parking wipes {wiped}, so each resume downloads the models again"
    return ""


def _check_enforcer(draft: Draft, machine: RentedMachine, problems: Problems) -> None:
    limits, path = draft.group.limits, [*draft.path, "limits", "enforced_by"]
    if machine.NODE_KEY and machine.NODE_KEY.scope == "account" and not limits.enforced_by:
        what = "the limits" if limits.are_set else "the idle limit that backs up scale"
        problems.add(
            path,
            f"is missing, and {machine.provider} has only keys to the whole account; write node "
            f"to put that key on each node, or watch to leave {what} to gpunode watch",
        )
    elif not machine.NODE_KEY and limits.enforced_by == "node":
        problems.add(path, f"a node on {machine.provider} cannot stop itself; write watch")


def _check_budget(draft: Draft, problems: Problems) -> None:
    machine, limits, path = draft.group.machine, draft.group.limits, [*draft.path, "limits"]
    if limits.budget_keys and limits.then == "destroy":
        problems.add(
            [*path, "then"],
            "is destroy, which deletes the node's record of what it has spent, so "
            f"{limits.budget_keys[0]} could not hold; write park, or use max_uptime instead",
        )
    if not limits.usd_per_month:
        return
    if not (isinstance(machine, RentedMachine) and machine.BILLS and machine.PRICES):
        text = f"needs a price, and {machine.provider} has none; write hours_per_day instead"
        problems.add([*path, "usd_per_month"], text)
    elif not machine.has_price:
        text = (
            "is missing; add it, since limits.usd_per_month needs a price and the cloud tells none"
        )
        problems.add([*draft.path, "machine", "usd_per_hour"], text)


def _warn_of_no_limit(draft: Draft, problems: Problems) -> None:
    group, limits = draft.group, draft.group.limits
    is_meant = "limits" in group.model_fields_set and not limits.model_fields_set
    bills = isinstance(group.machine, RentedMachine) and group.machine.BILLS
    if is_meant or not bills or group.state != "running":
        return
    can_park = isinstance(group.machine, RentedMachine) and group.machine.CAN_PARK
    if group.scale and not can_park:
        return  # it is refused
    if group.scale and not limits.budget_keys:
        fix = "add one, as in limits: {hours_per_day: 10} or {usd_per_month: 200}"
        text = "has scale and no budget, so requests can keep all its nodes billing"
        problems.warn(draft.path, f"{text}; {fix}")
    elif not limits.are_set:
        example = "idle: 30m" if can_park else "idle: 30m, then: destroy"
        fix = f"add one, as in limits: {{{example}}}, or write limits: false"
        problems.warn(draft.path, f"has no limit, so it bills until you stop it; {fix}")


def _check(draft: Draft, problems: Problems) -> None:
    group, path = draft.group, [*draft.path, "limits"]
    machine, limits = group.machine, group.limits
    has_watchdog = limits.are_set or bool(group.scale)
    if limits.model_fields_set & {"then", "enforced_by"} and not has_watchdog:
        problems.add(path, "sets no limit; add idle or max_uptime")
        return
    if not isinstance(machine, RentedMachine):
        if limits.then == "destroy":
            problems.add([*path, "then"], "a host of your own is never destroyed; write park")
    elif limits.are_set or (has_watchdog and machine.CAN_PARK):
        _check_enforcer(draft, machine, problems)
    if isinstance(machine, RentedMachine) and not machine.CAN_PARK:
        text = f"a machine on {machine.provider} cannot be parked"
        if group.state == "parked":
            problems.add([*draft.path, "state"], f"{text}; write count: 0 to give it up")
        for key in limits.budget_keys:
            problems.add([*path, key], f"{text}, which a budget needs; write max_uptime instead")
        if limits.are_set and limits.then == "park" and not group.scale:
            problems.add([*path, "then"], f"{text}; write destroy, which loses its own disk")
    if limits.idle and not draft.engine_names:
        text = "the node has no engine, so only steps and logins count as use"
        problems.warn([*path, "idle"], text)


def plan_parking(draft: Draft, environment: Environment, problems: Problems) -> Parking:
    _check(draft, problems)
    _check_budget(draft, problems)
    _warn_of_no_limit(draft, problems)
    group, limits = draft.group, draft.group.limits
    if loss := _loss(group):
        problems.warn([*draft.path, "models_dir"], f"{loss}; use a volume to keep them")
    can_act = not isinstance(group.machine, RentedMachine) or group.machine.NODE_KEY
    policy = Policy(
        is_wanted=group.state == "parked",
        is_manual=limits.resume == "manual",
        keeps_address=group.access.mode != "tunnel",
        is_scaled=bool(group.scale),
        # If the router dies, the watchdog parks the node a little later than that would have.
        idle=limits.idle or (2 * group.scale.down_after if group.scale else None),
        **limits.model_dump(include={"max_uptime", "hours_per_day", "usd_per_month", "then"}),
        enforced_by=limits.enforced_by or ("node" if can_act else "watch"),
        loss=loss,
    )
    return policy.with_intent(policy.intent_for(draft.name, environment.variables))


def with_limits(
    steps: list[StepPlan], draft: Draft, parking: Parking, proxy: BaseParams
) -> list[StepPlan]:
    """Adds the limits' step before all others, so that it covers an `up` that gets no further."""
    if not parking.has_watchdog:
        return steps
    params: LimitsParams = {
        "keeps_address": parking.keeps_address,
        "then": parking.then,
        "enforced_by": parking.enforced_by,
        "is_rented": isinstance(draft.group.machine, RentedMachine),
    }
    if parking.idle:
        params["idle"] = parking.idle
    if parking.max_uptime:
        params["max_uptime"] = parking.max_uptime
    if parking.budget:
        params["budget"] = parking.budget
    if port := draft.watchdog_port:
        params["router_port"] = port
    if parking.is_scaled:
        params["is_scaled"] = True
    if mirror := proxy.get("mirror"):  # the watchdog calls its cloud through it
        params["mirror"] = mirror

    def changed(step: StepPlan) -> StepPlan:
        return dataclasses.replace(step, after=(LIMITS,)) if step.name == BASE else step

    return [kinds.LIMITS.plan(params, after=()), *map(changed, steps)]


def describe(node: NodePlan, node_key: str, parked_price: float | None) -> str:
    """Says in one line when and how a node stops. `node_key` describes its credential."""
    parking = node.parking
    words = {"idle": "{} without use", "max_uptime": "{} of uptime"}
    reasons = [words[name].format(span(limit)) for name, limit in parking.limits.items()]
    if parking.hours_per_day:
        reasons.append(f"{span(3600 * parking.hours_per_day)} of running in a day")
    if parking.usd_per_month:
        reasons.append(f"{dollars(parking.usd_per_month)} in a month")
    when = " or ".join(reasons)
    if parking.enforced_by == "watch":
        how = "but only while gpunode watch runs"
    else:
        how = f"by itself, with {node_key}" if node.rental else "by itself"
    does = "parks" if parking.then == "park" else "is destroyed"
    text = f"{node.group}: a node {does} after {when}, {how}"
    if parking.then == "park" and node.rental and node.rental.bills:
        text += f"; parked, {parked_bill(parked_price)}"
    elif parking.then == "destroy" and node.rental:
        is_kept = node.rental.machine.disks_outlive_machines()
        text += "; its volumes and its address go on billing" if is_kept else "; its disk is lost"
    return text


def parked_bill(price: float | None) -> str:
    if price is None:
        return "it bills for its disks and its address"
    return f"it bills {dollars(price)} an hour"
