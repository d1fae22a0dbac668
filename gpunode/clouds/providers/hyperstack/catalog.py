"""Hyperstack's flavors, images and prices."""

import contextlib

from gpunode.clouds import gpu_choice, pace
from gpunode.clouds.base import Offer
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.clouds.providers.hyperstack import images as hyperstack_images
from gpunode.clouds.providers.hyperstack.api import Flavor, HyperstackApi, Image, Price, Size, Vm
from gpunode.common.errors import suggestion
from gpunode.models import gpu_names, gpus
from gpunode.spec.base import plain
from gpunode.spec.providers.hyperstack import HyperstackMachine
from gpunode.spec.providers.rented import KeyValue
from gpunode.state.rental import Rental

_FOR_EVER = float("inf")


def _has_words(gpu: str, wanted: str) -> bool:
    """Says whether the name is some whole words of Hyperstack's, such as `SXM5`."""
    words = gpu.lower().split("-")
    spans = ("".join(words[a:b]) for a in range(len(words)) for b in range(a + 1, len(words) + 1))
    return plain(wanted) in spans


def _is_meant(gpu: str, wanted: str) -> bool:
    """Goes by the card where both names are known ones, and else by their words."""
    if gpu_names.read(gpu) and gpu_names.read(wanted):
        return gpu_names.matches(wanted, gpu)
    return _has_words(gpu, wanted)


def _with_gpu(flavors: list[Flavor], region: str, wanted: str) -> list[Flavor]:
    anywhere = [flavor for flavor in flavors if _is_meant(flavor.gpu or "", wanted)]
    if found := [flavor for flavor in anywhere if flavor.region_name.upper() == region]:
        return found
    if others := sorted({flavor.region_name for flavor in anywhere}):
        raise gpu_choice.NotSold(f"{region} has no GPU {wanted}; it is in {', '.join(others)}")
    there = [flavor for flavor in flavors if flavor.region_name.upper() == region]
    names = gpu_choice.select([wanted], {flavor.gpu for flavor in there if flavor.gpu}, region)
    return [flavor for flavor in there if flavor.gpu in names]


def _is_spot(flavor: Size) -> bool:
    return flavor.name.endswith("-spot")


def can_hibernate(flavor: Size, region: str | None) -> bool:
    """Goes by the flavor's flag and by Hyperstack's documentation, which rules out more."""
    gpu = (flavor.gpu or "").upper()
    is_ruled_out = not gpu or "A4000" in gpu or (region == "US-1" and "H100-80G-SXM5" in gpu)
    return not (flavor.no_hibernation or is_ruled_out or _is_spot(flavor))


def _able_to_park(flavors: list[Flavor]) -> list[Flavor]:
    able = [flavor for flavor in flavors if can_hibernate(flavor, flavor.region_name.upper())]
    if flavors and not able:
        raise InvalidRequest(
            f"{flavors[0].name} cannot hibernate, and a stopped VM bills in full; choose another "
            "flavor, or do without parking and write then: destroy in limits"
        )
    return able


def _gpus(flavor: Flavor) -> gpus.Gpus | None:
    return gpus.in_label(flavor.gpu or "", flavor.gpu_count or 1)


def _fitting(flavors: list[Flavor], rental: Rental) -> list[Flavor]:
    machine = rental.machine_as(HyperstackMachine)
    region, spot = machine.region, machine.spot
    if not (there := [flavor for flavor in flavors if flavor.region_name.upper() == region]):
        fix = suggestion(region, (flavor.region_name for flavor in flavors))
        raise InvalidRequest(f"Hyperstack has no region {region}; {fix}")
    if name := machine.flavor:
        name = f"{name.removesuffix('-spot')}-spot" if spot else name
        if found := [flavor for flavor in there if plain(flavor.name) == plain(name)]:
            return found
        raise InvalidRequest(
            f"{region} has no flavor {name}; {suggestion(name, (f.name for f in there))}"
        )
    if not machine.gpu:
        if not rental.is_sized_by_models:
            raise InvalidRequest(
                "the size of no model is known to choose a machine by; write flavor or gpu"
            )
        known = [flavor for flavor in there if _gpus(flavor) and _is_spot(flavor) == spot]
        return [flavor for flavor in known if flavor.gpu_count in rental.gpu_counts]
    gpu, count = machine.gpu, machine.gpu_count
    with_gpu = _with_gpu(flavors, region, gpu)
    if found := [f for f in with_gpu if f.gpu_count == count and _is_spot(f) == spot]:
        return found
    names = ", ".join(flavor.name for flavor in with_gpu)
    raise gpu_choice.NotSold(
        f"{region} has no {'spot ' * spot}flavor with {count}x {gpu}; it has {names}"
    )


