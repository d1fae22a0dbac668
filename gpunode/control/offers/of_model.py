"""Finds the cheapest machines that one model fits, on every cloud for which there is a key."""

import concurrent.futures
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from gpunode import clouds
from gpunode.clouds.base import Cloud, Offer
from gpunode.clouds.errors import NoKey
from gpunode.clouds.pricing.suitable import remarks
from gpunode.common import Json
from gpunode.common.background import in_background
from gpunode.common.errors import GpunodeError
from gpunode.control.offers.trial import Trial, for_model
from gpunode.models import fit
from gpunode.plan.nodes import NodePlan
from gpunode.spec.loading.load import look_up
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import KeyValue, Place

PATIENCE_SECONDS = 60
_ROWS_A_CLOUD = 3
_LEAST_ENTRIES = 3
_NO_OTHER_CHOICE = ("gpu_count", "max_usd_per_hour")
_CAP_MARGIN = 1.25  # prices move, but a fallback must not cost a multiple of what was shown
_SYSTEM_GB = 10  # the image, logs and compile caches


class Row(TypedDict):
    """One offer of `gpunode offers --model --json`."""

    provider: str
    machine: str
    gpus: str  # such as `2x H100 SXM`
    gpu_memory_gib: float  # of all its GPUs
    usd_per_hour: float
    download_usd: float
    keys: dict[str, KeyValue]  # the entry of `machine` that rents it
    volume: Json | None  # the group's, where the machine's own disk is too small


@dataclass
class Comparison:
    needs: str
    group: Json  # to paste into a stack file; it has no `machine` if nothing fits
    offers: list[Row] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # why a provider has no row
    warnings: list[str] = field(default_factory=list)


def _disk_gb(trial: Trial, node: NodePlan) -> int:
    """Returns the size of a disk that has room for the model, the engine and the system."""
    # Ollama rewrites safetensors and a GGUF in parts, and needs room for both forms.
    is_rewritten = trial.kind == "ollama" and any("hf" in use.query.source for use in node.uses)
    model = node.load.model_bytes / 1e9 * (2.1 if is_rewritten else 1.1)
    return 10 * math.ceil((model + node.needs.software_gb + _SYSTEM_GB) / 10)


def _fitting(cloud: Cloud, node: NodePlan) -> Iterator[Offer]:
    """Yields the offers on which the model has all the memory that it is estimated to need."""
    rental = node.rental
    assert rental
    for offer in cloud.offers(rental):
        verdicts = fit.judge(rental.load.demands, offer.gpus.as_facts() if offer.gpus else [])
        is_roomy = all(verdict.level == "ok" for verdict in verdicts)
        if offer.keys and is_roomy and all(v.level != "fail" for v in remarks(offer, rental)):
            yield offer


def _row(offer: Offer, machine: dict[str, KeyValue], volume: Json | None) -> Row:
    assert offer.gpus
    cap = max(math.ceil(offer.usd_per_hour * _CAP_MARGIN * 20), 1) / 20
    provider = str(machine["provider"])
    return {
        "provider": provider,
        "machine": offer.text,
        "gpus": f"{offer.gpus.number}x {offer.keys.get('gpu', offer.gpus.name)}",
        "gpu_memory_gib": round(offer.gpus.number * offer.gpus.memory_mib / 1024, 1),
        "usd_per_hour": round(offer.usd_per_hour, 6),
        "download_usd": round(offer.download_usd, 6),
        "keys": {"provider": provider, **offer.keys, **machine, "max_usd_per_hour": cap},
        "volume": volume,
    }


