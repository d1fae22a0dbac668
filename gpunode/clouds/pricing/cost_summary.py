"""What a preview says of limits, parked nodes and balances."""

import contextlib
from collections.abc import Iterator

from gpunode.clouds.capabilities import SupportsPrices
from gpunode.clouds.errors import CloudError
from gpunode.clouds.pricing.forecast import Forecast
from gpunode.node.limits.clock import span
from gpunode.plan.nodes import NodePlan
from gpunode.plan.router import wording
from gpunode.plan.steps import limits
from gpunode.state.rental import dollars


def _balances(forecast: Forecast) -> Iterator[str]:
    for cloud, rentals in forecast.clouds.items():
        rate = sum(forecast.prices[rental.node] for rental in rentals)
        with contextlib.suppress(CloudError):  # a narrow key may not ask
            if (
                rate
                and isinstance(cloud, SupportsPrices)
                and (balance := cloud.balance()) is not None
            ):
                lasts = span(3600 * max(balance, 0) / rate)
                yield (
                    f"{cloud.TITLE}: the balance of {dollars(round(balance, 2))} lasts {lasts} "
                    f"at this stack's {dollars(rate)} an hour"
                )


def _other_account_keys(node: NodePlan) -> list[str]:
    """Names the keys to whole accounts that the node would hold under another entry."""
    rentals = (e.rental for e in node.entries if e.parking.enforced_by == "node")
    keys = (r.machine.NODE_KEY for r in rentals if r and r.provider != node.provider)
    texts = (key.description for key in keys if key and key.scope == "account")
    return [f"{node.group}: under another entry, a node holds {t}" for t in dict.fromkeys(texts)]


def cost_summary(nodes: list[NodePlan], forecast: Forecast) -> list[str]:
    groups: dict[str, str] = {}
    lines = []
    for node in nodes:
        price = forecast.parked_prices.get(node.name)
        if node.parking.has_watchdog and node.group not in groups:
            key = node.rental.machine.NODE_KEY if node.rental else None
            groups[node.group] = limits.describe(node, key.description if key else "", price)
            groups[node.group] += "".join(f"\n{line}" for line in _other_account_keys(node))
            if node.scale:
                count = sum(other.group == node.group for other in nodes)
                pool = wording.describe(node.group, node.scale, count, bool(node.cluster))
                groups[node.group] = f"{pool}\n{groups[node.group]}"
        if node.name in forecast.parked:
            how = "" if node.parking.is_wanted else "; gpunode resume wakes it"
            lines.append(f"{node.name}: parked, {limits.parked_bill(price)}{how}")
        elif meaning := forecast.resumed.get(node.name):
            lines.append(f"{node.name}: it is parked, and pulumi up resumes it: {meaning}")
    return [*groups.values(), *lines, *_balances(forecast)]
