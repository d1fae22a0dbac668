"""Hyperstack's client. A VM is known by its name, since labels have been seen to go missing."""

import contextlib
import json
from collections.abc import Mapping
from typing import Self

from gpunode.clouds.base import Configured, Instance, Offer, Report, State, epoch
from gpunode.clouds.capabilities import (
    Disk,
    SupportsCharges,
    SupportsFirewall,
    SupportsPrices,
    SupportsRouterKeys,
    SupportsSelfStop,
    SupportsVolumes,
    Then,
)
from gpunode.clouds.errors import CloudError, Gone, OutcomeUnknown, Retryable, no_key
from gpunode.clouds.lifecycle import first_login
from gpunode.clouds.providers.hyperstack import rules, site
from gpunode.clouds.providers.hyperstack.api import VMS, Exists, HyperstackApi, Vm, Volume
from gpunode.clouds.providers.hyperstack.catalog import Catalog, can_hibernate
from gpunode.common.node_key import Call, Key, RouterKey
from gpunode.plan.firewall import ingress
from gpunode.spec.providers.hyperstack import API_KEY, HyperstackMachine
from gpunode.spec.providers.rented import Place
from gpunode.state.firewall import Rule
from gpunode.state.rental import PREFIX, Order, Rental, slug

_STATES: dict[str, State] = {
    "ACTIVE": "running",
    "SHUTOFF": "stopped",
    "HIBERNATED": "stopped",
    "ERROR": "broken",
    "DELETING": "deleting",
}
_GLANCE_GAP = 0.3  # so that two routers behind one address stay within its rate limit
_USERS = ("debian", "almalinux", "ubuntu")


def _labels(order: Order) -> list[str]:
    ours = {"project": order.project, "stack": order.stack, "node": order.node}
    return [
        PREFIX,
        *(f"{key}-{slug(name, 30)}" for key, name in ours.items()),
        *order.machine.own_labels,
    ]


def _attached(vm: Vm) -> dict[str | None, int]:
    return {a.volume: a.size for a in vm.volume_attachments or [] if a.is_current}


def _hibernation(instance_id: str, keeps_address: bool) -> str:
    return f"{VMS}/{instance_id}/hibernate?retain_ip={str(keeps_address).lower()}"


def _ingress(order: Order) -> list[Rule]:
    return ingress(order.allow_from, order.in_cluster, order.opened)


