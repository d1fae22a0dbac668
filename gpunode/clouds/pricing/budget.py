"""Picks an offer within the price caps."""

import contextlib
import threading
from collections.abc import Sequence

from gpunode.clouds import Connect
from gpunode.clouds.base import Offer
from gpunode.clouds.capabilities import price_of
from gpunode.clouds.errors import CloudError, InvalidRequest, NoStock
from gpunode.state.rental import Order, Rental, dollars, same_stack

_SLACK = 1e-9
_lock = threading.Lock()
_promised: dict[str, float] = {}  # by token: what this process rents, and lists may not show yet


class TooDear(InvalidRequest):
    """A price cap rules out all that is in stock."""


def within_cap(offers: Sequence[Offer], rental: Rental) -> list[Offer]:
    if not offers:
        raise NoStock("nothing that fits is in stock; try later, or see gpunode offers")
    if affordable := [offer for offer in offers if offer.usd_per_hour <= rental.cap + _SLACK]:
        return affordable
    cheapest = min(offers, key=lambda offer: offer.usd_per_hour)
    raise TooDear(
        f"the cheapest offer, {cheapest.text}, costs {dollars(cheapest.usd_per_hour)} an hour; "
        f"raise the machine's max_usd_per_hour of {dollars(rental.cap)}"
    )


def expect_within_stack_cap(total: float, cap: float | None) -> None:
    if cap and total > cap + _SLACK:
        raise TooDear(
            f"the stack would cost {dollars(total)} an hour; raise gpunode:max_usd_per_hour of "
            f"{dollars(cap)}, or remove other nodes first"
        )


def _billing(order: Order, connect: Connect) -> dict[str, float]:
    """Returns what each node of the order's stack bills now, by its token.

    A pool's machine counts as running, since the router may wake it at any time.
    """
    prices: dict[str, float] = {}
    places = order.billing_places
    clouds = {connect(p, at) for p in order.billing_providers for at in places.get(p, [{}])}
    listed = {cloud: cloud.instances() for cloud in clouds}
    for provider, place in ((p, at) for p, its in order.spare_places.items() for at in its):
        with contextlib.suppress(CloudError):  # no node is known to be there
            if (cloud := connect(provider, place)) not in listed:
                listed[cloud] = cloud.instances()
    for cloud, instances in listed.items():
        for instance in instances:
            if instance.mark and same_stack(token := instance.mark.token, order.token):
                price = max(price_of(cloud, instance), order.pool_prices.get(instance.id, 0))
                prices[token] = prices.get(token, 0) + price
    return prices


def reserve(offers: Sequence[Offer], order: Order, connect: Connect) -> Offer:
    """Picks the best offer within both caps, and counts its price against the stack's at once."""
    affordable = within_cap(offers, order)
    if not (order.stack_cap and order.bills):
        return affordable[0]
    with _lock:
        prices = _billing(order, connect) | _promised
        others = sum(
            p for t, p in prices.items() if t != order.token and same_stack(t, order.token)
        )
        expect_within_stack_cap(others + min(o.usd_per_hour for o in affordable), order.stack_cap)
        offer = next(o for o in affordable if others + o.usd_per_hour <= order.stack_cap + _SLACK)
        _promised[order.token] = offer.usd_per_hour
        return offer
