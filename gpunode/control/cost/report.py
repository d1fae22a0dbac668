"""Works out what `gpunode cost` shows. The types here are its JSON."""

import datetime
import time
from typing import TypedDict

from gpunode.clouds import capabilities
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import DAY, HOUR, Budget
from gpunode.control.cost import estimate, keeping
from gpunode.control.cost.record import OWN_HOST, Account, Life, Sum
from gpunode.control.cost.witnesses import Witnesses, stack_file_keys
from gpunode.control.state import Node, State
from gpunode.plan.drafts import natural_order
from gpunode.spec.providers import registry
from gpunode.state.machine_id import MachineId


class BudgetRow(TypedDict):
    limit: float  # in hours or in dollars, like the next two
    used: float
    left: float


class NodeRow(TypedDict):
    node: str
    group: str
    state: str  # running, parked, gone or unknown
    machines: list[str]
    hours_running: float
    hours_parked: float
    hours_guessed: float  # of both
    usd: float | None  # None if a price is not known
    usd_at_most: float | None
    cloud_usd: float | None  # what its cloud says that it has charged
    budgets: dict[str, BudgetRow]
    spent_until: str | None


class VolumeRow(TypedDict):
    """A volume that is on no machine. One that is attached is in its machine's price."""

    volume: str
    node: str
    provider: str
    id: str
    size_gb: int
    usd_per_hour: float | None
    usd: float | None


class Report(TypedDict):
    is_estimate: bool
    since: str
    until: str
    nodes: list[NodeRow]
    volumes: list[VolumeRow]
    usd: float | None
    known_usd: float  # without the time whose price is not known
    cloud_usd: float | None  # if every node that bills has such a figure
    tokens: int | None  # read and written
    usd_per_million_tokens: float | None
    notes: list[str]


def _iso(moment: float) -> str:
    return f"{datetime.datetime.fromtimestamp(moment, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"


def _budgets(
    account: Account, budget: Budget, now: float
) -> tuple[dict[str, BudgetRow], str | None]:
    """Returns what is left of each budget, and until when the node must not run."""
    counted = estimate.with_guesses(account, estimate.assumed(account, now))
    used = {
        "hours_per_day": spending.totals(counted, spending.day_of(now)[0], now).running_seconds
        / HOUR,
        "usd_per_month": spending.totals(counted, spending.month_of(now)[0], now).usd,
    }
    limits = {
        "hours_per_day": budget.get("hours_per_day"),
        "usd_per_month": budget.get("usd_per_month"),
    }
    rows: dict[str, BudgetRow] = {
        key: {
            "limit": most,
            "used": round(used[key], 6),
            "left": round(max(most - used[key], 0), 6),
        }
        for key, most in limits.items()
        if most
    }
    spent = spending.spent(budget, counted, now, estimate.prices_of(account))
    return rows, _iso(spent.until) if spent else None


def _doubts(account: Account, sums: estimate.Sums, since: float) -> list[str]:
    unsure = [guess for guess in sums.guesses if not guess.is_sure and guess.latest_end > since]
    if not unsure:
        return []
    last, more = unsure[-1], f" (and {len(unsure) - 1} times before)" * (len(unsure) > 1)
    if not last.gap.was_running:
        taken = "parked"
    elif last.limit == estimate.CHARGES:
        taken = f"running until {_iso(last.likely_end)}, by what its cloud has charged"
    elif last.limit:
        taken = f"running until its {last.limit} at {_iso(last.likely_end)}"
    else:
        taken = "running"
    when = f"between {_iso(last.gap.start)} and {_iso(last.gap.end)}{more}"
    return [f"nobody saw {account.name} {when}; it counts as {taken}"]


