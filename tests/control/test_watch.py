import time
from types import SimpleNamespace

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.control.cost import budgets
from gpunode.control.watch import Watcher
from gpunode.remote import pool

HOUR = 3600


class Watched:
    """Stands for the machines and the watchdog of `vast-0`, which has run for ten hours."""

    def __init__(self, state):
        self.state, self.node, self.said = state, state.nodes["vast-0"], []
        self.node.parking = self.node.parking.model_copy(update={"then": "destroy"})
        self.node.changed = created = time.time() - 10 * HOUR
        self.machine = SimpleNamespace(id=self.node.instance, created=created, is_parked=False)
        self.left = None  # which its watchdog reports; without it, the node is silent
        self.told, self.place, self.addresses = [], None, []  # its intervals, and its SSH
        self.witnessed = []
        self.run_again()

    def run_again(self):
        self._watcher = Watcher(lambda name, text: self.said.append(text))

    def limit(self, **limits):
        none = {"idle": None, "max_uptime": None, "then": "park"}
        self.node.parking = self.node.parking.model_copy(update=none | limits)

    def stored(self):
        return IntervalStore(self.state.usage_folder()).read().get(self.node.first_name, [])

    def client(self, connection):
        self.addresses.append(connection.address)
        return self

    def intervals(self, known):
        self.told = spending.merged([*self.told, *known])
        return self.told

    def power(self, node):
        state = "parked" if self.machine.is_parked else "running"
        return SimpleNamespace(look=lambda: SimpleNamespace(state=state, place=self.place))

    def round(self):
        return self._watcher.round(self, [self.node.name])

    def limits(self):
        if self.left is None:
            raise GpunodeError("no answer")
        return {"left": self.left}

    def of(self, node):
        return [self.machine]

    def can_park(self, node):
        return True

    def park(self, node):
        return "it is parked"

    def destroy(self, node):
        return "it is deleted"


@pytest.fixture
def watched(state, monkeypatch):
    watched = Watched(state)
    monkeypatch.setattr(pool, "client", watched.client)
    monkeypatch.setattr(budgets, "witness", lambda state, nodes: watched.witnessed.extend(nodes))
    return watched


def test_only_news_is_reported_until_a_limit_is_reached(watched):
    for seconds in (2 * HOUR, HOUR, 0):
        watched.left = {"idle": seconds}
        assert watched.round()
    assert watched.said == ["watching; idle in 2h", "idle is reached, so it is deleted"]
    assert [node.name for node in watched.witnessed] == ["vast-0"]


def test_an_estimate_is_no_ground_to_delete_data(watched):
    watched.round()
    assert watched.said == ["max_uptime is reached, so it is parked"]


def test_a_silent_machine_without_data_is_deleted(watched):
    watched.node.steps = {"limits": watched.node.steps["limits"]}
    watched.round()
    assert watched.said == ["max_uptime is reached, so it is deleted"]


def test_silence_is_no_idleness(watched):
    watched.machine.created = watched.node.changed = time.time() - 6 * HOUR
    assert not watched.round()
    assert watched.said[0].startswith("its use is not known (no answer); max_uptime in ")


def test_a_parked_node_is_left_alone(watched):
    watched.machine.is_parked = True
    assert watched.round() and watched.said == ["it is parked or gone"]


@pytest.fixture
def wait(watched, monkeypatch):
    """Lets seconds pass on a pretend clock, which starts at noon."""
    now = [1_800_014_400.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    watched.machine.created = watched.node.changed = now[0] - 10 * HOUR
    return lambda seconds: now.append(now.pop() + seconds)


def test_a_budget_is_enforced_at_the_present_address_and_intervals_are_exchanged(watched, wait):
    watched.limit(hours_per_day=2)
    now = time.time()
    ours, its = (spending.interval(now - n, now - n + 9, True, spending.FREE) for n in (99, 50))
    IntervalStore(watched.state.usage_folder()).add(watched.node.first_name, [ours])
    watched.told, watched.left, watched.place = [its], {"hours_per_day": 60}, ("127.0.0.9", 2222)
    assert watched.round() and watched.stored() == watched.told == [ours, its]
    assert watched.addresses[-1].endswith("@127.0.0.9:2222")
    watched.left = {"hours_per_day": 0}
    assert watched.round() and watched.said[-1] == "hours_per_day is reached, so it is parked"


def test_a_silent_pool_node_is_counted_from_one_run_to_the_next(watched, wait):
    watched.limit(hours_per_day=1, max_uptime=2 * HOUR, is_scaled=True)
    for _ in range(6):
        watched.run_again()
        assert not watched.round()
        wait(600)
    assert watched.round() and watched.said[-1] == "hours_per_day is reached, so it is parked"
    assert spending.totals(watched.stored(), 0, time.time())[0] == pytest.approx(HOUR, abs=1)

    watched.machine.is_parked = True
    wait(600)
    watched.round()
    watched.machine.is_parked = False  # by an `up` that may bring a larger budget
    wait(60)
    assert not watched.round() and watched.said[-1].endswith("hours_per_day in 5m")
    wait(300)
    assert watched.round()


def test_uptime_starts_anew_after_a_parking_that_the_state_does_not_know(watched, wait):
    watched.machine.is_parked = True
    watched.round()
    watched.machine.is_parked = False
    wait(60)
    watched.run_again()
    assert not watched.round() and "max_uptime in " in watched.said[-1]


def test_a_damaged_store_does_not_end_the_watch(watched):
    store = IntervalStore(watched.state.usage_folder())
    store.path.parent.mkdir(parents=True, exist_ok=True)
    store.path.write_text("no database, but long enough to be looked at" * 9)
    watched.left = {"idle": 0}
    assert watched.round() and "is not recorded" in watched.said[0]
    assert watched.said[1] == "idle is reached, so it is deleted"
