"""Asks a cloud what one entry of a `machine` list could rent now."""

from typing import NamedTuple

from gpunode.clouds import Connect
from gpunode.clouds.base import Cloud, Offer
from gpunode.clouds.capabilities import Disk, SupportsVolumes
from gpunode.clouds.errors import CloudError, InvalidRequest, NoStock
from gpunode.clouds.pricing import budget
from gpunode.clouds.pricing.suitable import suitable
from gpunode.models import gpus
from gpunode.state.rental import Rental


class Prospect(NamedTuple):
    """Has the best offer, or else the reason why there is none."""

    offer: Offer | None = None
    error: CloudError | None = None
    has_volume: bool = False  # whether the node's volume exists, and this entry can have it

    @property
    def is_unanswered(self) -> bool:
        return bool(self.error) and not isinstance(self.error, NoStock | budget.TooDear)


def entry_name(index: int | str, rental: Rental) -> str:
    """Names an entry for a message, as in `machine[1] on RunPod`."""
    return f"machine[{index}] on {rental.machine.TITLE}"


def volume_of(cloud: Cloud, rental: Rental, known_id: str | None = None) -> Disk | None:
    return SupportsVolumes.of(cloud).disk_of(rental, known_id) if rental.volume else None


def is_in_reach(cloud: Cloud, disk: Disk | None, rental: Rental) -> bool:
    return disk is not None and SupportsVolumes.of(cloud).is_in_reach(disk, rental)


def best_offer(cloud: Cloud, rental: Rental) -> Offer:
    return budget.within_cap(suitable(cloud.offers(rental), rental), rental)[0]


def _judge_by_name(rental: Rental) -> None:
    """Holds the written GPUs against the models, so that being sold out hides no misfit."""
    written, count = rental.shape.get("gpu") or [], max(rental.gpu_counts)
    names = written if isinstance(written, list) else [str(written)]
    cards = [gpus.largest_meant_by(name, count) for name in names]
    if all(cards) and not rental.shape.get("min_vram_gb"):  # a host may have enlarged a card
        suitable([Offer("", f"{count}x {c.name}", 0, gpus=c) for c in cards if c], rental)


def of(rental: Rental, connect: Connect) -> Prospect:
    """Raises InvalidRequest for an entry that could never serve the node."""
    has_volume = False
    try:
        cloud = connect(rental.provider, rental.place)
        has_volume = is_in_reach(cloud, volume_of(cloud, rental), rental)
        return Prospect(best_offer(cloud, rental), has_volume=has_volume)
    except CloudError as error:
        if isinstance(error, InvalidRequest) and not isinstance(error, NoStock | budget.TooDear):
            raise
        _judge_by_name(rental)
        return Prospect(error=error, has_volume=has_volume)
