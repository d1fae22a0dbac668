"""The part of a plan that only rented machines have."""

import dataclasses

from gpunode.node import Json
from gpunode.plan.login import NEW_MACHINE_SECONDS
from gpunode.plan.needs import Needs
from gpunode.plan.nodes import BASE, VOLUME, StepPlan
from gpunode.plan.rental import Rental, VolumePlan, lasting_name
from gpunode.plan.setting import Setting
from gpunode.spec import properties
from gpunode.spec.addresses import SELF
from gpunode.spec.problems import Problems
from gpunode.spec.rented import RentedMachine
from gpunode.spec.stack import Group, Stack


def _in_use(stack: Stack) -> dict[str, RentedMachine]:
    machines = {name: group.machine for name, group in stack.groups.items() if group.count != 0}
    return {name: m for name, m in machines.items() if isinstance(m, RentedMachine)}


def _volume(node: str, group: Group, setting: Setting) -> VolumePlan | None:
    if not (volume := group.volume):
        return None
    number = node.rpartition("-")[2]
    name = volume.name and (volume.name if number == "0" else f"{volume.name}-{number}")
    default = lasting_name(setting.project, setting.stack, node)
    return VolumePlan(name=name or default, size_gb=volume.size_gb, keep=volume.keep)


def plan_rental(
    node: str,
    group_name: str,
    needs: Needs,
    models: list[Json],
    stack: Stack,
    setting: Setting,
    problems: Problems,
) -> Rental | None:
    group = stack.groups[group_name]
    machine = group.machine
    if group.volume and not (isinstance(machine, RentedMachine) and machine.HAS_VOLUMES):
        problems.add(["groups", group_name, "volume"], f"{machine.provider} has none; remove it")
    if not isinstance(machine, RentedMachine):
        return None
    billing = {stack.groups[name].machine.provider for name, m in _in_use(stack).items() if m.BILLS}
    return Rental(
        project=setting.project,
        stack=setting.stack,
        group=group_name,
        node=node,
        provider=machine.provider,
        place=machine.model_dump(include=machine.PLACE, exclude_none=True),
        shape=properties.unpack(machine.model_dump(include=machine.SHAPE, exclude_defaults=True)),
        machine=machine.model_dump(exclude_none=True),
        volume=_volume(node, group, setting),
        needs_gpu=needs.gpu,
        oldest_driver=needs.oldest_driver,
        models=models,
        hub=setting.hub,
        count=group.count or 1,
        bills=machine.BILLS,
        has_firewall=machine.HAS_FIREWALL,
        stack_cap=stack.max_usd_per_hour,
        billing_providers=sorted(billing),
        boot_seconds=group.timeouts.boot,
        ssh_seconds=group.timeouts.ssh or NEW_MACHINE_SECONDS,
    )


def on_a_volume(steps: list[StepPlan], models_dir: str | None) -> list[StepPlan]:
    """Whatever may write models waits for the mount."""
    base, *others = steps
    params = {"models_dir": models_dir} if models_dir else {}
    waiting = [
        step
        if step.kind == "engine"
        else dataclasses.replace(step, after=tuple(VOLUME if n == BASE else n for n in step.after))
        for step in others
    ]
    return [base, StepPlan(VOLUME, "volume", params, takes_device=True), *waiting]


def refuse_shared_volumes(rentals: list[Rental], problems: Problems) -> None:
    users: dict[str, str] = {}
    for rental in rentals:
        if rental.volume and users.setdefault(rental.volume.name, rental.node) != rental.node:
            text = f"is also the volume of {users[rental.volume.name]}; choose another"
            problems.add(["groups", rental.group, "volume", "name"], text)


def allowed_sources(stack: Stack, setting: Setting, problems: Problems) -> list[str]:
    machines, is_written = _in_use(stack), "allow_from" in stack.model_fields_set
    for name, machine in machines.items():
        if machine.BILLS and not machine.HAS_FIREWALL and is_written:
            text = "has no firewall, so allow_from does not guard its SSH port"
            problems.warn(["groups", name, "machine"], text)
        if machine.HAS_FIREWALL and not machine.sees_public_addresses and not is_written:
            problems.add(["allow_from"], f"is missing; write the network that reaches {name}")
    if not any(machine.HAS_FIREWALL for machine in machines.values()):
        return []
    if not is_written and setting.environment.get("CI", "").lower() not in ("", "0", "false"):
        fix = f"write your networks, and {SELF} for the runner's own address"
        problems.add(["allow_from"], f"must be written under CI; {fix}")
    return stack.allow_from
