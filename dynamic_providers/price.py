"""The price of each group. It is a resource only so that a preview can say how it changes."""

from collections.abc import Awaitable

import pulumi

from dynamic_providers._shared.lifecycle import Record
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.state.rental import dollars
from gpunode.state.resources.fleet import PriceContext, PriceInputs


def _line(name: str, before: float, after: float, at_min: float | None) -> str:
    change = round(after - before, 4)
    text = f"{'up' if change > 0 else 'down'} {dollars(abs(change))}" if change else "no change"
    line = f"{name}: {dollars(after)} an hour ({text})"
    return line if at_min is None else f"{line} at count, and {dollars(at_min)} at scale.min"


class PriceLifecycle(Record[PriceInputs]):
    COMPARED = ("usd_per_hour",)

    def check(self, olds: PriceInputs | None, news: PriceInputs) -> None:
        before, after = olds["usd_per_hour"] if olds else {}, news["usd_per_hour"]
        before = before | (news["context"].get("present") or {})
        at_min = news["context"].get("at_min") or {}
        lines = [
            _line(name, before.get(name, 0), after.get(name, 0), at_min.get(name))
            for name in sorted({*before, *after})
        ]
        least = sum((after | at_min).values()) if at_min else None
        lines.append(_line("the stack", sum(before.values()), sum(after.values()), least))
        if surcharge := news["context"].get("surcharge"):
            most = dollars(sum(after.values()) + surcharge)
            lines.append(f"the stack, if each new node gets its dearest entry: {most} an hour")
        if unknown := news["context"]["unknown"]:
            lines.append(f"not counted, since no price is known: {', '.join(unknown)}")
        ResourceLog(news).tell("\n".join(lines))


LIFECYCLE = PriceLifecycle()


class Price(StoredResource, module="gpunode", name="Price"):
    def __init__(
        self,
        name: str,
        groups: Awaitable[dict[str, float]],
        context: PriceContext,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        inputs: PriceInputs = {"title": name, "usd_per_hour": later(groups), "context": context}
        super().__init__(LIFECYCLE, name, inputs, opts)
