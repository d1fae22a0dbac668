"""A rented machine, on any cloud of `gpunode.clouds`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import pulumi

from dynamic_providers._shared import cloud, draining, first_steps
from dynamic_providers._shared.resource import StoredResource, later, secret
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from dynamic_providers.claim import Claim
from gpunode.clouds import pace
from gpunode.clouds.base import Instance
from gpunode.clouds.capabilities import price_of
from gpunode.clouds.errors import BadKey, CloudError
from gpunode.clouds.lifecycle import parking, removal, renting
from gpunode.clouds.lifecycle.first_login import SshEndpoint
from gpunode.common import Json
from gpunode.common.errors import GpunodeError
from gpunode.common.spending import Prices
from gpunode.state.login import Login
from gpunode.state.machine_id import MachineId
from gpunode.state.parking import Event, Phase, Policy
from gpunode.state.rental import Order, Rental
from gpunode.state.resources.base import dump
from gpunode.state.resources.condition import PARKED, RUNNING, MachineCondition
from gpunode.state.resources.machine import (
    Guard,
    MachineInputs,
    MachineOutputs,
    MachineProperties,
    WayOut,
    rental_of,
)

_NO_MACHINE: MachineOutputs = {
    "route": "",
    "address": "",
    "host_key": "",
    "instance": "",
    "machine_id": "",
    "generation": 0,
    "device": "",
    "usd_per_hour": 0,
    "prices": None,
}


class Parts(NamedTuple):
    """What other resources have made for the machine, on a cloud that works so."""

    attached: Mapping[str, pulumi.Input[str] | None]  # a change in these replaces the machine
    settings: Mapping[str, object]
    cloud_config: pulumi.Input[Mapping[str, object]] | None


def _order(props: MachineInputs) -> Order:
    return Order(
        **props["context"]["rental"],
        token=props["token"],
        account=props["account"],
        private_key=props["private_key"],
        allow_from=props["context"]["allow_from"],
        attached=props.get("attached", {}),
        settings=props.get("settings", {}),
        cloud_config=props.get("cloud_config") or {},
    )


def _event(news: MachineInputs) -> Event:
    return Event.up(news.get("park"), news["context"].get("wakes", True))


def _endpoint(props: MachineOutputs) -> SshEndpoint:
    return SshEndpoint(props["route"], props["address"], props["host_key"])


def _login(props: MachineInputs, endpoint: SshEndpoint) -> Login:
    return Login(
        address=endpoint.address,
        host_key=endpoint.host_key,
        private_key=props["private_key"],
        jump=rental_of(props).machine.jump_hosts,
        is_rented=True,
    )


def _renter(news: MachineInputs) -> renting.Renter:
    def unreached(endpoint: SshEndpoint) -> list[str]:
        return first_steps.unreached_sources(_login(news, endpoint), news)

    return renting.Renter(_order(news), cloud.connect, ResourceLog(news), unreached)


def _running(news: MachineInputs, rented: renting.Rented, generation: int) -> MachineProperties:
    return {
        **news,
        "route": rented.way.route,
        "address": rented.way.address,
        "host_key": rented.way.host_key,
        "instance": rented.id,
        "machine_id": str(MachineId.rented(news["provider"], rented.id)),
        "generation": generation,
        "usd_per_hour": rented.usd_per_hour,
        "device": rented.device,
        "parked": False,
    }


def _without_machine(props: MachineInputs) -> MachineProperties:
    """Returns the properties of a parked node for which nothing is rented."""
    return {**props, **_NO_MACHINE, "parked": True}


@contextlib.contextmanager
def _naming_what_bills(props: MachineInputs) -> Iterator[None]:
    try:
        yield
    except BadKey:
        raise
    except GpunodeError as error:
        left = removal.still_billing(cloud.of(props), props["token"])
        raise CloudError(f"{error.message}. {left}", error.log) from None


def _guard(renter: renting.Renter, props: MachineProperties, is_new: bool) -> None:
    """Starts the watchdog of a machine that has begun to bill, or else ends the billing."""
    rental, instance_id = rental_of(props), props["instance"]
    if is_new and instance_id not in rental.used:
        this_run().new_machines.add(MachineId(props["machine_id"]))
    if not (wanted := props["context"].get("guard")) or instance_id in rental.guarded:
        return
    machine = MachineId(props["machine_id"], props["generation"])
    try:
        first_steps.guard(wanted, _login(props, _endpoint(props)), machine, props)
    except GpunodeError as error:
        renter.give_up(instance_id)
        raise CloudError(f"limits: {error.message}", error.log) from None


def _note_volumes(props: MachineInputs) -> None:
    for role, volume_id in props.get("attached", {}).items():
        this_run().volume_ids[f"{rental_of(props).first_name}/{role}"] = volume_id


def _next_phase(olds: MachineProperties, news: MachineInputs) -> Phase:
    """Returns where this `up` leads. It asks the cloud if the node may have parked unseen."""
    phase, event = Phase.of(olds), _event(news)
    if olds["instance"] and phase.must_look(event):
        instance = parking.settled(cloud.of(news), olds["instance"])
        is_parked = instance.is_parked if instance else bool(news.get("waits"))
        phase = phase.after(Event.found(is_parked))
    return phase.after(event)


def _drain(olds: MachineProperties) -> None:
    """Its steps go with the machine, so nothing else would wait for the running answers."""
    if olds["instance"] and olds["host_key"] and not Phase.of(olds).is_parked:
        with draining.with_its_cluster(rental_of(olds).in_cluster):
            draining.rented_machine(_login(olds, _endpoint(olds)), ResourceLog(olds))


def _park(olds: MachineProperties, news: MachineInputs) -> MachineProperties:
    order, found, report = _order(news), cloud.of(news), ResourceLog(news)
    found.expect_account(order.account)
    for other in found.carrying(order.token):
        if other.id != olds["instance"]:
            report.warn(f"deleting the machine {other.id}, which an earlier try left")
            removal.destroy(found, other.id, report)
    if news.get("park"):  # otherwise it has parked itself
        _drain(olds)
    keeps_address = order.parking.keeps_address
    instance = olds["instance"] and parking.park(found, olds["instance"], keeps_address, report)
    if not instance:
        return _without_machine(news)
    kept = cast(MachineOutputs, {key: olds.get(key) for key in _NO_MACHINE})
    return {**news, **kept, "parked": True, "usd_per_hour": round(price_of(found, instance), 6)}


def _with_parking_found(props: MachineProperties, instance: Instance) -> MachineProperties:
    """Records that something other than an `up` has parked or started the machine."""
    phase = Phase.of(props)
    if phase.after(Event.found(instance.is_parked)) is phase:
        return props
    if instance.is_parked:
        ResourceLog(props).tell(f"{props['title']}: it is {instance.status}, so the node is parked")
    return props | {
        "parked": instance.is_parked,
        "generation": props["generation"] + (not instance.is_parked),
        "usd_per_hour": round(price_of(cloud.of(props), instance), 6),
    }


class MachineLifecycle(cloud.RentingLifecycle[MachineInputs, MachineProperties]):
    OUTPUTS = (*_NO_MACHINE, "parked")
    REPLACED_BY = ("provider", "place", "shape", "volume", "token", "attached")
    COMPARED = (*REPLACED_BY, "labels", "settings", "condition", "waits")

    def changes(self, olds: MachineProperties, news: MachineInputs) -> list[str]:
        phase = Phase.of(olds)
        following = phase.after(_event(news))
        if olds["condition"] == PARKED and following.is_parked:  # that is no drift
            olds = olds | {"condition": news["condition"]}
        changed = super().changes(olds, news) + ([] if following is phase else ["park"])
        return [key for key in changed if key != "shape" or key in self.replacements(olds, news)]

    def create(self, news: MachineInputs) -> MachineProperties:
        if not rental_of(news).parking.intent.may_rent:
            ResourceLog(news).tell(f"{news['title']}: none is rented while the node is parked")
            return _without_machine(news)
        with _naming_what_bills(news):
            renter = _renter(news)
            made = _running(news, renter.obtain(), 0)
            _guard(renter, made, is_new=True)
        return made

    def update(self, olds: MachineProperties, news: MachineInputs) -> MachineProperties:
        with _naming_what_bills(news):
            if _next_phase(olds, news).is_parked:
                return _park(olds, news)
        if not olds["instance"]:
            return self.create(news)
        with _naming_what_bills(news):
            renter = _renter(news)
            rented = renter.revive(olds["instance"], _endpoint(olds))
            was_resumed = rented.was_resumed or Phase.of(olds).is_parked
            running = _running(news, rented, olds["generation"] + was_resumed)
            if (is_new := rented.id != olds["instance"]) or was_resumed:
                _guard(renter, running, is_new)
        return running

    def read(self, olds: MachineProperties) -> MachineProperties | None:
        _note_volumes(olds)
        if not olds["instance"]:
            return olds
        order, found, report = _order(olds), cloud.of(olds), ResourceLog(olds)
        is_held = Phase.of(olds).is_held
        if not (instance := removal.look_up(found, olds["instance"], pace.POLL_SECONDS)):
            found.expect_account(order.account)
            if olds.get("waits") and not is_held:
                report.warn(f"{olds['machine_id']} is gone; gpunode resume makes another")
                return _without_machine(olds) | {"condition": PARKED}
            report.warn(f"{olds['machine_id']} is gone; pulumi up makes another")
            return None
        others = [i for i in found.carrying(order.token, pace.POLL_SECONDS) if i.id != instance.id]
        is_in_order = instance.is_parked or (instance.state == "running" and not is_held)
        findings = (
            *([] if instance.is_parked else found.drift(instance, order)),
            *(f"the machine {i.id} is its double" for i in others),
        )
        drift = MachineCondition("" if is_in_order else instance.status, findings)
        route, address, host_key = renting.followed(found, instance, order, _endpoint(olds))
        condition = report.drift(drift.lines) or (PARKED if instance.is_parked else RUNNING)
        olds = olds | {"route": route, "address": address, "host_key": host_key}
        return _with_parking_found(olds | {"condition": condition}, instance)

    def delete(self, olds: MachineProperties) -> None:
        _note_volumes(olds)
        if not olds["instance"]:
            return
        found = cloud.of(olds)
        with _naming_what_bills(olds):
            found.expect_account(olds["account"])
            _drain(olds)
            removal.destroy(found, olds["instance"], ResourceLog(olds))


LIFECYCLE = MachineLifecycle()


class _ParkingInputs(TypedDict):
    condition: str
    park: bool | None
    waits: bool | None


def parking_inputs(policy: Policy) -> _ParkingInputs:
    return {
        "condition": PARKED if policy.is_wanted else RUNNING,
        "park": policy.is_wanted or None,
        "waits": policy.waits_when_gone or None,
    }


class Machine(StoredResource, module="gpunode", name="Machine"):
    instance: pulumi.Output[str]
    machine_id: pulumi.Output[str]
    address: pulumi.Output[str]
    host_key: pulumi.Output[str]
    generation: pulumi.Output[int]  # rises each time that it is started again
    usd_per_hour: pulumi.Output[float]
    device: pulumi.Output[str]
    parked: pulumi.Output[bool | None]
    route: pulumi.Output[str]
    if TYPE_CHECKING:  # Pulumi would take this type for a class of its own
        prices: pulumi.Output[Prices | None]

    def __init__(
        self,
        rental: Rental,
        claim: Claim,
        private_key: pulumi.Input[str],
        allow_from: list[str],
        obstacle: pulumi.Input[str],
        opts: pulumi.ResourceOptions | None = None,
        parts: Parts | None = None,
        guard: Guard | None = None,
        way_out: WayOut | None = None,
    ) -> None:
        parks = parking_inputs(rental.parking)
        inputs: MachineInputs = {
            "title": f"{rental.node}: machine",
            "provider": rental.provider,
            "place": rental.place,
            "shape": rental.shape,
            "volume": rental.volume.name if rental.volume else "",
            "labels": rental.machine.own_labels,
            "token": later(claim.token),
            "account": later(claim.account),
            "private_key": secret(private_key),
            "condition": parks["condition"],
            "park": parks["park"],
            "waits": parks["waits"],
            "context": {
                "rental": dump(rental),
                "allow_from": allow_from,
                "obstacle": later(obstacle),
                **rental.parking.context,
                "guard": guard,
                "way_out": way_out,
            },
        }
        if parts:
            inputs["attached"] = {
                role: later(id_) for role, id_ in parts.attached.items() if id_ is not None
            }
            inputs["settings"] = dict(parts.settings)
            if parts.cloud_config is not None:
                inputs["cloud_config"] = cast(Json, secret(parts.cloud_config))
        # `--replace` would create first, adopt the old machine, and then delete it.
        options = pulumi.ResourceOptions(delete_before_replace=True).merge(opts)
        super().__init__(LIFECYCLE, f"{rental.node}/machine", inputs, options, rental.node)
