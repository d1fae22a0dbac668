"""The pure part of scaling, on a pretend clock."""

import datetime
import itertools
import math
import random
import zoneinfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.scaling import spending
from gpunode.router.scaling import policy, schedule
from gpunode.router.scaling.policy import Fitness
from tests.support.pretend_pool import Pool, scale, window

TICK = 20


def moment(text):
    return datetime.datetime.fromisoformat(text).timestamp()


# Late on the last day of a month, so that both budgets start afresh during a run.
START = moment("2027-03-31T22:00Z")

scales = st.builds(
    scale,
    min=st.integers(0, 2),
    target=st.integers(1, 8),
    up_after=st.sampled_from([20, 60, 300]),
    down_after=st.sampled_from([60, 300, 900]),
)
windows = st.builds(
    window,
    st.sets(st.integers(0, 6)),
    st.integers(0, 23),
    st.integers(1, 24),
    least=st.integers(0, 3),
)
budgets = st.fixed_dictionaries(
    {}, optional={"hours_per_day": st.floats(0.1, 2), "usd_per_month": st.floats(0.5, 17)}
)
# Each load lasts for some ticks.
traffic = st.lists(st.tuples(st.just(0) | st.integers(0, 40), st.integers(1, 40)), max_size=25)
counts = st.integers(2, 4)


def ticks(pool, loads):
    for load, length in loads:
        for _ in range(length):
            pool.tick(TICK, load)
            yield load


@given(scales, st.lists(windows, max_size=2), counts, budgets, traffic)
def test_never_above_count_or_a_budget_and_otherwise_never_below_min(
    keys, opening, count, budget, loads
):
    pool = Pool(keys | {"schedule": opening}, count, START, budget=budget)
    for load in ticks(pool, loads):
        usable = [node for node in pool.nodes if not pool.is_spent(node)]
        assert min(max(pool.least, bool(load)), len(usable)) <= pool.awake <= len(usable)
        assert pool.decision.wanted <= count
    for node, then in itertools.product(pool.nodes, (START, pool.now)):
        ran = node.ran(pool.now)
        hours = spending.totals(ran, *spending.day_of(then)).running_seconds / 3600
        assert hours <= budget.get("hours_per_day", 24)
        usd = spending.totals(ran, *spending.month_of(then)).usd
        assert usd <= budget.get("usd_per_month", math.inf)


@given(scales, counts, traffic)
def test_it_does_not_flap(keys, count, loads):
    pool, before, rose, fell = Pool(keys, count, START), 0, -math.inf, -math.inf
    for _ in ticks(pool, loads):
        if pool.awake > before:
            assert before == 0 or pool.now - fell >= keys["up_after"]
            rose = pool.now
        elif pool.awake < before:
            # A node that goes has been up for `down_after`, whatever came after it.
            starts = (n.intervals[-1] for n in pool.nodes if n.started is None and n.intervals)
            assert all(i["end"] - i["start"] >= keys["down_after"] for i in starts)
            assert pool.now - rose >= keys["down_after"]
            fell = pool.now
        before = pool.awake


@given(scales, counts, traffic, st.integers(0, 40))
def test_a_steady_load_ends_with_the_nodes_that_it_needs(keys, count, loads, last):
    pool = Pool(keys, count, START)
    list(ticks(pool, [*loads, (last, 2 + max(keys["up_after"], keys["down_after"]) // TICK)]))
    assert pool.awake == min(max(math.ceil(last / keys["target"]), keys["min"]), count)


def test_it_leaves_zero_at_once_with_one_node_and_adds_more_after_up_after():
    pool = Pool(scale(), 3, START)
    assert [pool.awake for _ in ticks(pool, [(0, 1), (50, 4)])] == [0, 1, 1, 1, 3]
    assert [pool.awake for _ in ticks(pool, [(8, 45)])] == [3] * 44 + [1]
    assert [pool.awake for _ in ticks(pool, [(0, 45)])] == [1] * 44 + [0]


def test_a_load_that_dips_now_and_then_still_adds_a_node_and_rare_peaks_add_none():
    for share, nodes in ((0.8, 2), (0.2, 1)):
        pool, draw = Pool(scale(), 3, START), random.Random(1).random
        for _ in range(600):
            pool.tick(1, 12 if draw() < share else 4)
        assert pool.awake == nodes


def test_running_nodes_come_first_and_none_is_started_for_a_load_that_has_passed():
    nodes = [Fitness.BARRED, Fitness.AILING, Fitness.PARKED, Fitness.RUNNING, Fitness.PARKED]
    assert policy.decide(policy.Decision(), scale(), 0, 1, nodes, 0).chosen == {3}
    assert policy.decide(policy.Decision(), scale(), 3, 0, nodes, 0).chosen == {2, 3, 4}
    asked = policy.decide(policy.Decision(), scale(), 0, 1, [Fitness.PARKED], 0)
    assert asked.chosen == {0}
    assert policy.decide(asked, scale(), 0, 0, [Fitness.PARKED], 1).chosen == set()


OFFICE = window(range(5), 8, 18, "Europe/Berlin")
NIGHT = window([4], 22, 6, "America/New_York")
LOST_HOUR = window([6], 2, 4, "Europe/Berlin")


@pytest.mark.parametrize(
    ("hours", "when", "is_open"),
    [
        (OFFICE, "2027-03-26T06:59Z", False),  # the Friday before summer time
        (OFFICE, "2027-03-26T07:00Z", True),
        (OFFICE, "2027-03-26T16:59Z", True),
        (OFFICE, "2027-03-26T17:00Z", False),
        (OFFICE, "2027-03-27T12:00Z", False),
        (OFFICE, "2027-03-29T06:00Z", True),  # the Monday after
        (OFFICE, "2027-03-29T16:00Z", False),
        (NIGHT, "2027-01-08T05:00-05:00", False),  # Thursday's night is not in it
        (NIGHT, "2027-01-08T22:00-05:00", True),
        (NIGHT, "2027-01-09T05:59-05:00", True),
        (NIGHT, "2027-01-09T06:00-05:00", False),
        (NIGHT, "2027-01-09T23:00-05:00", False),
        (window([6], 22, 6), "2027-01-04T01:00Z", True),  # from Sunday into Monday
        (window([0], 0, 24), "2027-01-04T23:59Z", True),
        (window([0], 0, 24), "2027-01-05T00:00Z", False),
        (LOST_HOUR, "2027-03-28T00:59Z", False),  # 02:00 never comes on that day
        (LOST_HOUR, "2027-03-28T01:00Z", True),
    ],
)
def test_a_window_follows_the_clocks_of_its_zone(hours, when, is_open):
    assert schedule.is_open(hours, moment(when)) == is_open


def test_an_open_window_takes_the_place_of_min():
    keys = scale(min=1, schedule=[window([0], 0, 6, least=0), window([0], 5, 9, least=2)])
    found = [schedule.minimum(keys, moment(f"2027-01-04T{h:02}:00Z")) for h in (1, 5, 9)]
    assert found == [0, 2, 1]


def test_zones_need_no_database_of_the_system():
    """Windows has none."""
    zoneinfo.reset_tzpath([])
    zoneinfo.ZoneInfo.clear_cache()
    try:
        assert schedule.is_open(OFFICE, moment("2027-03-29T06:00Z"))
    finally:
        zoneinfo.reset_tzpath()
