"""Lambda's instance types, regions and images. An offer is a type in a region."""

import re
from typing import NamedTuple

from gpunode.clouds import gpu_choice, pace
from gpunode.clouds.base import Offer
from gpunode.clouds.errors import InvalidRequest
from gpunode.clouds.providers.lambda_cloud import firewall
from gpunode.clouds.providers.lambda_cloud.api import (
    Image,
    InstanceType,
    LambdaApi,
    Region,
    Stock,
    Vm,
)
from gpunode.common.errors import suggestion
from gpunode.models import gpu_names, gpus
from gpunode.spec.providers.lambda_cloud import LambdaMachine
from gpunode.spec.providers.rented import KeyValue
from gpunode.state.rental import Rental
from gpunode.state.requirements import glibc_of

# Those with a driver, the best first. Lambda Stack adds only frameworks that no engine uses.
_FAMILIES = ("gpu-base-24-04", "lambda-stack-24-04", "gpu-base-22-04", "lambda-stack-22-04")
_FOR_EVER = float("inf")


class Launch(NamedTuple):
    """What an offer leads to in the launch call."""

    instance_type: str
    region: str
    family: str


def _memory_gb(kind: InstanceType) -> float:
    found = re.search(r"(\d+) ?GB", kind.gpu_description)
    return int(found[1]) if found else 0


def _gpus(kind: InstanceType) -> gpus.Gpus | None:
    return gpus.by_name(kind.gpu_description, kind.gpus, _memory_gb(kind)) if kind.gpus else None


def _keys(kind: InstanceType) -> dict[str, KeyValue]:
    if not (kind.gpus and gpu_names.read(kind.gpu_description)):
        return {"instance_type": kind.name}
    count: dict[str, KeyValue] = {"gpu_count": kind.gpus} if kind.gpus > 1 else {}
    return {"gpu": gpu_names.short_name(kind.gpu_description), **count}


def _system(family: str) -> str:
    """Names a family with its Ubuntu release, from which shared code knows its glibc."""
    release = re.search(r"-(\d\d)-(\d\d)$", family)
    return f"{family} (Ubuntu {release[1]}.{release[2]})" if release else family


def _named(kinds: list[InstanceType], rental: Rental) -> list[InstanceType]:
    """Returns the types that the machine's keys allow, in stock or not."""
    machine = rental.machine_as(LambdaMachine)
    if name := machine.instance_type:
        if found := [kind for kind in kinds if kind.name == name]:
            return found
        fix = suggestion(name, (kind.name for kind in kinds))
        raise InvalidRequest(f"Lambda has no instance type {name}; {fix}")
    kinds = [kind for kind in kinds if kind.gpus]
    if not machine.gpu:
        if not rental.is_sized_by_models:
            raise InvalidRequest(
                "the size of no model is known to choose a machine by; write gpu or instance_type"
            )
        return [kind for kind in kinds if _gpus(kind) and kind.gpus in rental.gpu_counts]
    sold = {kind.gpu_description: _memory_gb(kind) for kind in kinds}
    cards = gpu_choice.select(machine.gpu, sold, machine.TITLE)
    kinds = [kind for kind in kinds if kind.gpu_description in cards]
    if found := [kind for kind in kinds if kind.gpus == machine.gpu_count]:
        return found
    counts = " or ".join(map(str, sorted({kind.gpus for kind in kinds})))
    raise gpu_choice.NotSold(
        f"Lambda has no machine with {machine.gpu_count}x {' or '.join(machine.gpu)}; "
        f"write a gpu_count of {counts}"
    )


def _expect_runnable(kind: InstanceType, rental: Rental, family: str = "") -> None:
    """Holds an arm64 machine to its own builds. Shared code judges by those for x86-64."""
    if not kind.is_arm64:
        return
    card, requirements = _gpus(kind), rental.requirements.on("arm64")
    name, capability = (card.name, card.capability) if card else ("", "")
    refusal = rental.requirements.against_arm64(is_asked_for=not rental.leaves_gpu_open)
    if refusal := refusal or requirements.refusal(name, capability, "", glibc_of(_system(family))):
        raise InvalidRequest(f"{kind.name} is an arm64 machine, and will not do: {refusal}")