def _in_place(provider: str, cloud: Cloud, place: Place, trial: Trial, disk_gb: int) -> list[Row]:
    machine: dict[str, KeyValue] = {"provider": provider, **place}
    usual = cloud.SPEC.model_validate(machine).disk_size_gb
    if usual is not None and usual < disk_gb:
        machine["disk_gb"] = disk_gb

    def is_too_small(offer: Offer) -> bool:
        return 0 < offer.disk_gb < disk_gb

    node = trial.on(machine)
    rows = [_row(o, machine, None) for o in _fitting(cloud, node) if not is_too_small(o)]
    assert node.rental
    if cloud.SPEC.HAS_VOLUMES and any(map(is_too_small, cloud.offers(node.rental))):
        volume = {"size_gb": disk_gb, "keep": False}
        offers = _fitting(cloud, trial.on(machine, volume))
        rows += [_row(offer, machine, volume) for offer in offers if is_too_small(offer)]
    return rows


def _on_cloud(provider: str, cloud: Cloud, trial: Trial, disk_gb: int) -> list[Row]:
    """Returns the cloud's cheapest rows. More of the same card is no other choice."""
    rows: list[Row] = []
    failures: list[GpunodeError] = []
    for place in cloud.markets():
        try:
            rows += _in_place(provider, cloud, place, trial, disk_gb)
        except GpunodeError as error:  # the other regions may do
            failures.append(error)
    if failures and not rows:
        raise failures[0]
    distinct: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row["usd_per_hour"]):
        distinct.setdefault(
            repr([item for item in row["keys"].items() if item[0] not in _NO_OTHER_CHOICE]), row
        )
    return list(distinct.values())[:_ROWS_A_CLOUD]


def _to_paste(rows: list[Row]) -> Json:
    """Takes each cloud's cheapest row, and further ones if those are few."""
    # A volume is the whole group's, and not every cloud has volumes.
    rows = [row for row in rows if not row["volume"]] or rows
    firsts = list({row["provider"]: row for row in reversed(rows)}.values())
    further = [row for row in rows if row not in firsts][: max(_LEAST_ENTRIES - len(firsts), 0)]
    group: Json = {"machine": [row["keys"] for row in rows if row in firsts + further]}
    return group | {"volume": rows[0]["volume"]} if rows[0]["volume"] else group


def _connected(config: Mapping[str, str | None]) -> tuple[dict[str, Cloud], dict[str, str]]:
    """Opens the clouds that tell their prices. It also says why any of them cannot be asked."""
    found, left_out = {}, {}
    keys = {
        provider: spec.API_KEY
        for provider, spec in registry.specs().items()
        if spec.PRICES == "from_cloud" and spec.API_KEY
    }
    for provider, key in keys.items():
        try:
            found[provider] = clouds.connect(provider, functools.partial(look_up, config))
        except NoKey:
            left_out[provider] = f"not asked, since {key.variable} is not set"
    if not found:
        variables = registry.either([key.variable for key in keys.values()])
        raise GpunodeError(f"there is no key for any cloud; set {variables}")
    return found, left_out


def compare(
    model: str, engine: str | None, context: int | None, config: Mapping[str, str | None]
) -> Comparison:
    """Asks all clouds at once. `config` is a stack's, for its keys and mirrors, or empty."""
    connected, left_out = _connected(config)
    trial = for_model(model, engine, context, config)
    node = trial.on()
    [demand], disk_gb = node.load.demands, _disk_gb(trial, node)
    asked = {
        provider: in_background(functools.partial(_on_cloud, provider, cloud, trial, disk_gb))
        for provider, cloud in connected.items()
    }
    concurrent.futures.wait(asked.values(), PATIENCE_SECONDS)
    rows: list[Row] = []
    for provider, answer in asked.items():
        try:
            if not (its := answer.result(0)):
                left_out[provider] = "nothing that fits is in stock"
            rows += its
        except TimeoutError:
            left_out[provider] = f"it has not answered in {PATIENCE_SECONDS} s; try again"
        except GpunodeError as error:
            left_out[provider] = " ".join(error.message.split())
    rows.sort(key=lambda row: row["usd_per_hour"])
    needs = fit.estimate(demand, next(iter(demand.shapes)))
    group = (_to_paste(rows) if rows else {}) | {"engines": {trial.kind: trial.settings}}
    warnings = list(filter(None, [fit.unsure_choice([demand])]))
    return Comparison(needs, group, rows, dict(sorted(left_out.items())), warnings)
