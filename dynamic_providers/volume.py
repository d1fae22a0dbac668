"""A node's right to a volume of a name. The volume itself is made once its machine runs."""

import pulumi

from dynamic_providers import cloud, runtime
from dynamic_providers.lifecycle import Lifecycle
from dynamic_providers.resource import StoredResource
from gpunode.clouds.errors import Unfit
from gpunode.node import Json
from gpunode.plan.rental import Rental, dollars

_HOURS_A_MONTH = 730


class VolumeLifecycle(Lifecycle):
    OUTPUTS = ("account",)
    COMPARED = ("provider", "place", "name", "keep", "size_gb")
    REPLACED_BY = ("provider", "place", "name")
    DELETE_FIRST = False  # the old one is attached until its machine has been replaced

    def _look(self, news: Json, may_be_attached: bool) -> Json:
        found, report = cloud.connect(news["provider"]), runtime.Row(news)
        disk = found.disk_of(cloud.rental_of(news))
        if disk and disk.attached_to and not may_be_attached:
            raise Unfit(
                f"{disk.name} is attached to the machine {disk.attached_to}; "
                "see gpunode audit, or give the volume another name"
            )
        if disk and not may_be_attached:
            report.tell(f"{news['title']}: adopting {disk.name}, with what is on it")
        if disk and disk.size_gb != news["size_gb"]:
            report.warn(f"{disk.name} keeps its {disk.size_gb} GB; {found.TITLE} cannot resize it")
        return {"account": found.account()}

    def create(self, news: Json) -> Json:
        return self._look(news, may_be_attached=False)

    def update(self, olds: Json, news: Json) -> Json:
        cloud.connect(news["provider"]).expect_account(olds["account"])
        return self._look(news, may_be_attached=True)

    def delete(self, olds: Json) -> None:
        found, rental, report = (
            cloud.connect(olds["provider"]),
            cloud.rental_of(olds),
            runtime.Row(olds),
        )
        found.expect_account(olds["account"])
        disk = found.disk_of(rental)
        if disk and olds["keep"]:
            month = dollars(round(disk.usd_per_hour * _HOURS_A_MONTH, 2))
            report.warn(
                f"{disk.name} ({disk.size_gb} GB) is kept, and bills "
                f"{dollars(disk.usd_per_hour)} an hour, {month} a month; "
                f"gpunode audit --delete {rental.provider}:volume:{disk.id} deletes it"
            )
            return
        if disk:
            found.delete_disk(disk.id, report)
        found.tidy(rental, None)


LIFECYCLE = VolumeLifecycle()


class Volume(StoredResource, module="gpunode", name="Volume"):
    def __init__(self, rental: Rental, opts: pulumi.ResourceOptions | None = None) -> None:
        assert rental.volume
        inputs = {
            "provider": rental.provider,
            "place": rental.place,
            **rental.volume.model_dump(),
            "context": {"rental": rental.model_dump(exclude={"load"})},
        }
        super().__init__(LIFECYCLE, f"{rental.node}/disk", f"{rental.node}: disk", inputs, opts)
