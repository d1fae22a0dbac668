"""A rented machine, on any cloud of `gpunode.clouds`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import pulumi

from dynamic_providers._shared import cloud, draining, spending
from dynamic_providers._shared.joining import first_steps
from dynamic_providers._shared.parked import waking
from dynamic_providers._shared.resource import StoredResource, later, secret
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from dynamic_providers.claim import Claim
from gpunode.clouds import pace
from gpunode.clouds.base import Instance
from gpunode.clouds.capabilities import SupportsPrices, price_of
from gpunode.clouds.errors import BadKey, CloudError
from gpunode.clouds.lifecycle import parking, removal, renting
from gpunode.clouds.lifecycle.first_login import SshEndpoint
from gpunode.common import Json
from gpunode.common.errors import GpunodeError
from gpunode.common.scaling.spending import Prices
from gpunode.state.login import Login
from gpunode.state.machine_id import MachineId
from gpunode.state.parking import Event, Phase, Policy, event_of
from gpunode.state.past import PastNode
from gpunode.state.rental import Order, Rental
from gpunode.state.resources.base import dump
from gpunode.state.resources.condition import PARKED, RUNNING, MachineCondition
from gpunode.state.resources.machine import (
    Guard,
    MachineContext,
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


def _is_scaled(props: MachineInputs) -> bool:
    return props["context"].get("is_scaled", False)


def _prices(props: MachineInputs, instance: Instance) -> Prices | None:
    found, rental = cloud.of(props), rental_of(props)
    if not (isinstance(found, SupportsPrices) and rental.has_price):
        return None
    running, parked = (round(found.price_if(instance, rental, state), 6) for state in (False, True))
    return {"running": running, "parked": parked}


def _priced(props: MachineProperties, instance: Instance) -> MachineProperties:
    """Records what the machine bills. A pool's has one price, or each park would be a change."""
    # In between two states, a machine may lack an address that it will pay for.
    is_whole = instance.state == "running" and cloud.of(props).routes(instance, _order(props))
    prices = (None if is_whole else props.get("prices")) or _prices(props, instance)
    if prices and _is_scaled(props) and not props.get("park"):
        return props | {"prices": prices, "usd_per_hour": prices["running"]}
    return props | {"prices": prices, "usd_per_hour": round(price_of(cloud.of(props), instance), 6)}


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
    def defect(endpoint: SshEndpoint) -> str | None:
        return first_steps.defect(_login(news, endpoint), news)

    return renting.Renter(_order(news), cloud.connect, ResourceLog(news), defect)


def _running(news: MachineInputs, rented: renting.Rented, generation: int) -> MachineProperties:
    """Returns the properties of a machine that this run has seen running, and notes that."""
    machine_id = str(MachineId.rented(news["provider"], rented.id))
    this_run().running[machine_id] = rented.way.address
    props: MachineProperties = {
        **news,
        "route": rented.way.route,
        "address": rented.way.address,
        "host_key": rented.way.host_key,
        "instance": rented.id,
        "machine_id": machine_id,
        "generation": generation,
        "usd_per_hour": 0,
        "prices": None,
        "device": rented.device,
        "parked": False,
    }
    props = _priced(props, rented.instance)
    spending.switched(props)
    return props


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


def rent(news: MachineInputs) -> MachineProperties:
    """Adopts or rents a machine for a node that has none, and starts its watchdog."""
    renter = _renter(news)
    made = _running(news, renter.obtain(), 0)
    _guard(renter, made, is_new=True)
    return made


def _chosen(news: MachineInputs) -> MachineProperties | None:
    """Returns the machine that the node's Choice has rented in this run."""
    if not (made := this_run().chosen.get(news["token"])):
        return None
    return cast(MachineProperties, {**made, **news})


def _note_volumes(props: MachineInputs) -> None:
    for role, volume_id in props.get("attached", {}).items():
        this_run().volume_ids[f"{rental_of(props).first_name}/{role}"] = volume_id


def _following(olds: MachineProperties, news: MachineInputs) -> Phase:
    """Returns where this `up` leads if the state is up to date. No router rents a machine."""
    if not olds["instance"] and news["context"].get("on_demand"):
        return Phase.RUNNING
    return Phase.of(olds).after(event_of(news))


def _next_phase(olds: MachineProperties, news: MachineInputs) -> Phase:
    """Returns where this `up` leads. It asks the cloud if the node may have changed unseen."""
    phase, event = Phase.of(olds), event_of(news)
    if not (olds["instance"] and phase.must_look(event)):
        return _following(olds, news)
    if not (instance := parking.settled(cloud.of(news), olds["instance"])):
        is_parked = bool(news.get("waits")) or (
            phase.is_parked and not news["context"].get("on_demand")
        )
    else:  # one that is only off bills in full, and a pool's has no reason to run
        is_parked = instance.is_parked or (event is Event.LEAVE and instance.state == "stopped")
    return phase.after(Event.found(is_parked)).after(event)


