"""Finds all that bills under gpunode's labels, and which stack, if any, knows of it."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpunode import clouds
from gpunode.clouds.base import Cloud, Report
from gpunode.clouds.capabilities import SupportsExtras, SupportsPlaces, SupportsVolumes, price_of
from gpunode.clouds.errors import CloudError, NoKey
from gpunode.clouds.lifecycle import removal
from gpunode.common.errors import GpunodeError, suggestion
from gpunode.control.project import Project, config_values
from gpunode.spec.loading.load import look_up
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import Place

# Each kind of resource that claims something on any cloud, and the output that says what.
_CLAIMS = {"ChoiceClaim": "token", "Claim": "token", "Volume": "name"}


@dataclass(frozen=True)
class Item:
    """A machine, a volume, or the rest of what a stack has in a cloud."""

    id: str
    label: str
    status: str
    usd_per_hour: float | None  # None if the cloud does not tell
    stack: str | None  # whose state knows it
    delete: Callable[[Report], None]


@dataclass
class Findings:
    items: list[Item] = field(default_factory=list)
    keyless: list[str] = field(default_factory=list)  # what each cloud without credentials needs
    failures: list[str] = field(default_factory=list)  # why any other could not be asked

    def unclaimed(self, item_id: str) -> Item:
        """Returns an item that may be deleted, because no stack knows it."""
        listed = {item.id: item for item in self.items}
        if item_id not in listed:
            raise GpunodeError(f"{item_id} is not listed; {suggestion(item_id, listed)}")
        if stack := listed[item_id].stack:
            raise GpunodeError(f"{item_id} belongs to the stack {stack}; use pulumi destroy")
        return listed[item_id]


class Audit:
    """Asks every cloud that bills. It needs no project, but knows more after `learn_from`."""

    def __init__(self) -> None:
        self._kinds = {name: clouds.kind_of(name) for name in registry.billing_providers()}
        self._keys: Mapping[str, object] = {}
        self._stacks: dict[str, str] = {}  # by a claim's token or a volume's name
        self._places: dict[str, list[Place]] = defaultdict(list)  # by provider

    def learn_from(self, project: Project) -> None:
        """Reads the stack's credentials and places, and what each of the project's stacks has."""
        with contextlib.suppress(GpunodeError):  # no stack is selected, or its state is lost
            self._keys = config_values(project.config())
            entries = (entry for node in project.plan()[1].nodes for entry in node.entries)
            for rental in (entry.rental for entry in entries if entry.rental):
                self._places[rental.provider].append(rental.place)
        for name, resources in project.all_resources().items():
            for resource in resources:
                kind = resource["type"].rpartition("/gpunode:")[2]
                if key := _CLAIMS.get(kind):
                    self._stacks[resource["outputs"][key]] = name
                for provider, client in self._kinds.items():
                    if issubclass(client, SupportsExtras) and (key := client.CLAIMS.get(kind)):
                        self._stacks[resource["outputs"][key]] = name
                        self._places[provider].append(resource["outputs"]["place"])

    def run(self, named_places: list[str]) -> Findings:
        """Raises an error only if no cloud has credentials."""
        found = Findings()
        # The clouds with a single list come first.
        for provider in sorted(
            self._kinds, key=lambda p: issubclass(self._kinds[p], SupportsPlaces)
        ):
            kind, places = self._kinds[provider], []
            if issubclass(kind, SupportsPlaces):
                places = [*self._places[provider], *map(kind.place_named, named_places)]
            self._ask(provider, [*filter(None, places), {}], found)
        if len(found.keyless) == len(self._kinds):
            raise GpunodeError("\n".join(found.keyless))
        return found

    def _ask(self, provider: str, places: list[Place], found: Findings) -> None:
        """Adds what a cloud has in these places, and in the others that they lead to."""
        items: dict[str, Item] = {}
        asked: set[Cloud] = set()
        queue = [(place, True) for place in places]
        for place, is_named in queue:
            try:
                cloud = clouds.connect(provider, functools.partial(look_up, self._keys), place)
                if cloud not in asked:
                    asked.add(cloud)
                    if is_named and isinstance(cloud, SupportsPlaces):
                        queue += [(other, False) for other in cloud.other_places(place)]
                    items |= {item.id: item for item in self._items(provider, cloud)}
            except NoKey as error:
                if not asked and place == places[-1]:
                    found.keyless.append(error.message)
            except CloudError as error:
                found.failures.append(error.message)
        found.items += items.values()

    def _items(self, provider: str, cloud: Cloud) -> Iterator[Item]:
        def told(price: float) -> float | None:
            return round(price, 6) if price or cloud.tells_prices else None

        disks = cloud.disks() if isinstance(cloud, SupportsVolumes) else []
        for instance in cloud.instances():
            assert instance.mark
            # Its volumes have lines of their own.
            price = price_of(cloud, instance) - sum(
                d.usd_per_hour for d in disks if d.attached_to == instance.id
            )
            stack = self._stacks.get(instance.mark.token)
            delete = functools.partial(removal.destroy, cloud, instance.id)
            name = f"{provider}:{instance.id}"
            yield Item(name, instance.label, instance.status, told(price), stack, delete)
        for disk in disks:
            use = f"on {disk.attached_to}" if disk.attached_to else "not attached"
            status = f"{disk.size_gb} GB, {use}"
            name, stack = f"{provider}:volume:{disk.id}", self._stacks.get(disk.token or disk.name)
            delete = functools.partial(SupportsVolumes.of(cloud).delete_disk, disk.id)
            yield Item(name, disk.name, status, told(disk.usd_per_hour), stack, delete)
        for extra in cloud.extras() if isinstance(cloud, SupportsExtras) else ():
            name, stack = f"{provider}:network:{extra.token}", self._stacks.get(extra.token)
            delete = functools.partial(SupportsExtras.of(cloud).delete_extra, extra)
            yield Item(name, extra.label, extra.status, None, stack, delete)