class Catalog:
    def __init__(self, api: LambdaApi) -> None:
        self._stock = pace.SingleFlightCache(lambda: api.read(dict[str, Stock], "/instance-types"))
        self._regions = pace.SingleFlightCache(lambda: list(api.rows(Region, "/regions")))
        self._images = pace.SingleFlightCache(lambda: list(api.rows(Image, "/images")))

    def _expect_known_names(self, rental: Rental) -> None:
        machine = rental.machine_as(LambdaMachine)
        if region := machine.region:
            regions = [found.name for found in self._regions.get(_FOR_EVER)]
            if region not in regions:
                raise InvalidRequest(
                    f"Lambda has no region {region}; {suggestion(region, regions)}"
                )
        if family := machine.image:
            families = {image.family for image in self._images.get(_FOR_EVER)}
            if family not in families:
                fix = suggestion(family, families)
                raise InvalidRequest(f"Lambda has no image family {family}; {fix}")
            if family.startswith("ubuntu-") and rental.needs_gpu and not rental.installs_driver:
                raise InvalidRequest(
                    f"{family} has no NVIDIA driver; write driver: {{install: true}}, "
                    "or remove image"
                )

    def _family(self, kind: InstanceType, region: str, rental: Rental) -> str:
        architecture = "arm64" if kind.is_arm64 else "x86_64"
        images = self._images.get(_FOR_EVER)
        there = {i.family for i in images if (i.region, i.architecture) == (region, architecture)}
        written = rental.machine_as(LambdaMachine).image
        if found := next((f for f in ([written] if written else _FAMILIES) if f in there), None):
            return found
        fix = f"write image: {min(there)}" if there else "choose another region"
        what = f"image {written}" if written else "image with a driver"
        raise InvalidRequest(f"{region} has no {what} for {kind.name}; {fix}")

    def _offer(self, kind: InstanceType, region: str, rental: Rental, extra_usd: float) -> Offer:
        firewall.expect_guarded(region, rental)
        family = self._family(kind, region, rental)
        _expect_runnable(kind, rental, family)
        return Offer(
            f"{kind.name}@{region}",
            f"{kind.name}{' (arm64)' * kind.is_arm64} in {region}",
            kind.price_cents_per_hour / 100 + extra_usd,
            details=Launch(kind.name, region, family),
            gpus=_gpus(kind),
            disk_gb=kind.storage_gib,
            image=_system(family),
            keys=_keys(kind),
        )

    def _runnable(self, stock: dict[str, Stock], rental: Rental) -> set[str]:
        """Names the types that would do. It is an error if none would, whatever the stock."""
        found, problems = set(), []
        for kind in _named([entry.instance_type for entry in stock.values()], rental):
            try:
                _expect_runnable(kind, rental)
                found.add(kind.name)
            except InvalidRequest as problem:
                problems.append(problem)
        if problems and not found:
            raise problems[0]
        return found

    def offers(
        self, rental: Rental, only_in: str | None, extra_usd: float, oldest: float
    ) -> tuple[list[Offer], list[InvalidRequest]]:
        """Returns the offers, the best first, and why any others that are in stock will not do."""
        stock, offers, problems = self._stock.get(oldest), [], []
        names = self._runnable(stock, rental)
        self._expect_known_names(rental)
        for entry in (entry for entry in stock.values() if entry.instance_type.name in names):
            for region in (found.name for found in entry.regions_with_capacity_available):
                try:
                    if only_in in (None, region):
                        offers.append(self._offer(entry.instance_type, region, rental, extra_usd))
                except InvalidRequest as problem:
                    problems.append(problem)
        offers.sort(key=lambda o: (o.usd_per_hour, o.details.region in firewall.UNGUARDED, o.id))
        return offers, problems

    def satisfied_keys(self, vm: Vm, family: str, rental: Rental) -> set[str]:
        machine, kind = rental.machine_as(LambdaMachine), vm.instance_type
        self._expect_known_names(rental)
        keys = {"region"} if machine.region in (None, vm.region) else set()
        keys |= {"image"} if machine.image in (None, family) else set()
        if rental.leaves_gpu_open:  # the preflight says whether the models fit
            is_met = kind.gpus in rental.gpu_counts
        else:  # its own type may have been withdrawn since
            kinds = [kind, *(entry.instance_type for entry in self._stock.get(60).values())]
            is_met = kind in _named(kinds, rental)
        return keys | {"instance_type", "gpu", "gpu_count"} if is_met else keys
