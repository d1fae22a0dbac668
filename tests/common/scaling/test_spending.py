import datetime
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.scaling import spending
from gpunode.common.scaling.spending import DAY, HOUR, interval, merged, totals

PRICES = {"running": 2.0, "parked": 0.1}


def moment(text):
    return datetime.datetime.fromisoformat(text).replace(tzinfo=datetime.UTC).timestamp()


MARCH = moment("2027-03-01")
some_intervals = st.lists(
    st.fixed_dictionaries(
        {
            "start": st.integers(0, 40),
            "end": st.integers(0, 40),
            "running": st.booleans(),
            "usd_per_hour": st.sampled_from([0, 0.1, 2]),
        }
    ),
    max_size=8,
)
budgets = st.fixed_dictionaries(
    {}, optional={"hours_per_day": st.floats(0.01, 24), "usd_per_month": st.floats(80, 900)}
)


def kind_at(intervals, second):
    covering = [one for one in intervals if one["start"] <= second < one["end"]]
    return max(((one["running"], one["usd_per_hour"]) for one in covering), default=None)


@given(some_intervals)
def test_each_moment_goes_to_its_dearest_witness(intervals):
    whole = merged(intervals)
    assert all(kind_at(whole, second) == kind_at(intervals, second) for second in range(41))
    assert all(one["start"] < one["end"] for one in whole)
    for before, after in itertools.pairwise(whole):
        assert before["end"] <= after["start"]
        assert kind_at(whole, after["start"] - 0.5) != kind_at(whole, after["start"])


@given(some_intervals, some_intervals, some_intervals)
def test_witnesses_may_be_heard_in_any_order_and_again(a, b, c):
    whole = merged(a + b + c)
    assert merged(merged(c + a) + merged(b)) == merged(whole + b) == whole


@given(some_intervals, st.integers(0, 40))
def test_totals_add_up_over_any_cut(intervals, cut):
    parts = zip(totals(intervals, -math.inf, cut), totals(intervals, cut, 40), strict=True)
    assert [a + b for a, b in parts] == pytest.approx(list(totals(intervals, 0, 40)))


@given(budgets, st.lists(st.floats(0, 3 * DAY), max_size=25))
def test_a_node_that_runs_for_all_that_is_left_never_exceeds_a_budget(budget, rests):
    now, ran = MARCH, [interval(MARCH - 1, MARCH, False, PRICES)]
    for rest in rests:
        if (now := now + rest) >= spending.month_of(MARCH)[1]:
            break
        ran = spending.parked_until(ran, now, PRICES)
        if not spending.spent(budget, ran, now, PRICES):
            until_midnight = spending.day_of(now)[1] - now
            seconds = min([until_midnight, *spending.left(budget, ran, now, PRICES).values()])
            ran.append(interval(now, now := now + seconds, True, PRICES))
    ran = spending.parked_until(ran, MARCH + 31 * DAY, PRICES)
    assert totals(ran, *spending.month_of(MARCH)).usd <= budget.get("usd_per_month", 1e9) + 1e-6
    for day in range(31):
        used = totals(ran, *spending.day_of(MARCH + day * DAY)).running_seconds
        assert used <= budget.get("hours_per_day", 24) * HOUR + 1e-3


@given(budgets, st.floats(0, 20 * DAY))
def test_a_spent_budget_ends_just_when_it_says(budget, seconds):
    ran, now = [interval(MARCH, MARCH + seconds, True, PRICES)], MARCH + seconds
    if spent := spending.spent(budget, ran, now, PRICES):
        assert spending.spent(budget, ran, (now + spent.until) / 2, PRICES) == spent
        assert not spending.spent(budget, ran, spent.until, PRICES)


@pytest.mark.parametrize(
    ("now", "first", "following"),
    [
        ("2028-02-29 23:59:59", "2028-02-01", "2028-03-01"),
        ("2026-12-31 12:00", "2026-12-01", "2027-01-01"),
        ("2027-01-01", "2027-01-01", "2027-02-01"),
    ],
)
def test_months_are_those_of_utc(now, first, following):
    assert spending.month_of(moment(now)) == (moment(first), moment(following))


def test_the_parked_rest_of_the_month_is_set_aside():
    left = spending.left({"usd_per_month": 74.4 + 19}, [], MARCH, PRICES)
    assert left == {"usd_per_month": pytest.approx(10 * HOUR)}


def test_a_tiny_budget_is_not_spent_before_it_is_used():
    assert not spending.spent({"hours_per_day": 0.005}, [], MARCH, PRICES)
    ran = [interval(MARCH, MARCH + 18, True, PRICES)]
    spent = spending.spent({"hours_per_day": 0.005}, ran, MARCH + 18, PRICES)
    assert str(spent) == "its hours_per_day is spent until 2027-03-02 00:00 UTC"


@given(st.floats(0.01, 120))
def test_a_budget_that_lasts_until_midnight_is_not_spent(before):
    now = MARCH + DAY - before
    assert not spending.spent(
        {"hours_per_day": 24}, [interval(MARCH, now, True, PRICES)], now, PRICES
    )