def _may_start(news: MachineInputs, instance_id: str = "") -> bool:
    """Holds the node against its budget. A machine that runs already is left to its watchdog."""
    rental = rental_of(news)
    if not (reason := spending.refusal(news, rental.first_name, rental.parking.budget)):
        return True
    instance = parking.settled(cloud.of(news), instance_id) if instance_id else None
    if instance and instance.state == "running":
        return True
    waking.refuse(rental.node, waking.for_budget(reason), ResourceLog(news))
    return False


def _see_off(olds: MachineProperties) -> None:
    """Drains a machine that runs. Its steps go with it, so nothing else would wait for answers."""
    found = cloud.of(olds)
    with draining.with_its_cluster(rental_of(olds).in_cluster):
        instance = removal.look_up(found, olds["instance"])
        if instance and instance.state == "running" and olds["host_key"]:
            endpoint = renting.followed(found, instance, _order(olds), _endpoint(olds))
            draining.rented_machine(_login(olds, endpoint), ResourceLog(olds))
    spending.collect(olds)


def _park(olds: MachineProperties, news: MachineInputs) -> MachineProperties:
    order, found, report = _order(news), cloud.of(news), ResourceLog(news)
    found.expect_account(order.account)
    for other in found.carrying(order.token):
        if other.id != olds["instance"]:
            report.warn(f"deleting the machine {other.id}, which an earlier try left")
            removal.destroy(found, other.id, report)
    if not olds["instance"]:
        return _without_machine(news)
    _see_off(olds)
    if not (instance := parking.park(found, olds["instance"], order.parking.keeps_address, report)):
        return _without_machine(news)
    if _is_scaled(news) and any(olds.get(key) != news.get(key) for key in ("labels", "settings")):
        found.configure(instance, order, report)  # the router's start would not
    kept = cast(MachineOutputs, {key: olds.get(key) for key in _NO_MACHINE if key != "prices"})
    parked = _priced({**news, **kept, "parked": True}, instance)
    spending.switched(parked)
    return parked


def _drift(props: MachineProperties, instance: Instance) -> MachineCondition:
    order, found = _order(props), cloud.of(props)
    is_changing = instance.state == "starting" or (
        instance.state == "stopped" and instance.transition
    )
    is_on_its_way = is_changing and _is_scaled(props)
    is_in_order = instance.is_parked or (
        (instance.state == "running" or is_on_its_way) and not Phase.of(props).is_held
    )
    others = [i for i in found.carrying(order.token, pace.POLL_SECONDS) if i.id != instance.id]
    findings = (
        *([] if instance.is_parked or is_on_its_way else found.drift(instance, order)),
        *(f"the machine {i.id} is its double" for i in others),
    )
    return MachineCondition("" if is_in_order else instance.status, findings)


def _as_found(props: MachineProperties, instance: Instance) -> MachineProperties:
    """Records the machine's address, and that something other than an `up` parked or started it."""
    if instance.state == "running":
        way = renting.followed(cloud.of(props), instance, _order(props), _endpoint(props))
        # A pool's route is in the router's table, and its port may lag behind the start.
        if way.route == props["route"] or not _is_scaled(props):
            props = props | {"route": way.route, "address": way.address}
    if instance.is_parked == Phase.of(props).is_parked:
        return props if props.get("prices") else _priced(props, instance)
    if instance.is_parked and not _is_scaled(props):
        ResourceLog(props).tell(f"{props['title']}: it is {instance.status}, so the node is parked")
    return _priced(props | {"parked": instance.is_parked}, instance)


