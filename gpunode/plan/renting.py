"""The part of a plan that only rented machines have."""

from collections.abc import Hashable, Iterator, Mapping
from typing import TypedDict

from gpunode.common import files
from gpunode.plan.drafts import Draft
from gpunode.plan.environment import Environment
from gpunode.spec.addresses import SELF
from gpunode.spec.loading.load import read_stack
from gpunode.spec.loading.problems import Problems
from gpunode.spec.providers.rented import KeyValue, Place, RentedMachine
from gpunode.spec.stack import Stack
from gpunode.state import properties
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import NEW_MACHINE_SECONDS
from gpunode.state.parking import Parking
from gpunode.state.rental import Rental, VolumePlan, lasting_name

_HUB = "https://huggingface.co"
UNWRITTEN_UNDER_CI = (
    f"must be written under CI; write your networks, and {SELF} for the runner's own address"
)


def _in_use(stack: Stack) -> Iterator[tuple[str, RentedMachine]]:
    """Yields each rented entry of each group that has nodes, after the group's name."""
    for name, group in stack.groups.items():
        for machine in group.entries if group.count != 0 else ():
            if isinstance(machine, RentedMachine):
                yield name, machine


def _volume(draft: Draft, environment: Environment) -> VolumePlan | None:
    if not (volume := draft.group.volume):
        return None
    number = draft.name.rpartition("-")[2]
    name = volume.name and (volume.name if number == "0" else f"{volume.name}-{number}")
    default = lasting_name(environment.project, environment.stack, draft.first_name)
    return VolumePlan(name=name or default, size_gb=volume.size_gb, keep=volume.keep)


def _boot_volume(
    node: str, machine: RentedMachine, data: VolumePlan | None, environment: Environment
) -> VolumePlan | None:
    if not (boot := machine.boot_volume):
        return None
    # Its fstab names the data volume, so another one of those needs another of these.
    made_for = [*boot.made_for, data and data.name]
    name = lasting_name(
        environment.project, environment.stack, node, "boot", files.fingerprint(made_for)
    )
    return VolumePlan(name=name, size_gb=boot.size_gb, keep=boot.keep)


def _place(machine: RentedMachine) -> Place:
    return machine.model_dump(include=machine.PLACE, exclude_none=True)


class _OfMachine(TypedDict):
    """The fields of a rental that follow from the machine's keys alone."""

    provider: str
    place: Place
    shape: dict[str, KeyValue]
    machine: RentedMachine
    is_disposable: bool
    bills: bool
    has_price: bool
    has_firewall: bool


def _of_machine(machine: RentedMachine) -> _OfMachine:
    written = machine.model_dump(include=machine.SHAPE, exclude_defaults=True)
    return {
        "provider": machine.provider,
        "place": _place(machine),
        "shape": properties.unpack(written),
        "machine": machine,
        "is_disposable": machine.disposable,
        "bills": machine.BILLS,
        "has_price": machine.has_price,
        "has_firewall": machine.HAS_FIREWALL,
    }


def _places(
    stack: Stack, environment: Environment
) -> tuple[dict[str, list[Place]], dict[str, list[Place]]]:
    """Returns by provider where the stack bills, and where else its lists may lead."""
    billing: dict[str, list[Place]] = {}
    spare: dict[str, list[Place]] = {}

    def add(to: dict[str, list[Place]], machine: RentedMachine) -> None:
        if machine.BILLS and _place(machine) not in to.setdefault(machine.provider, []):
            to[machine.provider].append(_place(machine))

    for name, machine in _in_use(stack):
        add(spare if stack.groups[name].entries[1:] else billing, machine)
    for old in environment.past.nodes.values() if spare and stack.max_usd_per_hour else ():
        if old.rental and old.instance:
            add(billing, old.rental.machine)
    return billing, spare


def _is_mirrored(needs: HostRequirements, stack: Stack, environment: Environment) -> bool:
    mirror = stack.mirror
    has_one = mirror.ollama or mirror.downloads or environment.hub != _HUB
    return bool(mirror.proxy or (has_one and _HUB not in needs.places))


