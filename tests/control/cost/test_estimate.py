"""What is made of the time in which nobody saw a node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling.spending import DAY, HOUR, interval
from gpunode.control.cost import budgets, estimate
from gpunode.control.cost.record import Charge, Life, Record
from gpunode.state.parking import Policy
from tests.common.scaling.test_spending import MARCH, PRICES


def at(hours):
    return MARCH + hours * HOUR


def record_of(*sightings, end=None, prices=PRICES, **policy):
    """Each sighting is an hour, and whether the machine ran then. It was rented at hour 0."""
    record = Record()
    account = record.account("chat-0")
    life = Life(start=at(0), seen=at(sightings[-1][0]), end=end and at(end), bills=True)
    account.add_life(
        "vast:1", life.model_copy(update={"prices": prices, "policy": Policy(**policy)})
    )
    for hour, is_running in sightings:
        account.glance(at(hour), is_running, prices)
    return record


def account_of(*sightings, **keys):
    return record_of(*sightings, **keys).nodes["chat-0"]


def hours(account, now):
    """Returns those running, those parked, and how many more it may have run."""
    total = estimate.Sums(account, at(now)).since(0)
    more = total.doubt / (PRICES["running"] - PRICES["parked"])
    return pytest.approx((total.running / HOUR, total.parked / HOUR, more), abs=1e-3)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, (20, 10, 0)),
        ({"idle": HOUR}, (3, 27, 17)),
        ({"max_uptime": 5 * HOUR}, (5, 25, 0)),
        ({"idle": HOUR, "max_uptime": 5 * HOUR}, (3, 27, 2)),
        ({"idle": HOUR, "max_uptime": 5 * HOUR, "enforced_by": "watch"}, (3, 27, 17)),
        ({"hours_per_day": 8}, (8, 22, 0)),
        ({"usd_per_month": 74.4 + 19}, (10, 20, 0)),
    ],
)
def test_a_node_that_was_found_parked_ran_until_its_first_limit(policy, expected):
    account = account_of((2, True), (20, False), **policy)
    assert hours(account, 30) == expected
    assert estimate.Sums(account, at(30)).since(0).guessed > 0


def test_a_days_budget_starts_anew_at_midnight():
    account = account_of((0.01, False), (20, True), (60, False), hours_per_day=8)
    assert hours(account, 60) == (12.01, 47.99, 19.99)


def test_a_node_that_is_seen_running_twice_leaves_no_doubt():
    total = estimate.Sums(account_of((1, True), (9, True), idle=60), at(9)).since(at(4))
    assert (total.usd, total.guessed) == (pytest.approx(10), 0)


def test_a_node_that_destroyed_itself_bills_nothing_afterwards():
    account = account_of((1, True), end=50, max_uptime=4 * HOUR, then="destroy")
    assert hours(account, 90) == (4, 0, 0)


def test_a_late_witness_corrects_the_guess_in_both_directions():
    for ran in (3, 15):
        record, told = record_of((2, True), (20, False), hours_per_day=8), Record()
        record = Record.parse(record.text())
        told.account("chat-0").add([interval(at(0), at(ran), True, PRICES)])
        told.account("chat-0").add([interval(at(ran), at(20), False, PRICES)])
        assert hours(estimate.joined(record, told).nodes["chat-0"], 20) == (ran, 20 - ran, 0)


def test_the_clouds_charges_narrow_a_guess_once_they_have_caught_up():
    account = account_of((2, True), end=200, idle=HOUR, usd_per_month=300, then="destroy")
    assert budgets.verdict(account, {"usd_per_month": 300}, at(200))
    account.lives["vast:1"].charge = Charge(at(0), at(20), 18)
    assert hours(account, 200) != (9, 0, 0)
    account.lives["vast:1"].charge = Charge(at(0), at(200), 18)
    assert hours(account, 200) == (9, 0, 0)
    assert not budgets.verdict(account, {"usd_per_month": 300}, at(200))


def test_an_unknown_price_is_not_taken_for_nothing():
    assert estimate.Sums(account_of((2, True), prices=None), at(2)).since(0).unpriced > HOUR


def test_a_machine_that_can_still_tell_gets_the_benefit_of_the_doubt():
    account = account_of((2, True), (20, False), idle=HOUR, hours_per_day=8)
    assert budgets.verdict(account, {"hours_per_day": 8}, at(21)) is None
    refused = budgets.verdict(account, {"hours_per_day": 8}, at(21), is_replaced=True)
    assert "spent until 2027-03-02 00:00 UTC (nobody saw it stop" in refused
    assert budgets.verdict(account, {"hours_per_day": 9}, at(21), is_replaced=True) is None
    assert budgets.verdict(account, {"hours_per_day": 1}, at(21)) == (
        "its hours_per_day is spent until 2027-03-02 00:00 UTC; wait, or raise limits.hours_per_day"
    )


def test_a_machine_that_was_to_go_and_is_seen_again_lives_on():
    leaving, later = record_of((1, True), end=2), record_of((5, True))
    assert hours(leaving.nodes["chat-0"], 9) == (2, 0, 0)
    for both in ((leaving, later), (later, leaving)):
        assert hours(estimate.joined(*both).nodes["chat-0"], 9) == (9, 0, 0)


@given(st.lists(st.tuples(st.integers(1, 2400), st.booleans()), min_size=1, max_size=12))
def test_compacting_and_merging_with_the_old_copy_keep_the_sums(sightings):
    record = record_of(*sorted(dict(sightings).items()), (2401, True), idle=HOUR)
    now, compacted = at(2401), Record.parse(record.text())
    estimate.compact(compacted, now)
    before = list(estimate.Sums(record.nodes["chat-0"], now).since(0))
    for after in (Record.parse(compacted.text()), estimate.joined(record, compacted)):
        total = estimate.Sums(after.nodes["chat-0"], now).since(0)
        assert [*total[:2], total.usd] == pytest.approx([*before[:2], before[4]], abs=0.1)


@pytest.mark.slow("thirty months of intervals")
def test_the_record_stops_growing():
    record, sizes = record_of((0, True)), []
    for month in range(30):
        account, start = record.account("chat-0"), MARCH + month * 30 * DAY
        for day in range(30):
            morning = start + day * DAY
            account.add([interval(morning, morning + HOUR, True, PRICES)])
            account.add([interval(morning + HOUR, morning + DAY, False, PRICES)])
        gone = Life(start=start, seen=start + DAY, end=start + DAY)
        record.account(f"gone-{month}").add_life("vast:2", gone)
        estimate.compact(record, start + 30 * DAY)
        sizes.append(len(record.text()))
    assert max(sizes[20:]) < 1.1 * max(sizes[:20]) < 40_000


def test_many_looks_at_a_steady_machine_take_the_room_of_two():
    assert len(account_of(*((hour, True) for hour in range(1, 99))).intervals) == 2


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ("{", "damaged"),
        ('{"nodes": {"a": {"name": "a", "intervals": [5]}}}', "damaged"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(stored, said):
    with pytest.raises(GpunodeError, match=said):
        Record.parse(stored)
