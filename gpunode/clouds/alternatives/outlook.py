"""What a preview says of a group's alternatives: the choice, its price, and the dearest case."""

from collections.abc import Mapping, Sequence

from gpunode.clouds.alternatives.prospects import Prospect, entry_name
from gpunode.plan.nodes import NodePlan
from gpunode.state.rental import Rental, dollars


def _rental(node: NodePlan, entry: int) -> Rental:
    rental = node.entries[entry].rental
    assert rental
    return rental


def _name(node: NodePlan, entry: int) -> str:
    return entry_name(entry, _rental(node, entry))


def _price(rental: Rental, prospect: Prospect) -> float | None:
    """Returns what an entry would bill. One that has no offer now may bill up to its cap."""
    if prospect.offer:
        return prospect.offer.usd_per_hour if rental.has_price else None
    return rental.machine.price_cap


def _prices(node: NodePlan, prospects: Mapping[int, Prospect]) -> dict[int, float | None]:
    return {entry: _price(_rental(node, entry), one) for entry, one in prospects.items()}


def surcharge(node: NodePlan, prospects: Mapping[int, Prospect]) -> float:
    """Returns how much more than its likely entry the node's dearest one bills an hour."""
    prices = _prices(node, prospects)
    likely = prices[node.entry] if prospects[node.entry].offer else 0
    return max(price or 0 for price in prices.values()) - (likely or 0)


def of_staying(nodes: Sequence[NodePlan]) -> list[str]:
    names: dict[str, list[str]] = {}
    for node in nodes:
        names.setdefault(_name(node, node.entry), []).append(node.name)
    return [
        f"{', '.join(its)} {'stay' if its[1:] else 'stays'} with {entry}"
        for entry, its in names.items()
    ]


def of_choice(node: NodePlan, prospects: Mapping[int, Prospect]) -> list[str]:
    """Describes the likely entry of a node that is to be rented, after those before it."""
    offer = prospects[node.entry].offer
    lines = [
        f"{_name(node, entry)} is passed over: {one.error}"
        for entry, one in prospects.items()
        if one.error and (entry < node.entry or not offer)
    ]
    if not offer:
        return [*lines, "no entry has a machine now"]
    price = _prices(node, prospects)[node.entry]
    rate = "" if price is None else f", for {dollars(price)} an hour"
    return [*lines, f"the likely choice is {_name(node, node.entry)}: {offer.text}{rate}"]


def of_dearest(node: NodePlan, prospects: Mapping[int, Prospect]) -> list[str]:
    prices = _prices(node, prospects)
    known = {entry: price for entry, price in prices.items() if price is not None}
    lines = []
    if known:
        entry = max(known, key=known.__getitem__)
        rate = f"{'' if prospects[entry].offer else 'up to '}{dollars(known[entry])} an hour"
        lines.append(f"the dearest case for a new node is {_name(node, entry)}, for {rate}")
    if unknown := [_name(node, entry) for entry in prices if entry not in known]:
        lines.append(f"no price is known for {' or '.join(unknown)}, and no max_usd_per_hour")
    return lines