def lone_rental(
    project: str, stack: str, name: str, keys: Mapping[str, object], volume: VolumePlan | None
) -> Rental:
    """Plans one machine from its written keys, for a program that has no Fleet."""
    problems = Problems()
    groups = read_stack({"gpunode:groups": {name: {"machine": keys}}}, (), problems).groups
    problems.raise_if_any()
    group = groups[name]
    assert isinstance(group.machine, RentedMachine)
    return Rental(
        project=project,
        stack=stack,
        group=name,
        node=name,
        **_of_machine(group.machine),
        volume=volume,
        boot_seconds=group.timeouts.boot,
        ssh_seconds=NEW_MACHINE_SECONDS,
    )


def plan_rental(
    draft: Draft,
    needs: HostRequirements,
    parking: Parking,
    stack: Stack,
    environment: Environment,
    problems: Problems,
) -> Rental | None:
    group, group_name, machine = draft.group, draft.group_name, draft.group.machine
    if group.volume and not (isinstance(machine, RentedMachine) and machine.HAS_VOLUMES):
        problems.add(["groups", group_name, "volume"], f"{machine.provider} has none; remove it")
    if not isinstance(machine, RentedMachine):
        return None
    billing, spare = _places(stack, environment)
    if stack.max_usd_per_hour and not machine.has_price:
        path, why = [*draft.path, "machine"], "gpunode:max_usd_per_hour needs a price"
        if machine.PRICES == "from_user":
            text = f"is missing; add it, since {why} and the cloud tells none"
            problems.add([*path, "usd_per_hour"], text)
        else:
            problems.add(path, f"has no price, and {why}; remove the cap, or use another cloud")
    volume = _volume(draft, environment)
    return Rental(
        project=environment.project,
        stack=environment.stack,
        group=group_name,
        node=draft.name,
        made_as=draft.first_name if draft.first_name != draft.name else None,
        **_of_machine(machine),
        volume=volume,
        boot_volume=_boot_volume(draft.first_name, machine, volume, environment),
        parking=parking,
        needs_gpu=needs.gpu,
        requirements=needs.requirements,
        installs_driver=needs.installs_driver,
        is_mirrored=_is_mirrored(needs, stack, environment),
        leaves_gpu_open=machine.leaves_the_gpu_open,
        leaves_count_open="gpu_count" not in machine.model_fields_set,
        has_models_dir=bool(group.models_dir),
        in_cluster=needs.in_cluster,
        count=group.count or 1,
        stack_cap=stack.max_usd_per_hour,
        billing_providers=sorted(billing),
        billing_places=billing,
        spare_places=spare,
        boot_seconds=group.timeouts.boot,
        ssh_seconds=group.timeouts.ssh or NEW_MACHINE_SECONDS,
    )


def refuse_clashes(rentals: list[Rental], problems: Problems) -> None:
    """Refuses two nodes that want the same thing of a cloud's, such as one volume."""
    users: dict[str, str] = {}
    holders: dict[Hashable, tuple[Rental, object]] = {}
    for rental in rentals:
        for key, thing, value, refusal in rental.machine.holdings(rental.node):
            first, its_value = holders.setdefault((rental.provider, key, thing), (rental, value))
            if value != its_value:
                text = refusal.format(node=first.node, group=first.group)
                problems.add(["groups", rental.group, "machine", key], text)
        if rental.volume and users.setdefault(rental.volume.name, rental.node) != rental.node:
            text = f"is also the volume of {users[rental.volume.name]}; choose another"
            problems.add(["groups", rental.group, "volume", "name"], text)


def warn_of_no_firewall(stack: Stack, problems: Problems) -> None:
    for name, machine in _in_use(stack) if "allow_from" in stack.model_fields_set else ():
        if machine is stack.groups[name].machine and machine.BILLS and not machine.HAS_FIREWALL:
            text = "has no firewall, so allow_from does not guard its SSH port"
            problems.warn(["groups", name, "machine"], text)


def allowed_sources(stack: Stack, environment: Environment, problems: Problems) -> list[str]:
    """Returns who may reach SSH through the clouds' firewalls, or nothing if there is none."""
    machines, is_written = list(_in_use(stack)), "allow_from" in stack.model_fields_set
    for name, machine in machines:
        if machine.HAS_FIREWALL and not machine.sees_public_addresses and not is_written:
            problems.add(["allow_from"], f"is missing; write the network that reaches {name}")
    if not any(machine.HAS_FIREWALL for _, machine in machines):
        return []
    if not is_written and environment.is_ci:
        problems.add(["allow_from"], UNWRITTEN_UNDER_CI)
    return stack.allow_from
