"""Decides, before anything is rented, which nodes keep their entry and which need a Choice."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpunode.clouds import Connect
from gpunode.clouds.alternatives import outlook, prospects
from gpunode.clouds.alternatives.prospects import Prospect
from gpunode.clouds.errors import CloudError, InvalidRequest, QuotaSpent
from gpunode.clouds.lifecycle import continuity
from gpunode.clouds.pricing import budget
from gpunode.plan import losses
from gpunode.plan.fleet import FleetPlan
from gpunode.plan.nodes import NodePlan, Round, by_choice
from gpunode.spec.loading.problems import Problems
from gpunode.state.past import PastNode
from gpunode.state.rental import Rental, dollars


def _rentals(node: NodePlan) -> dict[int, Rental]:
    return {one.entry: one.rental for one in node.entries if one.rental}


def _former_provider(node: NodePlan) -> str:
    return node.past.rental.provider if node.past and node.past.rental else ""


def _nearby(node: NodePlan) -> list[int]:
    """Returns the entries in the same cloud and place as the node was."""
    assert node.past and node.past.rental
    where = (node.past.rental.provider, node.past.rental.place)
    return [entry for entry, its in _rentals(node).items() if (its.provider, its.place) == where]


def _is_disposable(node: NodePlan) -> bool:
    """An edited entry speaks for itself. For one that is gone, all the others must agree."""
    rentals = _rentals(node)
    return all(rentals[entry].is_disposable for entry in _nearby(node) or rentals)


def _would_rent(node: NodePlan) -> bool:
    """Says whether this `up` rents for the node if it has no machine, as its Machine would."""
    intent, old = node.parking.intent, node.past
    if not intent.may_rent or intent.wakes or intent.on_demand:
        return intent.may_rent
    if not (old and old.rental and old.has_machine_resource) or old.rental.parking.is_wanted:
        return True
    return bool(old.instance) and not old.rental.parking.waits_when_gone


def _with_round(
    node: NodePlan, entry: int, kept_on: str, candidates: Sequence[int] = (), moves: bool = False
) -> NodePlan:
    node, old = node.on_entry(entry), node.past
    claim = old and old.choice_claim
    if not (claim or candidates):
        return node  # so a mapping that has become a list adds no resource
    # After a move without a Choice, the claim on the former cloud must go.
    has_left = _former_provider(node) not in ("", node.provider)
    is_due = bool(candidates or has_left or (old and old.loose_claims))
    is_due = is_due or not (old and old.choice and claim and old.choice["round"] == claim["round"])
    number = (claim["round"] if claim else 0) + is_due

    def stamped(one: NodePlan) -> NodePlan:
        assert one.rental
        rental = one.rental.model_copy(update={"choice_round": number})
        return dataclasses.replace(one, rental=rental)

    found = Round(number, is_due, tuple(candidates), moves, kept_on)
    return dataclasses.replace(node.with_each_entry(stamped), round=found)


class _Selector:
    def __init__(self, plan: FleetPlan, connect: Connect) -> None:
        self._connect = connect
        self.problems = Problems()
        self.lines: dict[str, list[str]] = {}  # by group
        self.surcharges: dict[str, float] = {}  # likewise
        self._checked: dict[str, dict[int, Prospect]] = {}  # likewise
        self._has_machine = {node.name: self._has_a_machine(node) for node in plan.nodes}
        cap = next((node.rental.stack_cap for node in plan.nodes if node.rental), None)
        olds = (node.past for node in plan.nodes if self._has_machine[node.name])
        self._room = (cap or float("inf")) - sum(
            old.prices["running"] for old in olds if old and old.prices
        )

    def _has_a_machine(self, node: NodePlan) -> bool:
        """A machine whose cloud cannot be asked counts as there."""
        old = node.past
        return bool(old and old.rental and continuity.state_of(old, self._connect) != "gone")

    def _prospect(self, node: NodePlan, entry: int) -> Prospect:
        rental, path = _rentals(node)[entry], ("groups", node.group, "machine", entry)
        try:
            found = prospects.of(rental, self._connect)
            if found.offer and rental.provider != _former_provider(node):
                prospects.validate(rental, self._connect)
        except CloudError as error:
            found = Prospect(error=error)
            # A machine that runs proves its entry, whatever the cloud sells today.
            is_in_use = self._has_machine[node.name] and entry == node.former_entry
            if isinstance(error, InvalidRequest) and not isinstance(error, QuotaSpent):
                if not is_in_use:
                    self.problems.add(path, error.message.rpartition(".machine: ")[2])
                return found
        if found.is_unanswered:
            self.problems.warn(path, f"is passed over: {found.error}")
        return found

    def _prospects(self, node: NodePlan) -> dict[int, Prospect]:
        """Checks every entry. A group's nodes differ only in their volumes."""
        if node.group not in self._checked or _rentals(node)[0].volume:
            entries = range(len(node.entries))
            with ThreadPoolExecutor() as threads:
                found = threads.map(lambda entry: self._prospect(node, entry), entries)
            self._checked[node.group] = dict(enumerate(found))
        return self._checked[node.group]

    def _say(self, node: NodePlan, lines: list[str]) -> None:
        said = self.lines.setdefault(node.group, [])
        said += [line for line in lines if line not in said]

    def _own_entry(self, node: NodePlan, old: PastNode) -> int | None:
        """Returns the entry that the node's machine satisfies, or that keeps its disks."""
        before = old.rental
        assert before
        if node.former_entry is not None:
            return node.former_entry
        for entry, rental in _rentals(node).items():
            if not continuity.unmet_keys(old, before, rental, self._connect):
                return entry
        return next(iter(_nearby(node)), None) if before.machine.disks_outlive_machines() else None

    def _is_bound(self, node: NodePlan) -> bool:
        old = node.past
        has_disks = old and old.rental and old.rental.machine.disks_outlive_machines() and old.used
        return bool(self._has_machine[node.name] or has_disks)

    def _tie(self, node: NodePlan) -> list[int]:
        """Returns the entries that can have a disk of the node's that outlives its machines."""
        old = node.past
        if not (old and old.rental) or _is_disposable(node):
            return []
        return _nearby(node) if continuity.has_lasting_disk(old, self._connect) else []

    def _refuse_loss(self, node: NodePlan, is_tied: bool) -> None:
        old = node.past
        if not (old and old.rental) or _is_disposable(node):
            return
        keys = old.rental.machine.SHAPE | (set() if is_tied else {"provider"})
        if continuity.would_lose(old, keys, self._connect):
            losses.refuse_lost_entry(node, old, is_edited=bool(_nearby(node)), to=self.problems)

    def _within_the_cap(self, prospect: Prospect, count: int) -> Prospect:
        if not (offer := prospect.offer) or count * offer.usd_per_hour <= self._room + 1e-9:
            return prospect
        text = f"{dollars(offer.usd_per_hour)} an hour is too much for gpunode:max_usd_per_hour"
        return prospect._replace(offer=None, error=budget.TooDear(text))

    def _likely(self, nodes: list[NodePlan], found: dict[int, Prospect]) -> int:
        """Without any offer, it picks an entry for which the forecast does not fail the preview."""
        for entry, prospect in found.items():
            if prospect.offer:
                self._room -= len(nodes) * prospect.offer.usd_per_hour
                return entry
        return min(
            found,
            key=lambda e: (isinstance(found[e].error, InvalidRequest), found[e].is_unanswered),
        )

    def _open(self, nodes: list[NodePlan]) -> list[NodePlan]:
        """Plans nodes that have no machine, or one that no entry describes any longer."""
        first, rents = nodes[0], any(map(_would_rent, nodes))
        ties = {node.name: self._tie(node) for node in nodes}
        for node in nodes:
            self._refuse_loss(node, bool(ties[node.name]))
            if self._has_machine[node.name] and node.past and node.past.prices:
                self._room += node.past.prices["running"]
        found = self._prospects(first)
        candidates = next(filter(None, ties.values()), list(found))
        likely = [entry for entry in candidates if found[entry].has_volume] or candidates
        found = {e: self._within_the_cap(found[e], len(nodes) * rents) for e in likely}
        entry = self._likely(nodes if rents else [], found)
        if not rents and first.former_entry is not None:
            entry = first.former_entry
        planned = [
            _with_round(
                node,
                entry,
                _former_provider(node) if ties[node.name] else "",
                candidates if rents else (),
                moves=rents and self._has_machine[node.name],
            )
            for node in nodes
        ]
        if rents:
            self._say(first, outlook.of_choice(planned[0], found))
            more = len(nodes) * outlook.surcharge(planned[0], found)
            self.surcharges[first.group] = self.surcharges.get(first.group, 0) + more
        return planned

    def select(self, nodes: list[NodePlan]) -> list[NodePlan]:
        """Takes one node, or all those of a cluster."""
        bound = next(filter(self._is_bound, nodes), None)
        entry = self._own_entry(bound, bound.past) if bound and bound.past else None
        if nodes[0].alternatives and entry is None:
            return self._open(nodes)
        return [_with_round(node, entry or 0, _former_provider(node)) for node in nodes]

    def describe(self, nodes: list[NodePlan]) -> None:
        """Takes all nodes of a group that has a list."""
        first = nodes[0]
        staying = (n for n in nodes if self._has_machine[n.name])
        lines = outlook.of_staying([n for n in staying if not (n.round and n.round.candidates)])
        found = self._checked.get(first.group) or self._prospects(first)
        self._say(first, [*lines, *outlook.of_dearest(first, found)])


def selected(plan: FleetPlan, connect: Connect) -> FleetPlan:
    """Gives each node the entry that it keeps or is likely to get, and checks all the others."""
    selector, nodes = _Selector(plan, connect), {node.name: node for node in plan.nodes}
    for together in by_choice(node for node in plan.nodes if node.rental):
        nodes |= {node.name: node for node in selector.select(together)}
    for group in dict.fromkeys(node.group for node in plan.nodes if node.alternatives):
        selector.describe([node for node in nodes.values() if node.group == group])
    selector.problems.raise_if_any()
    return dataclasses.replace(
        plan,
        nodes=list(nodes.values()),
        warnings=plan.warnings + sorted(selector.problems.warnings),
        choices=selector.lines,
        surcharges=selector.surcharges,
    )
