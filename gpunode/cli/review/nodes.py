"""Says what the changes of a node's resources mean to someone who uses the node."""

from collections.abc import Iterator

from gpunode.cli.review import others, own_steps, steps
from gpunode.cli.review.differences import Addresses, differences, without
from gpunode.cli.review.effect import VERBS, Effect, Verb
from gpunode.cli.review.resources import (
    HOST,
    MACHINE,
    NODE,
    STEP,
    AnyResource,
    Host,
    Machine,
    Values,
    is_another,
    phase_now,
)
from gpunode.state.parking import event_of
from gpunode.state.resources.condition import MachineCondition
from gpunode.state.resources.machine import MachineInputs, rental_of

_UNTOLD = ("account", "park", "place", "round", "shape", "token", "waits", *others.UNCOMPARED)


def _written(machine: MachineInputs) -> Values:
    """Returns the keys of the stack file that say where the machine is, and what it is."""
    return {**machine["place"], **machine["shape"]}


def _keys(machine: Machine | None) -> tuple[str, ...]:
    if not (machine and machine.new):
        return ()
    written = _written(machine.new)
    texts = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in written.items()}
    return (machine.new["provider"], *(f"{key}: {text}" for key, text in sorted(texts.items())))


def _ends_parked(resource: Machine | Host) -> bool:
    if not (new := resource.new):
        return False
    return phase_now(resource).after(event_of(new)).is_parked


def _of_parking(resource: Machine | Host, machine: Machine | None) -> Iterator[Effect]:
    """Yields whether the node is parked or woken. `resource` is the one that stores its phase."""
    is_parked = phase_now(resource).is_parked
    if _ends_parked(resource):
        if not is_parked:
            yield Effect(Verb.PARKED, "the node")
    elif is_parked or MachineCondition.parse(resource.drift).is_stopped:
        if machine and machine.new and rental_of(machine.new).bills:
            has_one = machine.found and machine.found["instance"]
            what = "the machine is resumed" if has_one else "a machine is rented"
            yield Effect(Verb.RESUMED, what)
        else:
            yield Effect(Verb.STARTED, "the node")


def _of_machine(machine: Machine, addresses: Addresses) -> Iterator[Effect]:
    if machine.op == "delete":
        yield Effect(Verb.DELETED, "the machine")
    elif machine.op == "create" and machine.new and not machine.new.get("park"):
        what = "another machine, since its own is gone" if machine.has_vanished else "a machine"
        yield Effect(Verb.CREATED, what, _keys(machine))
    elif machine.op in ("update", "replace") and machine.old and machine.new:
        old, new = ({**without(i, _UNTOLD), **_written(i)} for i in (machine.old, machine.new))
        if (details := tuple(differences(old, new, addresses))) or machine.op == "replace":
            yield Effect(VERBS[machine.op], "the machine", details)
        drift = machine.drift
        if machine.op == "update" and drift and not MachineCondition.parse(drift).is_stopped:
            yield Effect(Verb.REPAIRED, "the machine", (drift,))


def _of_host(host: Host, addresses: Addresses) -> Iterator[Effect]:
    if not (host.old and host.new):
        return
    if is_another(host):
        yield Effect(Verb.REPLACED, "the host, by another")
    elif details := tuple(differences(host.old["login"], host.new["login"], addresses)):
        yield Effect(Verb.CHANGED, "the login", details)


def _has_destroyed_itself(machine: Machine) -> bool:
    """Says whether the machine is gone, and has a limit that would explain that."""
    new = machine.new
    return bool(machine.has_vanished and new and rental_of(new).parking.then == "destroy")


def effects(resources: list[AnyResource], addresses: Addresses) -> list[Effect]:
    """Returns what happens to the one node that these resources belong to."""
    machine, host = MACHINE.one(resources), HOST.one(resources)
    whole = NODE.one(resources) or host
    its_steps = sorted(STEP.all(resources), key=lambda step: step.name)
    if whole and whole.op == "delete":
        if machine:
            return [Effect(Verb.DELETED, "the node and its machine")]
        gone = Effect(Verb.DELETED, "the node; its models stay on the host")
        return [gone, *own_steps.of_leaving_host(its_steps)]
    found, the_rest = own_steps.effects(its_steps, addresses)
    found += [effect for step in the_rest for effect in steps.effects(step, addresses)]
    parks = machine if machine and machine.new else host  # the resource that stores the phase
    is_parked = bool(parks and phase_now(parks).is_parked)
    if is_parked:  # its services are meant to be down
        found = [effect for effect in found if effect.verb is not Verb.REPAIRED]
    found += _of_parking(parks, machine) if parks else []
    if whole and whole.op == "create":
        return [Effect(Verb.CREATED, "the node", _keys(machine)), *found]
    told = (MACHINE.name, HOST.name, STEP.name)
    found += others.effects([r for r in resources if r.kind not in told], addresses)
    if machine and _has_destroyed_itself(machine):
        return [Effect(Verb.RESUMED, "a machine is rented, since its own is gone"), *found]
    if machine:
        own = [*_of_machine(machine, addresses)]
    else:
        own = [*_of_host(host, addresses)] if host else []
        if any(effect.verb is Verb.REPLACED for effect in own):
            own += [e for e in own_steps.of_leaving_host(its_steps) if e not in found]
    if parks and _ends_parked(parks):
        is_due = any(r.op != "same" for r in (*its_steps, *HOST.all(resources)))
        if is_parked and is_due and parks.new and parks.new["context"].get("on_demand"):
            bills = machine and machine.new and rental_of(machine.new).bills
            verb = Verb.RESUMED if bills else Verb.STARTED
            own.append(Effect(verb, "the node, to apply its changes; the router parks it again"))
        elif found and is_parked:
            own.append(Effect(Verb.PARKED, "it stays so, and its steps change at the resume"))
    elif any(effect.verb in (Verb.CREATED, Verb.REPLACED) for effect in own):
        own.append(Effect(Verb.RESTARTED, "everything, since all steps run on the new machine"))
    return own + found