class _Reporter:
    def __init__(self, state: State, since: float) -> None:
        self.notes: list[str] = []
        self.record, self.since = keeping.load(state, self.notes), since
        self.witnesses = Witnesses(self.record, stack_file_keys(state))
        self.witnesses.ask_all(state)
        keeping.save(keeping.path_for(state), self.record)
        self.now = time.time()
        self._charges: dict[str, dict[str, float] | None] = {}
        self._disks: dict[str, list[capabilities.Disk]] = {}

    def _charged(self, machine: str, life: Life) -> float | None:
        if (key := _site(life)) not in self._charges:
            self._charges[key] = None
            with self.witnesses.asking(f"{life.provider}'s billing"):
                if isinstance(cloud := self.witnesses.cloud(life), capabilities.SupportsCharges):
                    self._charges[key] = cloud.charges(self.since, self.now)
        return (self._charges[key] or {}).get(MachineId(machine).instance)

    def node(self, first_name: str, node: Node | None) -> tuple[NodeRow, Sum]:
        account = self.record.nodes[first_name]
        sums = estimate.Sums(account, self.now)
        total = sums.since(self.since)
        lives = {
            m: life for m, life in account.lives.items() if (life.end or self.now) > self.since
        }
        charged = [
            self._charged(machine, life)
            for machine, life in lives.items()
            if life.provider and life.bills
        ]
        told = [usd for usd in charged if usd is not None]
        budgets, until = _budgets(account, node.parking.budget if node else {}, self.now)
        self.notes += _doubts(account, sums, self.since)
        is_priced = not total.unpriced
        if not is_priced:
            self.notes.append(f"no price is known for some or all of {account.name}'s hours")
        elif total.parked and any(_parks_unpriced(life) for life in lives.values()):
            self.notes.append(f"what {account.name} bills while it is parked is not known")
        row: NodeRow = {
            "node": account.name,
            "group": account.group,
            "state": self.witnesses.found.get(first_name, "unknown"),
            "machines": sorted(lives.keys() - {OWN_HOST}, key=lambda name: lives[name].start),
            "hours_running": round(total.running / HOUR, 6),
            "hours_parked": round(total.parked / HOUR, 6),
            "hours_guessed": round(total.guessed / HOUR, 6),
            "usd": round(total.usd, 6) if is_priced else None,
            "usd_at_most": round(total.usd + total.doubt, 6) if is_priced else None,
            "cloud_usd": round(sum(told), 6) if told else None,
            "budgets": budgets,
            "spent_until": until,
        }
        if 0 < len(told) < len(charged):
            self.notes.append(f"the cloud's figure for {account.name} lacks one of its machines")
        return row, total

    def _loose_disks(self, life: Life) -> list[capabilities.Disk]:
        if (key := _site(life)) not in self._disks:
            self._disks[key] = []
            with self.witnesses.asking(f"{life.provider}'s list of volumes"):
                disks = capabilities.SupportsVolumes.of(self.witnesses.cloud(life)).disks()
                self._disks[key] = [disk for disk in disks if not disk.attached_to]
        disks = self._disks[key]
        return [d for d in disks if d.name in life.volumes or (d.token and d.token == life.token)]

    def volumes(self) -> list[VolumeRow]:
        """Lists the volumes that have outlived their machines, with their cost since then."""
        found: dict[tuple[str, str], VolumeRow] = {}
        lives = [(a, life) for a in self.record.nodes.values() for life in a.lives.values()]
        for account, life in sorted(lives, key=lambda both: both[1].seen):
            for disk in self._loose_disks(life) if _may_leave_a_disk(life) else ():
                hours = max(self.now - max(life.end or self.now, self.since), 0) / HOUR
                found[life.provider, disk.id] = {
                    "volume": disk.name,
                    "node": account.name,
                    "provider": life.provider,
                    "id": disk.id,
                    "size_gb": disk.size_gb,
                    "usd_per_hour": disk.usd_per_hour or None,
                    "usd": round(disk.usd_per_hour * hours, 6) if disk.usd_per_hour else None,
                }
        return list(found.values())


def _may_leave_a_disk(life: Life) -> bool:
    """A cloud whose machines keep only one folder puts that on a volume, written or not."""
    return life.bills and bool(life.volumes or registry.spec_of(life.provider).LASTING_FOLDER)


def _site(life: Life) -> str:
    return repr((life.provider, sorted(life.place.items()), life.account))


def _parks_unpriced(life: Life) -> bool:
    return life.bills and not (life.prices and life.prices["parked"])


def report(state: State, since: float, tokens: int | None) -> Report:
    """Asks all witnesses. `tokens` are those that the router has counted since then."""
    reporter = _Reporter(state, since)
    present = {node.first_name: node for node in state.nodes.values()}
    accounts, rows, known = reporter.record.nodes, [], 0.0
    for first_name in sorted(accounts, key=lambda name: natural_order(accounts[name].name)):
        row, total = reporter.node(first_name, present.get(first_name))
        if first_name in present or total.running or total.parked:
            rows.append(row)
            known += total.usd
    volumes = reporter.volumes()
    known += sum(volume["usd"] or 0 for volume in volumes)
    is_priced = all(one["usd"] is not None for one in (*rows, *volumes))
    figures = [row["cloud_usd"] for row in rows if row["usd"] != 0]
    notes = [*reporter.notes, *reporter.witnesses.notes]
    oldest = max((account.horizon for account in accounts.values()), default=0)
    if since < oldest - estimate.KEPT_DAYS * DAY:
        notes.append(f"nothing is kept from before {_iso(oldest - estimate.KEPT_DAYS * DAY)}")
    return {
        "is_estimate": True,
        "since": _iso(since),
        "until": _iso(reporter.now),
        "nodes": rows,
        "volumes": volumes,
        "usd": round(known, 6) if is_priced else None,
        "known_usd": round(known, 6),
        "cloud_usd": round(sum(filter(None, figures)), 6)
        if figures and None not in figures
        else None,
        "tokens": tokens,
        "usd_per_million_tokens": round(known / tokens * 1e6, 6) if tokens and is_priced else None,
        "notes": list(dict.fromkeys(notes)),
    }
