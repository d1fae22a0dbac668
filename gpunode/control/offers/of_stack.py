"""Asks the clouds what a stack file's groups could rent now."""

from typing import NamedTuple, TypedDict

from gpunode import clouds
from gpunode.clouds.base import Configured
from gpunode.clouds.errors import CloudError, InvalidRequest, NoStock
from gpunode.clouds.pricing.suitable import suitable
from gpunode.common.errors import GpunodeError
from gpunode.control import parallel
from gpunode.control.state import select
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.nodes import NodePlan
from gpunode.spec.providers import registry
from gpunode.state.rental import Rental


class ListedOffer(TypedDict):
    """One entry of `gpunode offers --json`."""

    entry: int  # its index in the group's list of machines
    provider: str
    id: str
    machine: str
    usd_per_hour: float | None  # None if the cloud does not tell
    download_usd: float
    within_cap: bool


class Answer(NamedTuple):
    """Holds what the cloud says to one entry of a group's `machine`."""

    entry: int
    provider: str
    offers: list[ListedOffer]
    obstacle: str = ""  # why it has none, unless it is just sold out


def _rentals(node: NodePlan) -> list[Rental]:
    return [plan.rental for plan in node.entries if plan.rental]


def _ask(entry: int, rental: Rental, is_alone: bool, configured: Configured) -> Answer:
    try:
        cloud = clouds.connect(rental.provider, configured, rental.place)
        offers = suitable(cloud.offers(rental), rental)
    except CloudError as error:
        if is_alone:
            raise
        if isinstance(error, InvalidRequest) and not isinstance(error, NoStock):
            path = f"gpunode:groups.{rental.group}.machine[{entry}]"
            raise InvalidRequest(f"{path}: {error}") from None
        return Answer(entry, rental.provider, [], error.message)
    listed: list[ListedOffer] = [
        {
            "entry": entry,
            "provider": rental.provider,
            "id": offer.id,
            "machine": offer.text,
            "usd_per_hour": round(offer.usd_per_hour, 6) if rental.has_price else None,
            "download_usd": round(offer.download_usd, 6),
            "within_cap": offer.usd_per_hour <= rental.cap,
        }
        for offer in offers
    ]
    return Answer(entry, rental.provider, listed)


def by_group(fleet: FleetPlan, names: list[str]) -> dict[str, list[Answer]]:
    """Asks about each entry of the named groups, or of all that bill. The best offer is first."""
    nodes = {node.name: node for node in fleet.nodes if any(r.bills for r in _rentals(node))}
    if not nodes:
        providers = registry.either(registry.billing_providers())
        raise GpunodeError(
            f"no group rents a machine; set a provider to {providers}, or add --model NAME"
        )
    groups = {node.group: _rentals(node) for node in select(nodes, names)}
    entries = [entry for rentals in groups.values() for entry in enumerate(rentals)]

    def ask(entry: tuple[int, Rental]) -> Answer:
        return _ask(*entry, len(groups[entry[1].group]) == 1, fleet.cloud_keys.get)

    report: dict[str, list[Answer]] = {group: [] for group in groups}
    for (_, rental), answer in zip(entries, parallel.for_each(ask, entries), strict=True):
        report[rental.group].append(answer)
    return report
