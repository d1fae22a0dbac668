"""RunPod's offers. Each is a type of GPU in a data center, and its stock is only a hint."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gpunode.clouds import gpu_choice, pace
from gpunode.clouds.base import Offer
from gpunode.clouds.errors import InvalidRequest
from gpunode.clouds.providers.runpod import prices, storage
from gpunode.clouds.providers.runpod.api import GpuType, RunPodApi, Volume
from gpunode.common.errors import suggestion
from gpunode.common.software import cuda
from gpunode.common.software.versions import is_older
from gpunode.models import gpu_names, gpus
from gpunode.spec.providers.images import DEFAULT_IMAGE
from gpunode.spec.providers.rented import KeyValue
from gpunode.spec.providers.runpod import LARGEST_MOUNT_GB, SMALLEST_MOUNT_GB, RunPodMachine
from gpunode.state.rental import Rental

_LEVELS = {"HIGH": 0, "MEDIUM": 1, "LOW": 2}  # the likeliest first
_CUDA_VERSIONS = [f"{major}.{minor}" for major in range(12, 20) for minor in range(10)]
_CATALOG_SECONDS = 600


class Placement(NamedTuple):
    """What a create call needs of an offer."""

    gpu_id: str
    gpu_count: int
    oldest_cuda: str
    data_center: str  # empty if RunPod may choose
    has_volumes: bool


def oldest_cuda(rental: Rental, gpu_id: str = "") -> str:
    """Returns the CUDA version of the engines' oldest driver, since RunPod names no drivers."""
    card = gpus.by_name(gpu_id, 1)
    if not (driver := rental.requirements.oldest_driver(card.capability if card else "")):
        return ""
    new_enough = (v for v in _CUDA_VERSIONS if cuda.drivers(v)[cuda.OTHERS] >= driver)
    return next(new_enough, _CUDA_VERSIONS[-1])


def _has_cuda(kind: GpuType, oldest: str) -> bool:
    versions = kind.cuda_versions
    return not versions or any(v.available and not is_older(v.version, oldest) for v in versions)


def _offer(kind: GpuType, place: Placement, rental: Rental, volume: Volume | None) -> Offer:
    machine, size = rental.machine_as(RunPodMachine), storage.size_gb(rental)
    if volume and volume.data_center == place.data_center:
        size = volume.size if rental.volume else max(volume.size, size)
    persistent_gb = 0 if place.has_volumes else size
    running, parked = (
        prices.pod_disks(machine.container_disk_gb, persistent_gb, is_parked)
        + prices.network_volume(size - persistent_gb)
        for is_parked in (False, True)
    )
    name, count = gpu_names.short_name(kind.id, kind.memory), place.gpu_count
    keys: dict[str, KeyValue] = {"gpu": name} | ({"gpu_count": count} if count > 1 else {})
    found = gpus.by_name(kind.id, count, kind.memory)
    return Offer(
        f"{count}x {kind.id} in {place.data_center}",
        f"{count}x {name} in {place.data_center or 'any data center'}",
        count * (kind.price.secure or 0) + running,
        details=place,
        gpus=found and found._replace(name=name),
        parked_usd_per_hour=parked,
        image=machine.image or DEFAULT_IMAGE,
        keys=keys,
        site=place.data_center,
    )


class Catalog:
    def __init__(self, api: RunPodApi) -> None:
        self._api = api
        self._types = pace.SingleFlightCache(api.gpu_types)
        self._data_centers = pace.SingleFlightCache(api.data_centers)
        self._stock: dict[tuple[int, str], pace.SingleFlightCache[list[GpuType]]] = {}

    def gpu_type(self, gpu_id: str) -> GpuType | None:
        return next((k for k in self._types.get(_CATALOG_SECONDS) if k.id == gpu_id), None)

    def _wanted_ids(self, machine: RunPodMachine) -> list[str]:
        sold = {
            kind.id: kind.memory
            for kind in self._types.get(_CATALOG_SECONDS)
            if kind.secure and kind.price.secure and kind.manufacturer == "NVIDIA"
        }
        named = gpu_choice.select(machine.gpu, sold, RunPodMachine.TITLE)
        whole = [gpu_id for gpu_id in sold if "MIG" not in gpu_id.split()]
        return [gpu_id for gpu_id in named or whole if sold[gpu_id] >= machine.min_vram_gb]

    def _allowed(self, rental: Rental, volume: Volume | None) -> dict[str, bool]:
        """Returns the data centers that the node may be in, and whether each has volumes."""
        machine = rental.machine_as(RunPodMachine)
        known = {
            center.id: "STANDARD" in center.network_volume_types
            for center in self._data_centers.get(_CATALOG_SECONDS)
        }
        for name in machine.region:
            if name not in known:
                raise InvalidRequest(f"RunPod has no region {name}; {suggestion(name, known)}")
        allowed = {name: known[name] for name in machine.region or known}
        if volume:
            home = volume.data_center
            is_allowed = home in machine.region or not machine.region
            if machine.disposable and not rental.volume:
                return allowed | ({home: True} if is_allowed else {})
            if not is_allowed:
                other = "name another volume" if rental.volume else "write disposable: true"
                raise InvalidRequest(
                    f"the node's volume {volume.id} is in {home}; add that region, or {other}"
                )
            return {home: True}
        if not rental.volume:
            return allowed
        if not SMALLEST_MOUNT_GB <= rental.volume.size_gb <= LARGEST_MOUNT_GB:
            sizes = f"{SMALLEST_MOUNT_GB} to {LARGEST_MOUNT_GB} GB"
            raise InvalidRequest(f"a volume on RunPod has {sizes}; change volume.size_gb")
        if not any(allowed.values()):
            having = ", ".join(name for name in known if known[name])
            raise InvalidRequest(
                f"RunPod has no volumes in {' or '.join(allowed)}; remove volume, or use one of: "
                f"{having}"
            )
        return {name: True for name in allowed if allowed[name]}

    def _in_stock(self, rental: Rental, oldest: float) -> Iterator[tuple[GpuType, int]]:
        wanted = self._wanted_ids(rental.machine_as(RunPodMachine))
        for count in rental.gpu_counts:
            query = (count, oldest_cuda(rental))
            fresh = pace.SingleFlightCache(functools.partial(self._api.gpu_types, *query))
            for kind in self._stock.setdefault(query, fresh).get(oldest):
                if kind.id in wanted and count <= (kind.max_count.secure or count):
                    yield kind, count

    def offers(self, rental: Rental, volume: Volume | None, oldest: float) -> list[Offer]:
        """`volume` is the one that holds the node's data, if there is one."""
        allowed, ranked = self._allowed(rental, volume), []
        is_tied = bool(rental.machine_as(RunPodMachine).region or rental.volume or volume)
        for kind, count in self._in_stock(rental, oldest):
            if not _has_cuda(kind, version := oldest_cuda(rental, kind.id)):
                continue
            if kind.data_centers is None:  # only a create call tells where the stock is
                levels = dict.fromkeys(allowed if is_tied else [""], kind.availability or "NONE")
            else:
                levels = {s.id: s.availability for s in kind.data_centers if s.id in allowed}
            for name in (name for name in levels if levels[name] in _LEVELS):
                place = Placement(kind.id, count, version, name, allowed.get(name, False))
                offer = _offer(kind, place, rental, volume)
                moves = bool(volume and volume.data_center != name)
                rank = (round(offer.usd_per_hour, 6), moves, _LEVELS[levels[name]], offer.id)
                ranked.append((rank, offer))
        return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]