def _keys(flavor: Flavor) -> dict[str, KeyValue]:
    keys: dict[str, KeyValue] = {"region": flavor.region_name.upper()}
    if not (flavor.gpu and gpu_names.read(flavor.gpu)):
        return keys | {"flavor": flavor.name}
    keys["gpu"] = gpu_names.short_name(flavor.gpu)
    if (count := flavor.gpu_count or 1) > 1:
        keys["gpu_count"] = count
    return keys | {"spot": True} if _is_spot(flavor) else keys


class Catalog:
    def __init__(self, api: HyperstackApi) -> None:
        self._api = api
        self._prices = pace.SingleFlightCache(
            lambda: api.parse(list[Price], api.read("/pricebook"))
        )
        self._flavors: pace.SingleFlightCache[list[Flavor]] = pace.SingleFlightCache(
            lambda: api.grouped(Flavor, api.read("/core/flavors"), "data", "flavors")
        )
        self._images: pace.SingleFlightCache[list[Image]] = pace.SingleFlightCache(
            lambda: api.grouped(Image, api.read("/core/images"), "images", "images")
        )

    def regions(self) -> list[str]:
        return sorted({flavor.region_name.upper() for flavor in self._flavors.get(60)})

    def rate(self, name: str) -> float:
        for row in self._prices.get(_FOR_EVER):
            if row.name.lower() == name.lower():
                return row.value
        raise CloudError(f"Hyperstack lists no price for {name}; choose another flavor")

    def flavor_price(self, size: Size) -> float:
        if size.gpu:
            return self.rate(size.gpu) * (size.gpu_count or 1)
        amounts = {"vCPU": size.cpu, "RAM": size.ram, "hypervisor-local-storage": size.disk}
        return sum(self.rate(f"{name} (cpu-only-flavors)") * n for name, n in amounts.items())

    def volume_price(self, size_gb: float) -> float:
        return self.rate("Cloud-SSD") * size_gb if size_gb else 0

    def price(
        self, size: Size | None, volume_gb: float, has_address: bool, is_parked: bool
    ) -> float:
        """Adds up a VM's hourly price. A hibernated one's root disk bills like a volume."""
        own = size and (self.volume_price(size.disk) if is_parked else self.flavor_price(size))
        address = self.rate("PublicIP") if has_address else 0
        return (own or 0) + address + self.volume_price(volume_gb)

    def _with_images(self, flavors: list[Flavor], rental: Rental) -> list[tuple[Flavor, Image]]:
        """Pairs each flavor that has an image with it. It is an error if none has one."""
        images, found, problems = self._images.get(_FOR_EVER), [], []
        for flavor in flavors:
            try:
                found.append((flavor, hyperstack_images.choose(flavor, images, rental)))
            except InvalidRequest as problem:
                problems.append(problem)
        if problems and not found:
            raise problems[0]
        return found

    def _has_image(self, vm: Vm, fitting: list[Flavor], rental: Rental) -> bool:
        if written := rental.machine_as(HyperstackMachine).image:
            if plain(written) == plain(vm.image or ""):  # it may have been withdrawn since
                return True
            self._with_images(fitting, rental)  # names a misspelling
            return False
        own = [flavor for flavor in fitting if vm.flavor and flavor.name == vm.flavor.name]
        with contextlib.suppress(InvalidRequest):
            return any(image.name == vm.image for _, image in self._with_images(own, rental))
        return False

    def satisfied_keys(self, vm: Vm, rental: Rental) -> set[str]:
        keys, flavors = set(), self._flavors.get(60)
        if rental.leaves_gpu_open:  # the preflight says whether the models fit
            region = rental.machine_as(HyperstackMachine).region
            fitting = [f for f in flavors if f.region_name.upper() == region]
        else:
            fitting = _fitting(flavors, rental)
        if vm.flavor and rental.leaves_gpu_open:
            keys |= {"flavor", "gpu"}
            keys |= {"gpu_count"} if vm.flavor.gpu_count in rental.gpu_counts else set()
        elif vm.flavor and vm.flavor.name in (flavor.name for flavor in fitting):
            keys |= {"flavor", "gpu", "gpu_count", "spot"}
        return keys | {"image"} if self._has_image(vm, fitting, rental) else keys

    def offers(self, rental: Rental, oldest: float) -> list[Offer]:
        machine = rental.machine_as(HyperstackMachine)
        flavors = _fitting(self._flavors.get(oldest), rental)
        flavors = _able_to_park(flavors) if rental.parking.is_planned else flavors
        volume_gb, has_address = rental.volume.size_gb if rental.volume else 0, machine.public_ip
        keeps_address = has_address and rental.parking.keeps_address
        offers = [
            Offer(
                f.name,
                f"{f.name} in {f.region_name}",
                self.price(f, volume_gb, has_address, is_parked=False),
                gpus=_gpus(f),
                disk_gb=f.disk,
                parked_usd_per_hour=self.price(f, volume_gb, keeps_address, is_parked=True),
                image=image.name,
                driver=image.driver,
                keys=_keys(f),
            )
            for f, image in self._with_images(flavors, rental)
            if f.stock_available
        ]
        return sorted(offers, key=lambda offer: offer.usd_per_hour)
