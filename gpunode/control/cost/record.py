"""What has been seen of a stack's nodes. It is a stored format, in the state and in the project.

It holds facts alone. `gpunode.control.cost.estimate` guesses at the time between them anew at each
use, so a witness who turns up later corrects the guess. Any two records can be merged.
"""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, GetPydanticSchema, PlainSerializer, PlainValidator, ValidationError

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import GLANCE, Interval, Prices
from gpunode.spec.plain_dict import PlainDict
from gpunode.spec.providers.rented import Place
from gpunode.state.parking import Policy

FORMAT = 1
OWN_HOST = "host"  # in place of a machine's id


def _interval(stored: Any) -> Interval:
    if isinstance(stored, dict):
        stored = _row(stored)
    start, end, running, price = stored
    return {
        "start": float(start),
        "end": float(end),
        "running": bool(running),
        "usd_per_hour": float(price),
    }


def _row(one: Any) -> list[float]:
    return [one["start"], one["end"], int(one["running"]), one["usd_per_hour"]]


_Row = Annotated[Any, PlainValidator(_interval), PlainSerializer(_row, Any)]
StoredInterval = Annotated[Interval, GetPydanticSchema(lambda _, schema_of: schema_of(_Row))]


class Sum(NamedTuple):
    running: float = 0  # seconds, like the next three
    parked: float = 0
    guessed: float = 0  # of both, the time at which it may have run, and nobody saw
    unpriced: float = 0  # of both, the time whose price is not known
    usd: float = 0
    doubt: float = 0  # the dollars more that the guessed time may have cost

    def plus(self, other: "Sum") -> "Sum":
        return Sum(*(a + b for a, b in zip(self, other, strict=True)))


def dearer(one: Sum, other: Sum) -> Sum:
    return max(one, other, key=lambda sums: (sums.usd, sums.running, sums.parked))


class Charge(NamedTuple):
    """What a cloud said that it had charged for one machine."""

    since: float
    until: float  # when it said so
    usd: float


class Life(BaseModel):
    """The time for which a node had one machine."""

    start: float
    seen: float  # when it last was there
    end: float | None = None  # it was gone by then, or about to go
    prices: PlainDict[Prices] | None = None  # None if nobody knows them
    bills: bool = False
    policy: Policy = Policy()
    provider: str = ""  # these four are of a rented one
    place: Place = {}
    account: str = ""
    volumes: list[str] = []  # their names
    token: str = ""  # which a volume carries that goes with the node
    charge: Charge | None = None  # from the day on which it stopped unseen

    def merged(self, other: "Life") -> "Life":
        newer = max(other, self, key=lambda life: life.seen)
        ends = [life.end for life in (self, other) if life.end and life.end >= newer.seen]
        start = min(self.start, other.start)
        charges = filter(None, (self.charge, other.charge))
        charge = max(charges, key=lambda one: one.until, default=None)
        joint = {"start": start, "end": min(ends, default=None), "charge": charge}
        return newer.model_copy(update=joint)


class Account(BaseModel):
    """All that is known of one node, on whatever machines."""

    name: str
    group: str = ""
    lives: dict[str, Life] = {}  # by the machine's id
    intervals: list[StoredInterval] = []
    horizon: float = 0  # a midnight, before which only `days` tell the whole story
    days: dict[int, Sum] = {}  # by their starts

    @property
    def latest(self) -> Life | None:
        return max(self.lives.values(), key=lambda life: life.seen, default=None)

    def add(self, intervals: list[Interval]) -> None:
        self.intervals = spending.merged([*self.intervals, *intervals])

    def add_life(self, machine: str, life: Life) -> None:
        known = self.lives.get(machine)
        self.lives[machine] = known.merged(life) if known else life

    def glance(self, now: float, is_running: bool, prices: Prices | None) -> None:
        """Notes how the machine is at this moment."""
        # Of several like glances in a row, the first and the last say all.
        last = self.intervals[-2:]
        is_alike = len(last) == 2 and all(one["running"] == is_running for one in last)
        if is_alike and last[1]["end"] - last[1]["start"] < 2 * GLANCE:
            self.intervals.pop()
        self.add([spending.interval(now - GLANCE, now, is_running, prices or spending.FREE)])

    def end(self, now: float, but: str = "") -> None:
        """Notes that its machines are gone. Seeing one again later undoes that."""
        for machine, life in self.lives.items():
            if machine != but and not life.end and life.seen <= now:
                life.end = now

    def absorb(self, other: "Account") -> None:
        ours, theirs = self.latest, other.latest
        if theirs and (not ours or theirs.seen > ours.seen):
            self.name, self.group = other.name, other.group
        for machine, life in other.lives.items():
            self.add_life(machine, life.model_copy())
        self.add(other.intervals)
        self.horizon = max(self.horizon, other.horizon)
        for day, sums in other.days.items():
            self.days[day] = dearer(sums, self.days.get(day, sums))


class Record(BaseModel):
    format: int = 0  # `text` sets it
    looked: float = 0  # when all nodes were last asked
    written: float = 0  # by the Ledger, which knows its own stack's state by this
    nodes: dict[str, Account] = {}  # by their first names

    @classmethod
    def parse(cls, stored: str) -> Self:
        try:
            record = cls.model_validate_json(stored or "{}")
        except (ValidationError, TypeError):
            raise GpunodeError("it is damaged") from None
        if record.format > FORMAT:
            raise GpunodeError(f"it has format {record.format}; upgrade gpunode")
        return record

    def text(self) -> str:
        return self.model_copy(update={"format": FORMAT}).model_dump_json(exclude_defaults=True)

    def account(self, first_name: str, name: str = "", group: str = "") -> Account:
        """Returns the node's account, which it opens if there is none."""
        found = self.nodes.setdefault(first_name, Account(name=first_name))
        found.name, found.group = name or found.name, group or found.group
        return found