class MachineLifecycle(cloud.RentingLifecycle[MachineInputs, MachineProperties]):
    OUTPUTS = (*_NO_MACHINE, "parked")
    REPLACED_BY = ("provider", "place", "shape", "volume", "token", "attached")
    COMPARED = (*REPLACED_BY, "labels", "settings", "condition", "waits", "round")

    def check(self, olds: MachineInputs | None, news: MachineInputs) -> None:
        super().check(olds, news)
        rental = rental_of(news)
        budget, may_rent = rental.parking.budget, rental.parking.intent.may_rent
        is_asked_for = (news.get("lifecycle"), news["title"]) in this_run().replaced
        if not (budget and may_rent and (is_asked_for or (olds and self.replacements(olds, news)))):
            return
        if reason := spending.refusal(news, rental.first_name, budget, is_replaced=True):
            raise CloudError(f"the old machine is kept, since {reason}")

    def changes(self, olds: MachineProperties, news: MachineInputs) -> list[str]:
        following = _following(olds, news)
        if olds["condition"] == PARKED and following.is_parked:  # that is no drift
            olds = olds | {"condition": news["condition"]}
        is_same = following is Phase.of(olds) and _is_scaled(olds) == _is_scaled(news)
        changed = super().changes(olds, news) + ([] if is_same else ["park"])
        return [key for key in changed if key != "shape" or key in self.replacements(olds, news)]

    def create(self, news: MachineInputs) -> MachineProperties:
        if chosen := _chosen(news):
            return chosen
        if not rental_of(news).parking.intent.may_rent:
            ResourceLog(news).tell(f"{news['title']}: none is rented while the node is parked")
            return _without_machine(news)
        if not _may_start(news):
            return _without_machine(news)
        with _naming_what_bills(news):
            return rent(news)

    def update(self, olds: MachineProperties, news: MachineInputs) -> MachineProperties:
        if chosen := _chosen(news):
            return chosen
        with _naming_what_bills(news):
            if _next_phase(olds, news).is_parked:
                return _park(olds, news)
        if not olds["instance"]:
            return self.create(news)
        with _naming_what_bills(news):
            if not _may_start(news, olds["instance"]):
                return _park(olds, news)
            renter = _renter(news)
            rented = renter.revive(olds["instance"], _endpoint(olds))
            # A killed `up` may have started it. A pool's may have been started by the router.
            was_resumed = rented.was_resumed or (
                Phase.of(olds).is_parked and event_of(news) is not Event.LEAVE
            )
            running = _running(news, rented, olds["generation"] + was_resumed)
            if (is_new := rented.id != olds["instance"]) or was_resumed:
                _guard(renter, running, is_new)
        return running

    def read(self, olds: MachineProperties) -> MachineProperties | None:
        _note_volumes(olds)
        if not olds["instance"]:
            return olds
        found, report, is_held = cloud.of(olds), ResourceLog(olds), Phase.of(olds).is_held
        if not (instance := removal.look_up(found, olds["instance"], pace.POLL_SECONDS)):
            found.expect_account(olds["account"])
            if olds.get("waits") and not is_held:
                report.warn(f"{olds['machine_id']} is gone; gpunode resume makes another")
                return _without_machine(olds) | {"condition": PARKED}
            report.warn(f"{olds['machine_id']} is gone; pulumi up makes another")
            return None
        shows_parking = instance.is_parked and (is_held or not _is_scaled(olds))
        drift = report.drift(_drift(olds, instance).lines)
        return _as_found(
            olds | {"condition": drift or (PARKED if shows_parking else RUNNING)}, instance
        )

    def delete(self, olds: MachineProperties) -> None:
        _note_volumes(olds)
        if not olds["instance"] or olds["machine_id"] in this_run().deleted_machines:
            return
        found = cloud.of(olds)
        with _naming_what_bills(olds):
            found.expect_account(olds["account"])
            _see_off(olds)
            removal.destroy(found, olds["instance"], ResourceLog(olds))
        spending.deleted(olds)
        this_run().deleted_machines.add(olds["machine_id"])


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


def inputs_of(
    rental: Rental, allow_from: list[str], guard: Guard | None, way_out: WayOut | None
) -> MachineInputs:
    """Returns a Machine's inputs, in which those that other resources put out are still empty."""
    context = {"rental": dump(rental), "allow_from": allow_from, "guard": guard, "way_out": way_out}
    parks = parking_inputs(rental.parking)
    return {
        "title": f"{rental.node}: machine",
        "provider": rental.provider,
        "place": rental.place,
        "shape": rental.shape,
        "volume": rental.volume.name if rental.volume else "",
        "labels": rental.machine.own_labels,
        "token": "",
        "account": "",
        "private_key": "",
        "round": rental.choice_round or None,
        "condition": parks["condition"],
        "park": parks["park"],
        "waits": parks["waits"],
        "context": cast(MachineContext, context | rental.parking.context),
    }


def as_stored(old: PastNode) -> MachineProperties:
    """Returns as much of a Machine's properties as deleting it takes."""
    assert old.rental
    return _without_machine(inputs_of(old.rental, [], None, None)) | {
        "parked": False,
        "account": old.account,
        "route": old.route,
        "address": old.address,
        "host_key": old.host_key,
        "instance": old.instance,
        "machine_id": str(MachineId.rented(old.rental.provider, old.instance)),
        "prices": old.prices,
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
        inputs = inputs_of(rental, allow_from, guard, way_out) | {
            "token": later(claim.token),
            "account": later(claim.account),
            "private_key": secret(private_key),
        }
        inputs["context"]["obstacle"] = later(obstacle)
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
