"""What a region offers: flavors, images, zones, volume types and networks, by their names."""

import difflib
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

from gpunode.clouds.errors import InvalidRequest
from gpunode.clouds.providers.openstack import images, replies
from gpunode.clouds.providers.openstack.api import Api
from gpunode.clouds.providers.openstack.replies import (
    Flavor,
    Image,
    Named,
    Network,
    Service,
    Snapshot,
)
from gpunode.models import gpus
from gpunode.spec.base import plain

_MOST_NAMES = 8

N = TypeVar("N", bound=Named)
D = TypeVar("D", bound=replies.Dated)


def _name(thing: Named) -> str:
    return thing.get("name") or ""  # an image or a snapshot may have none


def _named(wanted: str, things: Sequence[N]) -> list[N]:
    exact = [thing for thing in things if wanted in (thing["id"], _name(thing))]
    return exact or [thing for thing in things if plain(_name(thing)) == plain(wanted)]


def ids(things: Sequence[Named]) -> str:
    return ", ".join(sorted(thing["id"] for thing in things))


def _absent(what: str, wanted: str, things: Sequence[Named]) -> InvalidRequest:
    names = sorted({_name(thing) or thing["id"] for thing in things})
    if nearest := difflib.get_close_matches(wanted, names, n=3):
        return InvalidRequest(
            f"OpenStack has no {what} {wanted}; did you mean {' or '.join(nearest)}?"
        )
    more = ", and more" if len(names) > _MOST_NAMES else ""
    there = f"it has {', '.join(names[:_MOST_NAMES])}{more}" if names else "it has none at all"
    return InvalidRequest(f"OpenStack has no {what} {wanted}; {there}")


def _only(what: str, wanted: str, things: Sequence[N]) -> N:
    if not (found := _named(wanted, things)):
        raise _absent(what, wanted, things)
    if len(found) > 1:
        raise InvalidRequest(
            f"the {what}s {ids(found)} are all called {wanted}; write the id of one"
        )
    return found[0]


def _newest(things: Sequence[D]) -> D:
    return max(things, key=lambda thing: thing["created_at"])


def gpus_of(flavor: Flavor) -> gpus.Gpus | None:
    """Reads a flavor's GPUs from its PCI alias, where the cloud shows that."""
    name, _, count = flavor.get("extra_specs", {}).get("pci_passthrough:alias", "").partition(":")
    return gpus.in_label(name, int(count)) if count.isdecimal() else None


class Catalog:
    """Looks things up by name or id, and fetches each list only once."""

    def __init__(self, api: Api) -> None:
        self._api = api

    @cached_property
    def _flavors(self) -> list[Flavor]:
        return self._api.listed(replies.FLAVORS)

    @cached_property
    def _images(self) -> list[Image]:
        found = self._api.listed(replies.IMAGES, status="active", limit=1000)
        # Anyone may publish a community image, under any name.
        return [image for image in found if image.get("visibility") != "community"]

    @cached_property
    def _snapshots(self) -> list[Snapshot]:
        return self._api.listed(replies.SNAPSHOTS)

    @cached_property
    def _volume_types(self) -> list[Named]:
        return self._api.listed(replies.VOLUME_TYPES)

    @cached_property
    def _networks(self) -> list[Network]:
        return self._api.listed(replies.NETWORKS)

    @cached_property
    def extensions(self) -> set[str]:
        return {extension["alias"] for extension in self._api.listed(replies.EXTENSIONS)}

    def _zones(self, service: Service) -> list[Named]:
        zones: list[replies.Zone] = self._api.get(
            service, "/os-availability-zone", "availabilityZoneInfo"
        )
        return [{"id": zone["zoneName"], "name": zone["zoneName"]} for zone in zones]

    @cached_property
    def _server_zones(self) -> list[Named]:
        return self._zones("compute")

    @cached_property
    def _volume_zones(self) -> list[Named]:
        return self._zones("block_storage")

    def flavor(self, name: str) -> Flavor:
        return _only("flavor", name, self._flavors)

    def zone(self, name: str | None) -> str | None:
        return _only("zone", name, self._server_zones)["id"] if name else None

    def volume_zone(self, name: str | None) -> str | None:
        """Returns the servers' zone of this name, or None where volumes have other zones."""
        zone = self.zone(name)
        return zone if zone and _named(zone, self._volume_zones) else None

    def volume_type(self, name: str | None, zone: str | None) -> str | None:
        if name and zone and _named(f"{name}.{zone}", self._volume_types):  # as Selectel has them
            name = f"{name}.{zone}"
        return _only("volume type", name, self._volume_types)["name"] if name else None

    def image(self, name: str | None, flavor: str | None = None) -> Image:
        """Finds the newest image of a name or, without a name, the default for the flavor."""
        if name:
            if found := _named(name, self._images):
                return _newest(found)
            raise _absent("image", name, self._images)
        gpu = gpus_of(self.flavor(flavor)) if flavor else None
        if usual := images.default(self._images, gpu.capability if gpu else ""):
            return usual
        raise InvalidRequest(
            f"{_absent('image', 'Ubuntu 24.04', self._images)}; write one as image"
        )

    def snapshot(self, name: str) -> Snapshot | None:
        found = [s for s in _named(name, self._snapshots) if s["status"] == "available"]
        return _newest(found) if found else None

    def network(self, name: str) -> Network:
        return _only("network", name, self._networks)

    def external_network(self, name: str | None, in_use: set[str]) -> Network | None:
        """Finds the named or the only external network. Those `in_use` by the stack win a tie."""
        external = [network for network in self._networks if network.get("router:external")]
        if name:
            return _only("external network", name, external)
        choices = [network for network in external if network["id"] in in_use] or external
        if len(choices) > 1:
            names = ", ".join(sorted(network["name"] or network["id"] for network in choices))
            raise InvalidRequest(
                f"the external networks are {names}; write one as external_network"
            )
        return choices[0] if choices else None
