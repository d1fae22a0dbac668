"""OpenStack's client. Components make what a server attaches, and its firewall."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar

from gpunode.clouds.base import Cloud, Configured, Instance, Offer, Report
from gpunode.clouds.capabilities import (
    Disk,
    Extra,
    SupportsExtras,
    SupportsHistory,
    SupportsParking,
    SupportsPlaces,
    SupportsPrices,
    SupportsRouterKeys,
    SupportsSelfStop,
    SupportsValidation,
    SupportsVolumes,
    Switch,
    Then,
)
from gpunode.clouds.errors import CloudError, Gone
from gpunode.clouds.providers.openstack import (
    images,
    marks,
    node_keys,
    replies,
    router_keys,
    servers,
    validation,
    volumes,
)
from gpunode.clouds.providers.openstack.api import Api
from gpunode.clouds.providers.openstack.catalog import Catalog, gpus_of
from gpunode.clouds.providers.openstack.credentials import Credentials
from gpunode.clouds.providers.openstack.replies import Image
from gpunode.clouds.providers.openstack.survey import Survey
from gpunode.common.node_key import Key, RouterKey
from gpunode.spec.providers.openstack import OpenStackMachine
from gpunode.spec.providers.rented import Place
from gpunode.state.rental import PREFIX, Order, Rental

_SERIAL_LENGTH = 20  # virtio-blk cuts a volume's id to this


class OpenStack(
    SupportsRouterKeys,
    SupportsHistory,
    SupportsVolumes,
    SupportsPrices,
    SupportsSelfStop,
    SupportsValidation,
    SupportsPlaces,
    SupportsExtras,
    spec=OpenStackMachine,
):
    LISTING_SECONDS = 9
    SILENT_BOOT_FAILS = False
    PLANTS_HOST_KEY = True
    CLAIMS: ClassVar = {"SiteClaim": "token", "VolumeClaim": "name"}

    def __init__(self, credentials: Credentials) -> None:
        super().__init__()
        self.credentials = credentials
        self.api = Api(credentials)
        self.catalog = Catalog(self.api)
        self.survey = functools.cache(
            lambda stack_token: Survey(
                self.api, self.catalog, marks.site_token(self.api, stack_token)
            )
        )

    @staticmethod
    def access(
        environment: Mapping[str, str], configured: Configured, place: Place
    ) -> tuple[Hashable, ...]:
        return (Credentials.find(environment, configured, place),)

    def find_account(self) -> str:
        return f"{self.api.scope.project} in {self.api.scope.region}"

    @staticmethod
    def place_named(name: str) -> Place:
        return {"cloud": name}

    def other_places(self, place: Place) -> list[Place]:
        scope = self.api.scope
        return [{**place, "region": region} for region in scope.regions if region != scope.region]

    def list_instances(self) -> list[Instance]:
        found = self.api.listed(replies.SERVERS, name=f"{PREFIX}-")
        return [servers.instance(server) for server in found if server["status"] != "DELETED"]

    def get(self, instance_id: str) -> Instance | None:
        try:
            found = servers.get(self.api, instance_id)
        except Gone:
            return None
        return None if found.status == "DELETED" else found

    def validate(self, rentals: list[Rental], stack_token: str) -> None:
        validation.validate(rentals, stack_token, self.instances(60), self.survey(stack_token))

    def offers(self, rental: Rental, oldest: float = 60) -> list[Offer]:
        """Offers the written flavor, since Nova does not tell what is in stock."""
        machine = rental.machine_as(OpenStackMachine)
        flavor = self.catalog.flavor(machine.flavor)
        text = f"{flavor['name']} in {self.api.scope.region}"
        price = machine.usd_per_hour or 0
        image = self._image_to_boot(rental)
        name, driver = (image.get("name") or "", images.driver_of(image)) if image else ("", "")
        return [
            Offer(
                flavor["id"],
                text,
                price,
                details=flavor,
                gpus=gpus_of(flavor),
                image=name,
                driver=driver,
                keys={**rental.place, "flavor": machine.flavor},
            )
        ]

    def _image_to_boot(self, rental: Rental) -> Image | None:
        """Finds the image. There is none for a snapshot or an existing volume, which may differ."""
        machine, boot = rental.machine_as(OpenStackMachine), rental.boot_volume
        names = (volume["name"] for volume in volumes.all_volumes(self.api))
        if machine.snapshot or not boot or boot.name in names:
            return None
        return self.catalog.image(machine.image, machine.flavor)

    def rent(self, offer: Offer, order: Order) -> str:
        zone = self.catalog.zone(order.machine_as(OpenStackMachine).zone)
        return servers.create(self.api, order, offer.details, zone)

    def start(self, instance: Instance) -> None:
        servers.wake(self.api, instance)

    def park(self, instance: Instance, keeps_address: bool) -> None:
        """Shelves the server. Its floating IP is on the port, and stays in any case."""
        if instance.state != "starting":
            servers.act(self.api, instance.id, "shelve")

    def node_key(self, instance_id: str, token: str, then: Then, keeps_address: bool) -> Key:
        return node_keys.make(self.api, instance_id, token, then)

    def revoke_node_keys(self, token: str, but: str | None = None) -> None:
        node_keys.revoke(self.api, token, but)

    def router_key(self, instance_id: str, token: str, read: Callable[[str], str]) -> RouterKey:
        return router_keys.make(self.api, instance_id, token)

    @classmethod
    def with_router_key(cls, key: RouterKey) -> SupportsParking:
        return _ForRouter(key)

    def revoke_router_keys(self, token: str, but: str | None = None) -> None:
        router_keys.revoke(self.api, token, but)

    def switches(self, instance: Instance) -> list[Switch]:
        return servers.switches(self.api, instance.id)

    def cleanup(self, rental: Rental, token: str | None) -> None:
        if token:
            with contextlib.suppress(CloudError):  # their servers are gone, so they open nothing
                self.revoke_node_keys(token)
                self.revoke_router_keys(token)

    def price_if(self, instance: Instance, rental: Rental, is_parked: bool) -> float:
        return 0 if is_parked else float(rental.machine_as(OpenStackMachine).usd_per_hour or 0)

    def destroy(self, instance_id: str) -> None:
        if servers.get(self.api, instance_id).status == "SOFT_DELETED":  # it holds its volumes
            servers.act(self.api, instance_id, "forceDelete")
        else:
            self.api.call("compute", "DELETE", f"/servers/{instance_id}")

    def price(self, instance: Instance) -> float:
        stated = servers.details(instance)["metadata"].get(servers.PRICE, "")
        is_number = stated.replace(".", "", 1).isdecimal()
        return float(stated) if is_number and instance.status not in servers.SHELVED else 0

    def user(self, instance: Instance) -> str:
        return servers.USER

    def routes(self, instance: Instance, order: Order) -> dict[str, str]:
        return {"direct": f"{servers.settings(order)['address']}:22"}

    def satisfied_keys(self, instance: Instance | None, before: Rental, rental: Rental) -> set[str]:
        machine = rental.machine_as(OpenStackMachine)
        keys = {"cloud", "region"}  # they lead to the same account
        server = servers.details(instance) if instance else None
        flavor = self.catalog.flavor(machine.flavor)["name"]
        if server and server["flavor"].get("original_name") == flavor:
            keys.add("flavor")
        name = before.boot_volume and before.boot_volume.name
        boot = next((v for v in volumes.all_volumes(self.api) if v["name"] == name), None)
        zone = server.get("OS-EXT-AZ:availability_zone") if server else None
        zone = zone or (boot["availability_zone"] if boot else None)
        if zone == self.catalog.zone(machine.zone):
            keys.add("zone")
        if before.machine_as(OpenStackMachine).image != machine.image:
            image = self.catalog.image(machine.image, machine.flavor)
            source = boot.get("volume_image_metadata", {}) if boot else {}
            if image["id"] == source.get("image_id") or image["name"] == source.get("image_name"):
                keys.add("image")
        return keys

    def offer_mismatch(self, instance: Instance, order: Order) -> str | None:
        if order.machine.is_spot and servers.PREEMPTIBLE not in servers.details(instance)["tags"]:
            return "the cloud dropped its preemptible tag, so it would bill in full"
        return None

    def configure(self, instance: Instance, order: Order, report: Report) -> None:
        server, path = servers.details(instance), f"/servers/{instance.id}"
        former = server["metadata"].get(servers.LABELS, "").split(",")
        tags = sorted(set(server["tags"]).difference(former).union(servers.tags(order)))
        try:
            if tags != sorted(server["tags"]):
                self.api.call("compute", "PUT", f"{path}/tags", json={"tags": tags})
            if not (wanted := servers.metadata(order)).items() <= server["metadata"].items():
                self.api.call("compute", "POST", f"{path}/metadata", json={"metadata": wanted})
        except CloudError as error:
            report.warn(f"its labels and price could not be recorded: {error}")
        for volume_id in self._detached(instance, order):
            report.note(f"attaching the volume {volume_id}")
            body = {"volumeAttachment": {"volumeId": volume_id}}
            self.api.call("compute", "POST", f"{path}/os-volume_attachments", json=body)
        self.instances()  # so that no list from before these changes is used

    def _detached(self, instance: Instance, order: Order) -> list[str]:
        there = {v["id"] for v in servers.details(instance)["os-extended-volumes:volumes_attached"]}
        return [volume_id for volume_id in servers.volume_ids(order) if volume_id not in there]

    def drift(self, instance: Instance, order: Order) -> list[str]:
        return [f"the volume {i} is not attached" for i in self._detached(instance, order)]

    def attach_disk(self, instance_id: str, order: Order, report: Report) -> str:
        """Returns a pattern for the device. The volume came with the server, on an unknown bus."""
        return f"/dev/disk/by-id/*{servers.attached(order)['data'][:_SERIAL_LENGTH]}*"

    def disks(self) -> list[Disk]:
        return [
            Disk(volume["id"], volume["name"], volume["size"], 0, volumes.holder(volume))
            for volume in volumes.all_volumes(self.api)
            if PREFIX in volume["metadata"]
        ]

    def delete_disk(self, disk_id: str, report: Report) -> None:
        volumes.delete(self.api, disk_id, report)

    def extras(self) -> list[Extra]:
        counts: dict[str, Counter[str]] = {}
        stacks: dict[str, str] = {}
        for kind in marks.SWEPT:
            for mark in filter(None, map(marks.read, marks.marked(self.api, kind))):
                counts.setdefault(mark.token, Counter())[kind.key] += 1
                stacks[mark.token] = mark.stack
        return [
            Extra(
                token,
                stacks[token],
                f"floating IPs: {found['floatingips']}, routers: {found['routers']}",
            )
            for token, found in counts.items()
        ]

    def delete_extra(self, extra: Extra, report: Report) -> None:
        ports = marks.marked(self.api, replies.PORTS, extra.token)
        if holders := {port["device_id"] for port in ports} - {""}:
            raise CloudError(f"the servers {', '.join(sorted(holders))} use it; delete them too")
        marks.sweep(self.api, extra.token, report)


class _ForRouter(OpenStack):
    """Has only what reading, starting and shelving a server take."""

    def __init__(self, key: RouterKey) -> None:
        Cloud.__init__(self)
        self.api = router_keys.RouterApi(key)
