"""Guesses what a node did while nobody saw it, and sums facts and guesses up. It is pure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import DAY, HOUR, Interval, Prices
from gpunode.control.cost.record import Account, Life, Record, Sum, dearer

KEPT_DAYS = 400
CHARGE_LAG = DAY  # by which a cloud's figure is taken to trail at most
CHARGES = "charges"  # in place of a limit's name
_SLIGHT = 60  # seconds; a doubt about less than this is not worth a word


class Gap(NamedTuple):
    """A time in a machine's life that no interval covers."""

    life: Life
    start: float
    end: float
    was_running: bool  # just before it
    is_running: bool | None  # just after it; None if the machine has not been seen since
    run_start: float  # since when it had been running then


class Guess(NamedTuple):
    """The machine ran from the gap's start on, and was then parked or destroyed."""

    gap: Gap
    likely_end: float  # of its running
    latest_end: float
    limit: str = ""  # that ends it at `likely_end`, if one does

    @property
    def is_sure(self) -> bool:
        gap = self.gap
        is_steady = gap.was_running == gap.is_running or not (gap.was_running or gap.is_running)
        is_unknown = self.latest_end > self.likely_end or not is_steady
        return not is_unknown or self.latest_end - gap.start < _SLIGHT

    def intervals(self, at_most: bool = False) -> list[Interval]:
        gap, until = self.gap, self.latest_end if at_most else self.likely_end
        prices = gap.life.prices or spending.FREE
        found = [spending.interval(gap.start, until, True, prices)]
        is_gone = self.limit and gap.life.policy.then == "destroy" and gap.is_running is None
        return found if is_gone else [*found, spending.interval(until, gap.end, False, prices)]


def spans(account: Account, now: float) -> Iterator[tuple[Life, float]]:
    """Yields each life with its end. A machine is taken to have gone when the next one came."""
    lives = sorted(account.lives.values(), key=lambda life: life.start)
    for life, following in zip(lives, [*lives[1:], None], strict=False):
        end = min(life.end or now, now)
        yield life, min(end, max(following.start, life.seen)) if following else end


def gaps(account: Account, now: float) -> Iterator[Gap]:
    for life, end in spans(account, now):
        reached, is_running, run_start = life.start, True, life.start
        for one in account.intervals:
            if one["end"] <= life.start or one["start"] >= end:
                continue
            if one["start"] > max(reached, account.horizon):
                yield Gap(life, reached, one["start"], is_running, one["running"], run_start)
            if one["running"] and not is_running:
                run_start = one["start"]
            reached, is_running = one["end"], one["running"]
        if end > max(reached, account.horizon):
            yield Gap(life, reached, end, is_running, None, run_start)


def _budget_end(gap: Gap, known: list[Interval]) -> tuple[float, str]:
    """Returns when a budget would stop a node that runs on through the gap, and which budget."""
    budget, prices, moment = gap.life.policy.budget, gap.life.prices or spending.FREE, gap.start
    before = [one for one in known if one["start"] < gap.start]
    while budget and moment < gap.end:
        so_far = [*before, spending.interval(gap.start, moment, True, prices)]
        left = spending.left(budget, so_far, moment, prices)
        limit, midnight = min(left, key=left.__getitem__), spending.day_of(moment)[1]
        if moment + left[limit] < midnight:
            return moment + left[limit], limit
        moment = midnight
    return math.inf, ""


def _charged_end(gap: Gap, known: list[Interval]) -> float | None:
    """Returns when the machine stopped by its cloud's charges, unless those may still grow."""
    life = gap.life
    if not (life.charge and life.prices and life.charge.since <= gap.start < life.charge.until):
        return None
    parked = 0 if life.policy.then == "destroy" else life.prices["parked"]
    if (extra := life.prices["running"] - parked) <= 0:
        return None
    since, until = max(life.charge.since, life.start), min(life.charge.until, life.end or math.inf)
    idle = spending.interval(since, until, False, {"running": 0, "parked": parked})
    unexplained = life.charge.usd - spending.totals([*known, idle], since, until).usd
    end = gap.start + unexplained / extra * HOUR
    return end if end + CHARGE_LAG <= life.charge.until else None


def _guess(gap: Gap, known: list[Interval]) -> Guess:
    policy = gap.life.policy
    if not gap.was_running:
        return Guess(gap, gap.start, gap.end if gap.is_running else gap.start)
    if gap.is_running and not policy.is_scaled:
        return Guess(gap, gap.end, gap.end)
    ends = [(gap.end, ""), _budget_end(gap, known)]
    if policy.max_uptime:
        ends.append((max(gap.run_start + policy.max_uptime, gap.start), "max_uptime"))
    # Requests may have put the idle limit off, and `gpunode watch` may not have been running.
    latest = min(ends)[0] if policy.enforced_by == "node" else gap.end
    if policy.idle:
        ends.append((gap.start + policy.idle, "idle"))
    likely, limit = min(ends)
    if (charged := _charged_end(gap, known)) is not None:
        # Without any limit, nothing else speaks against an earlier end.
        end = min(max(charged, likely if limit == "idle" else gap.start), latest)
        return Guess(gap, end, end, CHARGES)
    return Guess(gap, likely, latest, limit)


