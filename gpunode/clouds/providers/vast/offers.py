"""Searches Vast.ai's marketplace. Replies may break the filters, so each row is checked again."""

import math
from collections.abc import Iterable, Sequence

from gpunode.clouds.base import Offer
from gpunode.clouds.pricing import expiry
from gpunode.clouds.providers.vast.api import OfferRow, Row
from gpunode.common import Json
from gpunode.models import fit, gpu_names, gpus
from gpunode.models.gpus import Gpus
from gpunode.spec.base import plain
from gpunode.spec.providers.images import DEFAULT_IMAGE
from gpunode.spec.providers.rented import KeyValue
from gpunode.spec.providers.vast import VastMachine
from gpunode.state.rental import Rental

HOURS = 8  # the length of rental over which a download's price is spread for the ranking
_MOST_ROWS = 64  # rows count against a daily quota
_SHORTEST_RENTAL_SECONDS = 86_400
_BID_MARGIN = 1.1
_OF_ITS_NAME = 0.93  # the memory that a card reports: 46,068 MiB for the L40's 48 GB
_BEHIND_A_FIREWALL = ["CN"]  # downloads from Hugging Face do not finish there
_CORE = (
    "type",
    "allocated_storage",
    "order",
    "rentable",
    "num_gpus",
    "gpu_name",
    "gpu_ram",
    "gpu_total_ram",
)


def _least_mib(machine: VastMachine) -> int:
    return int(machine.min_vram_gb * 1024 * _OF_ITS_NAME)


def _least_mib_by_name(machine: VastMachine) -> int:
    """Returns the memory that `gpu` asks for. Vast.ai has one name for all sizes of a card."""
    sizes = (card.size_gb if (card := gpu_names.read(name)) else 0 for name in machine.gpu)
    return int(min(sizes, default=0) * 1024 * _OF_ITS_NAME)


def _has_another_size(row: Row, machine: VastMachine) -> bool:
    name, memory_gb = row.gpu_name or "", (row.gpu_ram or 0) / 1024
    for_it = [written for written in machine.gpu if gpu_names.matches(written, name)]
    return bool(for_it) and not any(gpu_names.matches(w, name, memory_gb) for w in for_it)


def _shunned(rental: Rental) -> list[str]:
    return (
        [] if rental.machine_as(VastMachine).countries or rental.is_mirrored else _BEHIND_A_FIREWALL
    )


def query(rental: Rental, names: list[str]) -> Json:
    """Builds the search. Here and below, `names` are Vast.ai's own for the machine's `gpu`."""
    machine = rental.machine_as(VastMachine)
    least = {
        "gpu_ram": max(_least_mib(machine), _least_mib_by_name(machine)),
        "disk_space": machine.disk_gb,
        "inet_down": machine.min_download_mbps,
        "inet_up": machine.min_upload_mbps,
        "reliability": machine.min_reliability,
        "duration": _SHORTEST_RENTAL_SECONDS,
        "driver_version": rental.requirements.oldest_driver() * 1_000_000,
        "compute_cap": round(float(rental.requirements.oldest_capability or 0) * 100),
    }
    if rental.is_sized_by_models:
        least["gpu_total_ram"] = int(fit.total_need(rental.load.demands) / 2**20)
    among: dict[str, Sequence[str | int]] = {"gpu_name": names, "geolocation": machine.countries}
    equal: Json = {"rentable": True, "rented": False, "external": False, "gpu_arch": "nvidia"}
    equal |= {"verified": True} if machine.verified else {}
    if len(counts := rental.gpu_counts) == 1:
        equal["num_gpus"] = counts[0]
    else:
        among["num_gpus"] = counts
    return {
        **{key: {"gte": value} for key, value in least.items() if value},
        **{key: {"in": values} for key, values in among.items() if values},
        **({"geolocation": {"notin": shunned}} if (shunned := _shunned(rental)) else {}),
        **{key: {"eq": value} for key, value in equal.items()},
        "type": "bid" if machine.spot else "on-demand",
        "allocated_storage": machine.disk_gb,
        "order": [["dph_total", "asc"]],
        # Where the models choose, the cheapest rows are often many small GPUs that do not fit.
        "limit": _MOST_ROWS
        if rental.is_sized_by_models
        else min(_MOST_ROWS, 14 + 2 * rental.count),
    }


