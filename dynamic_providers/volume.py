"""A node's right to a volume of a name. The volume itself is made once its machine runs."""

import pulumi

from dynamic_providers._shared import cloud
from dynamic_providers._shared.resource import StoredResource
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from gpunode.clouds import pace
from gpunode.clouds.capabilities import SupportsVolumes
from gpunode.clouds.errors import InvalidRequest
from gpunode.state.rental import Rental, dollars
from gpunode.state.resources.base import dump
from gpunode.state.resources.machine import VolumeInputs, VolumeProperties, rental_of

_HOURS_A_MONTH = 730


def _cloud(props: VolumeInputs) -> SupportsVolumes:
    return SupportsVolumes.of(cloud.of(props))


class VolumeLifecycle(cloud.RentingLifecycle[VolumeInputs, VolumeProperties]):
    OUTPUTS = ("account", "disk")
    COMPARED = ("provider", "place", "name", "keep", "size_gb")
    REPLACED_BY = ("provider", "place", "name")
    DELETE_FIRST = False  # the old one is attached until its machine has been replaced
    NOT_REPLACEABLE = "the volume"

    def _look(
        self, news: VolumeInputs, may_be_attached: bool, known_id: str | None = None
    ) -> VolumeProperties:
        found, report = _cloud(news), ResourceLog(news)
        disk = found.disk_of(rental_of(news), known_id)
        # A Choice rents before this resource is declared.
        chosen = {props["instance"] for props in list(this_run().chosen.values())}
        may_be_attached |= bool(disk and disk.attached_to in chosen)
        if disk and disk.attached_to and not may_be_attached:
            raise InvalidRequest(
                f"{disk.name} is attached to the machine {disk.attached_to}; "
                "see gpunode audit, or give the volume another name"
            )
        if disk and not may_be_attached:
            report.tell(f"{news['title']}: adopting {disk.name}, with what is on it")
        if disk and disk.size_gb != news["size_gb"]:
            report.warn(f"{disk.name} keeps its {disk.size_gb} GB; gpunode cannot resize it there")
        return {**news, "account": found.account(), "disk": disk.id if disk else known_id}

    def create(self, news: VolumeInputs) -> VolumeProperties:
        return self._look(news, may_be_attached=False)

    def update(self, olds: VolumeProperties, news: VolumeInputs) -> VolumeProperties:
        _cloud(news).expect_account(olds["account"])
        return self._look(news, may_be_attached=True, known_id=olds.get("disk"))

    def read(self, olds: VolumeProperties) -> VolumeProperties:
        """Stores the volume's id, by which it is found even if the cloud's list leaves it out."""
        disk = _cloud(olds).disk_of(rental_of(olds), olds.get("disk"))
        return olds | {"disk": disk.id} if disk else olds

    def delete(self, olds: VolumeProperties) -> None:
        found, rental, report = _cloud(olds), rental_of(olds), ResourceLog(olds)
        found.expect_account(olds["account"])
        # Without an id to ask about, only several lists in a row show that there is none.
        known_id = olds.get("disk")
        for _ in pace.polls(0 if known_id else found.LISTING_SECONDS / 3):
            if disk := found.disk_of(rental, known_id):
                break
        if disk and (olds["keep"] or this_run().keeps_volume(f"{rental.first_name}/data")):
            why = "" if olds["keep"] else ", since its node stays"
            month = dollars(round(disk.usd_per_hour * _HOURS_A_MONTH, 2))
            report.warn(
                f"{disk.name} ({disk.size_gb} GB) is kept{why}, and bills "
                f"{dollars(disk.usd_per_hour)} an hour, {month} a month; "
                f"gpunode audit --delete {rental.provider}:volume:{disk.id} deletes it"
            )
            return
        if disk:
            found.delete_disk(disk.id, report)
        found.cleanup(rental, None)


LIFECYCLE = VolumeLifecycle()


class Volume(StoredResource, module="gpunode", name="Volume"):
    def __init__(self, rental: Rental, opts: pulumi.ResourceOptions | None = None) -> None:
        assert rental.volume
        inputs: VolumeInputs = {
            "title": f"{rental.node}: disk",
            "provider": rental.provider,
            "place": rental.place,
            "name": rental.volume.name,
            "size_gb": rental.volume.size_gb,
            "keep": rental.volume.keep,
            "context": {"rental": dump(rental, exclude={"load"})},
        }
        super().__init__(LIFECYCLE, f"{rental.node}/disk", inputs, opts, rental.node)