def guesses(account: Account, now: float) -> list[Guess]:
    found, known = [], list(account.intervals)
    for gap in gaps(account, now):
        found.append(guess := _guess(gap, known))
        known += guess.intervals()
    return found


def assumed(account: Account, now: float, is_replaced: bool = False) -> list[Guess]:
    """Returns the guesses as a budget counts them.

    A machine that is gone can never tell its side, so there the dearest guess counts, unless a
    router has kept the books. A machine that is kept corrects a low guess as soon as it runs.
    """

    def counted(guess: Guess) -> Guess:
        life = guess.gap.life
        is_lost = (is_replaced or life.end) and guess.gap.was_running and not life.policy.is_scaled
        return guess._replace(likely_end=guess.latest_end) if is_lost else guess

    return [counted(guess) for guess in guesses(account, now)]


def with_guesses(account: Account, guessed: list[Guess]) -> list[Interval]:
    added = (one for guess in guessed for one in guess.intervals())
    return spending.merged([*account.intervals, *added])


def prices_of(account: Account) -> Prices:
    return (account.latest and account.latest.prices) or spending.FREE


def _overlap(start: float, end: float, since: float, until: float) -> float:
    return max(min(end, until) - max(start, since), 0)


class Sums:
    """Sums one account up, over any times until `now`."""

    def __init__(self, account: Account, now: float) -> None:
        self._account, self._now = account, now
        self.guesses = guesses(account, now)
        self._all = with_guesses(account, self.guesses)

    def _unpriced(self, since: float, until: float) -> float:
        seconds = 0.0
        for life, end in spans(self._account, self._now):
            for one in self._all if life.bills else ():
                if not one["usd_per_hour"] and (one["running"] or not life.prices):
                    first, last = max(since, life.start), min(until, end)
                    seconds += _overlap(one["start"], one["end"], first, last)
        return seconds

    def _from_intervals(self, since: float, until: float) -> Sum:
        guessed = doubt = 0.0
        for guess in (guess for guess in self.guesses if not guess.is_sure):
            prices = guess.gap.life.prices or spending.FREE
            guessed += _overlap(guess.gap.start, guess.latest_end, since, until)
            more = _overlap(guess.likely_end, guess.latest_end, since, until)
            doubt += more * (prices["running"] - prices["parked"]) / HOUR
        running, parked, usd = spending.totals(self._all, since, until)
        return Sum(running, parked, guessed, self._unpriced(since, until), usd, doubt)

    def by_day(self, since: float, until: float) -> dict[int, Sum]:
        """Sums each day up. One before the horizon counts whole, since only its sum is kept."""
        account, found = self._account, {}
        first = min([*account.days, *(one["start"] for one in self._all[:1]), until])
        for day in range(int(spending.day_of(max(since, first))[0]), math.ceil(until), DAY):
            if day >= account.horizon:
                found[day] = self._from_intervals(max(day, since), min(day + DAY, until))
                continue
            # A router's own file may tell more of that day than the state knew.
            running, parked, usd = spending.totals(account.intervals, day, day + DAY)
            found[day] = dearer(account.days.get(day, Sum()), Sum(running, parked, usd=usd))
        return found

    def since(self, moment: float) -> Sum:
        total = Sum()
        for sums in self.by_day(moment, self._now).values():
            total = total.plus(sums)
        return total


def fold(account: Account, horizon: float) -> None:
    """Keeps only each day's sum of what lies before `horizon`, and drops the oldest of those."""
    oldest = horizon - KEPT_DAYS * DAY
    if horizon > account.horizon:
        latest = max([horizon, *(one["end"] for one in account.intervals[-1:])])
        days = Sums(account, latest).by_day(oldest, horizon)
        account.days = {day: Sum(*(round(n, 4) for n in s)) for day, s in days.items() if any(s)}
        account.horizon = horizon
    # The last interval before the horizon stays, since the next guess starts from it.
    past = sum(one["end"] <= account.horizon for one in account.intervals)
    account.intervals = account.intervals[max(past - 1, 0) :]
    account.days = {day: sums for day, sums in account.days.items() if day >= oldest}
    account.lives = {m: life for m, life in account.lives.items() if (life.end or horizon) > oldest}


def compact(record: Record, now: float) -> None:
    """Bounds the record's size: only this month and the last are kept interval by interval."""
    last_month = spending.month_of(spending.month_of(now)[0] - 1)[0]
    for account in record.nodes.values():
        fold(account, last_month)
    record.nodes = {name: one for name, one in record.nodes.items() if one.lives or one.days}


def joined(*records: Record) -> Record:
    """Merges the records into a new one. Merging one of them in again changes nothing."""
    whole = Record(looked=max((record.looked for record in records), default=0))
    for record in records:
        for name, account in record.model_copy(deep=True).nodes.items():
            if not (known := whole.nodes.get(name)):
                whole.nodes[name] = account
                continue
            # What one of them has seen before the other's horizon must not get lost behind it.
            earlier, later = sorted((known, account), key=lambda one: one.horizon)
            if earlier.horizon < later.horizon:
                fold(earlier, later.horizon)
            known.absorb(account)
    return whole
