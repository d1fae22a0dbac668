"""Asks a cloud what one entry of a `machine` list could rent now."""

from typing import NamedTuple

from gpunode.clouds import Connect
from gpunode.clouds.base import Cloud, Offer
from gpunode.clouds.capabilities import Disk, SupportsValidation, SupportsVolumes
from gpunode.clouds.errors import CloudError, InvalidRequest, NoStock
from gpunode.clouds.gpu_choice import NotSold
from gpunode.clouds.pricing import budget
from gpunode.clouds.pricing.forecast import UNKNOWN_TOKEN
from gpunode.clouds.pricing.suitable import suitable
from gpunode.models import gpus
from gpunode.models.gpus import Gpus
from gpunode.state.rental import Rental

_SAME_SIZE = 1.1  # clouds round a card's memory in their own ways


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


def _largest_named(rental: Rental) -> list[Gpus]:
    """Returns the largest GPUs that each written name stands for, or none if any is not known."""
    written, count = rental.shape.get("gpu") or [], max(rental.gpu_counts)
    names = written if isinstance(written, list) else [str(written)]
    found = [gpus.largest_meant_by(name, count) for name in names]
    is_known = all(found) and not rental.shape.get("min_vram_gb")  # a host may enlarge a card
    return [one for one in found if one] if is_known else []


def _may_get_larger(offers: list[Offer], rental: Rental) -> bool:
    if rental.leaves_gpu_open or rental.shape.get("min_vram_gb"):
        return True
    most = max(offer.gpus.memory_mib if offer.gpus else 0 for offer in offers)
    return any(named.memory_mib > _SAME_SIZE * most for named in _largest_named(rental))


def best_offer(cloud: Cloud, rental: Rental) -> Offer:
    offers = cloud.offers(rental)
    try:
        offers = suitable(offers, rental)
    except InvalidRequest as error:
        if _may_get_larger(offers, rental):
            raise NotSold(f"none in stock will do, since {error}") from None
        raise
    return budget.within_cap(offers, rental)[0]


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
        # Being sold out must hide no misfit.
        named = _largest_named(rental)
        suitable([Offer("", f"{one.number}x {one.name}", 0, gpus=one) for one in named], rental)
        return Prospect(error=error, has_volume=has_volume)


def validate(rental: Rental, connect: Connect) -> None:
    """Checks what does not show in an entry's offers, for a node that is not on its cloud."""
    if isinstance(cloud := connect(rental.provider, rental.place), SupportsValidation):
        cloud.validate([rental], UNKNOWN_TOKEN)
