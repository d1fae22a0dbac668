"""Chooses a flavor's image. An image may be restricted to some flavors, and the other way round."""

from gpunode.clouds.errors import InvalidRequest
from gpunode.clouds.providers.hyperstack.api import Flavor, Image
from gpunode.common.errors import suggestion
from gpunode.models import gpus
from gpunode.spec.base import match
from gpunode.spec.providers.hyperstack import HyperstackMachine
from gpunode.state.rental import Rental
from gpunode.state.requirements import glibc_of

# Those on which a driver can be installed, the best last.
_USUAL = ("Ubuntu Server 22.04 LTS", "Ubuntu Server 24.04 LTS")


def _objections(flavor: Flavor, image: Image) -> set[str | None]:
    """Returns what restricts this pair: `hard` blocks the create call, and `soft` only advises."""
    found = set()
    if flavor.name not in (link.flavor_name for link in image.flavors or []):
        found.add(image.restriction)
    if image.name not in (link.image_name for link in flavor.images or []):
        found.add(flavor.restriction)
    return found


def _allowed(flavor: Flavor, images: list[Image]) -> list[Image]:
    there = (image for image in images if image.region_name.upper() == flavor.region_name.upper())
    return [image for image in there if "hard" not in _objections(flavor, image)]


def _default(flavor: Flavor, allowed: list[Image], rental: Rental) -> Image:
    gpu = gpus.in_label(flavor.gpu or "", 1)

    def rank(image: Image) -> tuple[object, ...]:
        # A driver that is too old is no obstacle where the driver step may replace it.
        driver = "" if rental.installs_driver else image.driver or "0"
        refusal = rental.requirements.refusal(
            capability=gpu.capability if gpu else "", driver=driver, glibc=glibc_of(image.name)
        )
        return (
            not refusal,
            "soft" not in _objections(flavor, image),
            [image.name.startswith(system) for system in reversed(_USUAL)],
            int(image.driver or 0),
            "Docker" in image.name,
            -len(image.name),
        )

    if usual := [image for image in allowed if image.name.startswith(_USUAL)]:
        return max(usual, key=rank)
    fix = suggestion("", (image.name for image in allowed))
    raise InvalidRequest(f"{flavor.name} has no Ubuntu 24.04 or 22.04, so it needs an image; {fix}")


def choose(flavor: Flavor, images: list[Image], rental: Rental) -> Image:
    """Returns the written image or the default. It raises InvalidRequest if neither boots."""
    allowed = {image.name: image for image in _allowed(flavor, images)}
    if not (written := rental.machine_as(HyperstackMachine).image):
        return _default(flavor, list(allowed.values()), rental)
    if name := written if written in allowed else match(written, allowed):
        return allowed[name]
    region = flavor.region_name
    if name := match(written, (i.name for i in images if i.region_name.upper() == region.upper())):
        fix = f"leave image out, or {suggestion('', allowed)}"
        raise InvalidRequest(f"Hyperstack does not start {flavor.name} from {name}; {fix}")
    raise InvalidRequest(f"{region} has no image {written}; {suggestion(written, allowed)}")