def widened(narrow: Json) -> Json:
    """Drops the lesser filters, since some combinations of them hide offers that fit."""
    return {key: narrow[key] for key in _CORE if key in narrow} | {"limit": _MOST_ROWS}


def shortfall(row: Row, rental: Rental, names: list[str]) -> str | None:
    machine = rental.machine_as(VastMachine)
    if (
        (names and plain(row.gpu_name or "") not in map(plain, names))
        or _has_another_size(row, machine)
        or row.num_gpus not in rental.gpu_counts
        or (row.gpu_ram or 0) < _least_mib(machine)
    ):
        return f"it has {row.num_gpus}x {row.gpu_name}"
    if (row.disk_space or 0) < 0.98 * machine.disk_gb:
        return f"it has {row.disk_space or 0:g} GB of disk"
    return None


def _capability(row: OfferRow) -> str:
    return f"{row.compute_cap / 100:.1f}" if row.compute_cap else ""


def _fits(row: OfferRow, rental: Rental, names: list[str]) -> bool:
    machine, driver = rental.machine_as(VastMachine), (row.driver_version or "").partition(".")[0]
    country = (row.geolocation or "").rpartition(",")[2].strip().upper()
    oldest_driver = rental.requirements.oldest_driver(_capability(row))
    return (
        not shortfall(row, rental, names)
        and row.rentable is not False
        and row.gpu_arch in (None, "nvidia")
        and (row.duration or math.inf) >= _SHORTEST_RENTAL_SECONDS
        and (row.inet_down or 0) >= machine.min_download_mbps
        and (row.inet_up or 0) >= machine.min_upload_mbps
        and (row.reliability or row.reliability2 or 0) >= machine.min_reliability
        and (row.verification == "verified" or not machine.verified)
        and (country in machine.countries or not machine.countries)
        and country not in _shunned(rental)
        and (int(driver) if driver.isdigit() else 0) >= oldest_driver
    )


def _keys(row: OfferRow, machine: VastMachine) -> dict[str, KeyValue]:
    memory_mib = row.gpu_ram or 0
    name = gpu_names.short_name(row.gpu_name or "", memory_mib / 1024)
    keys: dict[str, KeyValue] = {"gpu": name} if name else {}
    # Hosts also sell cards with more memory than their name says.
    if not (usual := gpus.by_name(name, 1)) or usual.memory_mib < _OF_ITS_NAME * memory_mib:
        keys["min_vram_gb"] = round(memory_mib / 1024)
    if (count := row.num_gpus or 1) > 1:
        keys["gpu_count"] = count
    return keys | {"spot": True} if machine.spot else keys


def _offer(row: OfferRow, rental: Rental) -> Offer | None:
    machine, bid = rental.machine_as(VastMachine), None
    if machine.spot and row.min_bid is not None:
        bid = max(math.ceil(row.min_bid * _BID_MARGIN * 1000) / 1000, 0.001)
    if (hourly := bid if machine.spot else row.dph_base) is None:
        return None
    disk = (row.storage_cost or 0) * machine.disk_gb / 720
    text = f"{row.num_gpus}x {row.gpu_name} in {row.geolocation or 'an unknown place'}"
    traffic = (row.inet_down_cost or 0) * rental.download_gb
    return Offer(
        str(row.id),
        text,
        hourly + disk,
        host=str(row.machine_id or row.id),
        download_usd=traffic,
        details=bid,
        gpus=Gpus(row.gpu_name or "GPU", row.num_gpus or 0, row.gpu_ram or 0, _capability(row)),
        parked_usd_per_hour=disk,
        image=machine.image or DEFAULT_IMAGE,
        driver=row.driver_version or "",
        ends=row.end_date,
        keys=_keys(row, machine),
    )


def ranked(rows: Iterable[OfferRow], rental: Rental, names: list[str]) -> list[Offer]:
    """Sorts the fitting offers by cost. Those that end within a week come last."""
    offers = filter(None, (_offer(row, rental) for row in rows if _fits(row, rental, names)))
    return sorted(
        offers, key=lambda o: (expiry.is_near(o.ends), o.usd_per_hour * HOURS + o.download_usd)
    )
