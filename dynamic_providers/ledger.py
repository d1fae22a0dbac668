"""The record of when a stack's nodes ran. It outlives their machines, and the nodes themselves.

A refresh adds to the record, which is an output, so no preview shows that as a change.
"""

import time
from collections.abc import Awaitable

import pulumi

from dynamic_providers._shared import spending
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.past import first_names
from dynamic_providers._shared.resource import StoredResource, later
from dynamic_providers._shared.run_state import this_run
from gpunode.control.cost.record import Record
from gpunode.state.resources.ledger import LedgerInputs, LedgerProperties

_REST = 600  # seconds between two looks, which cost each preview a reading of the state


def _is_due(record: Record) -> bool:
    """A budget needs the latest, since a failed replacement ends the run before the update."""
    lives = [life for account in record.nodes.values() for life in account.lives.values()]
    has_budget = any(life.policy.budget and not life.end for life in lives)
    last = max([record.looked, *(life.start for life in lives)])
    return has_budget or time.time() - last >= _REST


class LedgerLifecycle(Lifecycle[LedgerInputs, LedgerProperties]):
    SECRET_OUTPUTS = ("record",)  # or `--diff` would print all that each refresh adds
    COMPARED = ("nodes",)

    def identity(self, props: LedgerInputs) -> str:
        return props["title"]

    def changes(self, olds: LedgerProperties, news: LedgerInputs) -> list[str]:
        has_news = news["context"]["is_changing"] or spending.has_news()
        return super().changes(olds, news) + ["record"] * has_news

    def create(self, news: LedgerInputs) -> LedgerProperties:
        if ("ledger", news["title"]) in this_run().replaced:  # `--replace` must lose nothing
            spending.look_at_all(news)
        return {**news, "record": spending.stored()}

    def update(self, olds: LedgerProperties, news: LedgerInputs) -> LedgerProperties:
        spending.open_ledger(olds)
        spending.see_off(news, olds["nodes"].keys() - news["nodes"].keys(), asks=True)
        return self.create(news)

    def read(self, olds: LedgerProperties) -> LedgerProperties:
        if not _is_due(spending.open_ledger(olds)):
            return olds
        spending.look_at_all(olds)
        return olds | {"record": spending.stored()}

    def delete(self, olds: LedgerProperties) -> None:
        spending.open_ledger(olds)
        spending.see_off(olds, olds["nodes"], asks=False)  # each Machine asks its own
        spending.hand_down(olds)


LIFECYCLE = LedgerLifecycle()


class Ledger(StoredResource, module="gpunode", name="Ledger"):
    def __init__(
        self,
        name: str,
        nodes: dict[str, str],
        is_changing: Awaitable[bool],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        stack = f"{pulumi.get_organization()}/{pulumi.get_project()}/{pulumi.get_stack()}"
        inputs: LedgerInputs = {
            "title": name,
            "nodes": nodes,
            "context": {
                "stack": stack,
                "first_stack": first_names()[1],
                "is_changing": later(is_changing),
            },
        }
        super().__init__(LIFECYCLE, name, inputs, opts)
