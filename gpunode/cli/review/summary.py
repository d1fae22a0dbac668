"""Gathers what a reviewer needs from a preview."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gpunode.cli.review import clients, nodes, others, renames, router
from gpunode.cli.review.differences import Addresses
from gpunode.cli.review.effect import Effect, Verb
from gpunode.cli.review.preview import Message, Preview
from gpunode.cli.review.resources import DISKS, HOST, MACHINE, PRICE, Host, Machine, phase_now
from gpunode.plan.drafts import natural_order
from gpunode.state import notices
from gpunode.state.resources.machine import rental_of

Judge = Callable[[Host, Machine | None], list[Effect]]

_IN_A_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[\w/])\?\w+=\S+")  # a login, or a query


@dataclass
class Review:
    nodes: dict[str, list[Effect]] = field(default_factory=dict)  # those that change
    stack: list[Effect] = field(default_factory=list)
    prices: dict[str, tuple[float, float]] = field(default_factory=dict)  # now, and afterwards
    at_min: dict[str, float] = field(default_factory=dict)  # of the pools, afterwards
    unpriced: list[str] = field(default_factory=list)
    choices: dict[str, list[str]] = field(default_factory=dict)  # of the groups with a list
    surcharge: float = 0  # what the dearest entries would add to the price
    unseen: list[str] = field(default_factory=list)  # nodes to which there is no login
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def nodes_with(self, verb: Verb) -> list[str]:
        return [name for name, its in self.nodes.items() if any(e.verb is verb for e in its)]

    @property
    def has_drifted(self) -> bool:
        """Says whether `up` would do more than wake nodes that have parked themselves."""
        waking = {Verb.RESUMED, Verb.STARTED}
        for its in self.nodes.values():
            verbs = {effect.verb for effect in its} - {Verb.FIT}
            if verbs - waking - ({Verb.MAY_LOSE, Verb.MOVED} if verbs & waking else set()):
                return True
        return bool(self.stack)


def _texts(messages: list[Message], severity: str) -> list[str]:
    texts = (_IN_A_URL.sub("", m.text) for m in messages if m.severity == severity)
    return sorted(set(texts), key=natural_order)


def _is_said_otherwise(message: Message) -> bool:
    """Says whether a warning only repeats what the review has a line of its own for."""
    about, text = message.about, message.text
    if notices.node_at_risk(text) or notices.tells_of_silent_host(text):
        return True
    return about is not None and (about.kind == DISKS.name or notices.tells_of_drift(text))


def _price_now(preview: Preview, group: str) -> float:
    """Adds up the prices that the refresh found, since a node may have parked itself."""
    found = [machine.found for machine in MACHINE.all(preview.resources) if machine.found]
    return float(sum(m["usd_per_hour"] for m in found if rental_of(m).group == group))


def summarize(preview: Preview, judge: Judge) -> Review:
    """Turns a preview into a review. `judge` is asked about each node that changes."""
    review = Review()
    review.warnings = _texts([m for m in preview.messages if not _is_said_otherwise(m)], "warning")
    if preview.has_failed:
        # What a preview that broke off has listed so far would read as all that changes.
        errors = _texts(preview.messages, "error")
        vague = re.compile(r"an unhandled error occurred|preview failed$")
        review.errors = [text for text in errors if not vague.match(text)] or errors
        return review
    by_node = renames.by_node(preview.resources)
    addresses, found = Addresses(preview.config), defaultdict(list)
    shared = by_node.pop("", [])
    review.stack = [*clients.of_keys(shared), *others.effects(shared, addresses)]
    review.stack += router.effects(shared, by_node.values(), addresses)
    for node in filter(None, map(notices.node_at_risk, _texts(preview.messages, "warning"))):
        found[node].append(Effect(Verb.MAY_LOSE, f"the machine's own disk, {notices.IF_TAKEN}"))
    for disks in DISKS.all(preview.resources):
        for node, effect in others.of_disks(disks):
            found[node].append(effect)
    for name, resources in by_node.items():
        found[name] += nodes.effects(resources, addresses)
        is_changed = bool(found[name])
        found[name] += [*renames.effects(resources), *clients.effects(resources)]
        if (host := HOST.one(resources)) and host.op != "delete":
            machine = MACHINE.one(resources)
            found[name] += judge(host, machine) if is_changed else []
            if (
                host.found
                and host.found.get("problem")
                and not phase_now(machine or host).is_parked
            ):
                review.unseen.append(name)
    for name in sorted(filter(found.get, found), key=natural_order):
        review.nodes[name] = sorted(found[name], key=lambda effect: effect.verb.rank)
    gone = {*review.nodes_with(Verb.RESUMED), *review.nodes_with(Verb.REPLACED)}
    review.unseen = sorted(set(review.unseen) - gone, key=natural_order)
    for price in PRICE.all(preview.resources):
        before, after = (side["usd_per_hour"] if side else {} for side in (price.old, price.new))
        pools, review.at_min = (
            (side["context"].get("at_min") if side else None) or {}
            for side in (price.old, price.new)
        )
        for group in sorted({*before, *after}):
            # A pool is priced at its `count`, whichever of its nodes run at the moment.
            is_a_pool = group in pools and group in review.at_min
            now = before[group] if is_a_pool else _price_now(preview, group)
            review.prices[group] = (now, after.get(group, 0))
        if price.new:
            review.unpriced += price.new["context"]["unknown"]
            review.choices |= price.new["context"].get("choices", {})
            review.surcharge += price.new["context"].get("surcharge", 0)
    return review