class Hyperstack(
    SupportsRouterKeys,
    SupportsCharges,
    SupportsFirewall,
    SupportsVolumes,
    SupportsPrices,
    SupportsSelfStop,
    spec=HyperstackMachine,
):
    SILENT_BOOT_FAILS = False
    PLANTS_HOST_KEY = True

    def __init__(self, url: str, key: str) -> None:
        super().__init__()
        self._api = HyperstackApi(url, {"api_key": key})
        self._url, self._key = url.rstrip("/"), key
        self._catalog = Catalog(self._api)
        self._site = site.Site(self._api)

    @staticmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[str, str]:
        key = environment.get(API_KEY.variable) or configured(API_KEY.name)
        if not key or not key.isascii():
            raise no_key(HyperstackMachine.TITLE, API_KEY)
        url = environment.get("HYPERSTACK_API_URL") or "https://infrahub-api.nexgencloud.com/v1"
        return url, key.strip()

    def find_account(self) -> str:
        body = self._api.read("/auth/organizations")
        return str(self._api.parse(int, body, "organization", "id"))

    def _instance(self, vm: Vm) -> Instance:
        state, status = _STATES.get(vm.status.upper(), "starting"), vm.status
        if state == "broken":
            with contextlib.suppress(CloudError):  # the VM itself gives no reason
                events = self._api.read(f"{VMS}/{vm.id}/events")
                status += f" ({self._api.parse(str, events, 'instance_events', -1, 'message')})"
        hosts = {"public": vm.floating_ip, "private": vm.fixed_ip}
        addresses = {route: f"{host}:22" for route, host in hosts.items() if host}
        is_parked = vm.status.upper() == "HIBERNATED"  # SHUTOFF bills in full
        self._site.note_volumes(vm.volume_attachments or [])
        created = epoch(vm.created_at) if vm.created_at else None
        return Instance(str(vm.id), vm.name, state, status, addresses, "", vm, is_parked, created)

    def list_instances(self) -> list[Instance]:
        vms = self._api.listed(Vm, VMS, "instances", f"{PREFIX}-")
        return [self._instance(vm) for vm in vms if vm.status.upper() != "DELETED"]

    def _vm(self, instance_id: str) -> Vm:
        return self._api.parse(Vm, self._api.read(f"{VMS}/{instance_id}"), "instance")

    def get(self, instance_id: str) -> Instance | None:
        try:
            vm = self._vm(instance_id)
        except Gone:
            return None
        return None if vm.status.upper() == "DELETED" else self._instance(vm)

    def glance(self, instance_id: str, oldest: float = 0) -> Instance | None:
        self._api.await_turn("glance", _GLANCE_GAP)
        return self.get(instance_id)

    def routes(self, instance: Instance, order: Order) -> dict[str, str]:
        route = "public" if order.machine_as(HyperstackMachine).public_ip else "private"
        return {name: address for name, address in instance.addresses.items() if name == route}

    def markets(self) -> list[Place]:
        return [{"region": region} for region in self._catalog.regions()]

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        offers = self._catalog.offers(rental, oldest)
        self._site.expect_written_environment(rental)
        return offers

    def rent(self, offer: Offer, order: Order) -> str:
        try:
            environment, key_name = self._site.prepare(order)
        except OutcomeUnknown as error:  # no VM was asked for, so none is to be looked for
            raise CloudError(error.message) from None
        body = {
            "name": order.short_label,
            "environment_name": environment,
            "key_name": key_name,
            "flavor_name": offer.id,
            "image_name": offer.image,
            "count": 1,
            "assign_floating_ip": order.machine_as(HyperstackMachine).public_ip,
            "enable_port_randomization": False,
            "security_rules": [*map(rules.body, _ingress(order))],
            "user_data": f"#cloud-config\n{json.dumps(first_login.planting(order))}\n",
            "labels": _labels(order),
        }
        return str(self._api.parse(int, self._api.post(VMS, body), "instances", 0, "id"))

    def start(self, instance: Instance) -> None:
        action = "hibernate-restore" if instance.is_parked else "start"
        self._api.call("GET", f"{VMS}/{instance.id}/{action}", safe=False)  # a GET that acts

    def reconnect(self, instance: Instance, route: str) -> None:
        if route == "public":  # the VM's rules have stayed, and hold for any address
            self._api.post(f"{VMS}/{instance.id}/attach-floatingip", {})

    def park(self, instance: Instance, keeps_address: bool) -> None:
        if instance.state == "running":
            self._api.call("GET", _hibernation(instance.id, keeps_address), safe=False)
        elif instance.state == "stopped":  # only one that runs can hibernate
            self.start(instance)

    def parking_obstacle(self, instance: Instance) -> str | None:
        vm: Vm = instance.details
        if vm.flavor and not can_hibernate(vm.flavor, vm.region):
            return f"{vm.flavor.name} cannot hibernate"
        return None

    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        probe: Call = {"method": "GET", "url": f"{self._url}{VMS}/{instance_id}"}
        act: Call = {**probe, "url": self._url + _hibernation(instance_id, keeps_address)}
        if then == "destroy":
            act = {**probe, "method": "DELETE"}
        return {"title": self.TITLE, "headers": {"api_key": self._key}, "probe": probe, "act": act}

    def account_key(self) -> RouterKey:
        return {"scope": "account", "url": self._url, "secret": self._key}

    @classmethod
    def with_router_key(cls, key: RouterKey) -> Self:
        return cls(key["url"], key["secret"])

    def charges(self, since: float, until: float) -> dict[str, float]:
        return {str(bill.vm): bill.usd or 0 for bill in self._api.bills(since, until) if bill.vm}

    def balance(self) -> float:
        body = self._api.read("/billing/user-credit/credit")
        return self._api.parse(float, body, "data", "credit")

    def destroy(self, instance_id: str) -> None:
        try:
            self._api.delete(f"{VMS}/{instance_id}")
        except Exists as error:
            raise Retryable(error.message) from None

    def price(self, instance: Instance) -> float:
        vm: Vm = instance.details
        volume_gb = sum(_attached(vm).values())
        return self._catalog.price(vm.flavor, volume_gb, bool(vm.floating_ip), instance.is_parked)

    def price_if(self, instance: Instance, rental: Rental, is_parked: bool) -> float:
        if is_parked == instance.is_parked:
            return self.price(instance)
        vm: Vm = instance.details
        has_address = rental.machine_as(HyperstackMachine).public_ip and (
            rental.parking.keeps_address or not is_parked
        )
        return self._catalog.price(vm.flavor, sum(_attached(vm).values()), has_address, is_parked)

    def user(self, instance: Instance) -> str:
        image = (instance.details.image or "").lower()
        return next((name for name in _USERS if name in image), _USERS[-1])

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        names = {site.environment_name(either) for either in (before, rental)}
        keys = {"environment"} if len(names) == 1 else set()
        return keys | self._catalog.satisfied_keys(instance.details, rental) if instance else keys

    def configure(self, instance: Instance, order: Order, report: Report) -> None:
        # An adopted VM may have been made for another address of the operator's.
        self.set_rules(instance.id, _ingress(order), report)
        if set(instance.details.labels or []) != set(_labels(order)):
            try:
                body = {"labels": _labels(order)}
                self._api.call("PUT", f"{VMS}/{instance.id}/label", safe=True, json=body)
            except CloudError as error:
                report.warn(f"its labels could not be set: {error}")

    def drift(self, instance: Instance, order: Order) -> list[str]:
        is_detached = order.volume and order.volume.name not in _attached(instance.details)
        return ["its volume is not attached"] if is_detached else []

    def cleanup(self, rental: Rental, token: str | None) -> None:
        self._site.cleanup(rental, token)

    def rule_drift(self, instance: Instance, wanted: list[Rule], report: Report) -> list[str]:
        for warning in rules.without_id(instance.details, wanted):
            report.warn(warning)
        return rules.drift(instance.details, wanted)

    def set_rules(self, instance_id: str, wanted: list[Rule], report: Report) -> None:
        rules.reconcile(self._api, lambda: self._vm(instance_id), wanted, report)

    def _disk(self, volume: Volume) -> Disk:
        price, user = self._catalog.volume_price(volume.size), site.attached_to(volume)
        return Disk(str(volume.id), volume.name, volume.size, price, user)

    def disks(self) -> list[Disk]:
        return [*map(self._disk, self._site.our_volumes())]

    def has_made(self, disk: Disk) -> bool:
        return disk.id in self._site.made_volumes

    def is_in_reach(self, disk: Disk, rental: Rental) -> bool:
        """A volume belongs to one environment, and so to one region."""
        volume = self._site.volume(disk.id)
        return bool(volume and volume.environment == site.environment_name(rental))

    def disk_of(self, rental: Rental, known_id: str | None = None) -> Disk | None:
        volume = self._site.volume_of(rental, known_id)
        return self._disk(volume) if volume else None

    def attach_disk(self, instance_id: str, order: Order, report: Report) -> str:
        return self._site.attach(instance_id, order, report)

    def delete_disk(self, disk_id: str, report: Report) -> None:
        self._site.delete_volume(disk_id, report)


CLOUD = Hyperstack
