"""The report and the provider's books against the simulators, without Pulumi or hosts."""

import time
from types import SimpleNamespace

import pytest

from dynamic_providers._shared import spending as books
from dynamic_providers._shared.cloud import of as cloud_of
from gpunode.cli import cost
from gpunode.clouds.lifecycle import removal
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.common.scaling.spending import HOUR
from gpunode.control.cost import budgets, estimate, keeping
from gpunode.control.cost.record import Record
from gpunode.control.cost.report import report
from gpunode.control.machines import Unreported
from gpunode.control.state import Node as StoredNode
from gpunode.control.state import State
from tests.clouds.conftest import clock, cloud, drained, hyperstack, vast  # noqa: F401
from tests.support.calendar_days import one_day_for
from tests.support.nodes import Node, new_process
from tests.support.saved_stack import SavedProject


class Books:
    """Holds the Ledger's record from run to run, and stands for the state."""

    def __init__(self, folder, node):
        self.project, self.node, self.record = SavedProject(folder), node, Record()

    def after(self, run):
        run()
        self.record = estimate.joined(self.record, Record.parse(books.stored()))
        return self

    def pass_hours(self, hours):
        """Moves all that is recorded into the past."""
        for account in self.record.nodes.values():
            for one in account.intervals:
                one["start"], one["end"] = one["start"] - hours * HOUR, one["end"] - hours * HOUR
            for life in account.lives.values():
                life.start, life.seen = life.start - hours * HOUR, life.seen - hours * HOUR
                life.end = life.end and life.end - hours * HOUR
        return self

    @property
    def state(self):
        rental, stored = self.node.rental, self.node.state
        node = StoredNode("chat-0", "", "chat", "chat-0", parking=rental.parking.policy)
        node.claim, node.machine = stored.get("claim"), stored.get("machine")
        return SimpleNamespace(
            project=self.project,
            nodes={"chat-0": node} if stored else {},
            ledger=self.record.text(),
            router=None,
            usage_folder=lambda: self.project.usage_folder(rental.stack),
        )

    def report(self, tokens=None):
        new_process()
        return report(self.state, time.time() - 100 * HOUR, tokens)


def rented(tmp_path, provider, **group):
    node = Node(provider, group)
    return Books(tmp_path, node).after(node.up)


def test_hours_money_and_tokens_also_of_a_machine_that_is_gone(cloud, tmp_path, capsys):  # noqa: F811
    stack = rented(tmp_path, cloud.name)
    price, machine = stack.node.machine["usd_per_hour"], stack.node.machine["machine_id"]
    cloud.charged[int(stack.node.machine["instance"])] = 12.5
    stack.pass_hours(10).after(stack.node.destroy).pass_hours(20)
    found = stack.report(tokens=2_000_000)
    [row] = found["nodes"]
    assert (row["state"], row["machines"], row["hours_guessed"]) == ("gone", [machine], 0)
    assert (row["hours_running"], row["hours_parked"]) == pytest.approx((10, 0), abs=0.02)
    assert found["usd"] == pytest.approx(10 * price, rel=0.01) and price > 0
    assert found["usd_per_million_tokens"] == pytest.approx(5 * price, rel=0.01)
    assert row["cloud_usd"] == found["cloud_usd"] == 12.5 and found["notes"] == []
    cost.show(found)
    shown = capsys.readouterr().out
    assert "An estimate" in shown and f"${found['usd']:.2f}" in shown and "CLOUD'S" in shown


def test_a_machine_that_vanished_unseen_ran_for_what_its_cloud_charged(cloud, tmp_path):  # noqa: F811
    stack = rented(tmp_path, cloud.name).pass_hours(90)
    prices = stack.node.machine["prices"]
    cloud.charged[int(stack.node.machine["instance"])] = (
        5 * prices["running"] + 85 * prices["parked"]
    )
    removal.destroy(cloud_of(stack.node.machine), stack.node.machine["instance"], Unreported(""))
    found = stack.report()
    assert found["nodes"][0]["hours_running"] == pytest.approx(5, abs=0.05)
    assert "by what its cloud has charged" in found["notes"][0]


def test_a_kept_volume_goes_on_billing_in_sight(hyperstack, tmp_path):  # noqa: F811
    stack = rented(tmp_path, "hyperstack", volume={"size_gb": 100})
    assert stack.report()["volumes"] == []
    keeping.path_for(stack.state).unlink()
    found = stack.after(stack.node.destroy).pass_hours(50).report()
    [volume] = found["volumes"]
    assert volume["usd"] == pytest.approx(50 * volume["usd_per_hour"], rel=0.01)
    assert found["usd"] >= volume["usd"] > 0


def test_a_cloud_that_cannot_be_asked_is_a_note(vast, tmp_path):  # noqa: F811
    stack = rented(tmp_path, "vast").pass_hours(3)
    vast.accounts = {}
    found = stack.report()
    assert found["nodes"][0]["state"] == "unknown" and found["usd"] > 0
    assert any("the cloud of chat-0 cannot be asked" in note for note in found["notes"])


def test_a_routers_intervals_spend_a_budget_and_nothing_is_woken(vast, tmp_path):  # noqa: F811
    one_day_for(30)
    stack = rented(tmp_path, "vast", limits={"usd_per_month": 500}, state="running")
    state, now = stack.state, time.time()
    nodes = list(state.nodes.values())
    assert budgets.refusal(state, nodes) == {}
    dear = spending.interval(now - 1, now, True, {"running": 600 * HOUR, "parked": 0})
    IntervalStore(state.usage_folder()).add("chat-0", [dear])
    vast.calls.clear()
    assert "its usd_per_month is spent until" in budgets.refusal(state, nodes)["chat-0"]
    [row] = stack.report()["nodes"]
    assert row["spent_until"] and row["budgets"]["usd_per_month"]["left"] == 0
    assert vast.changes() == []


def test_a_damaged_copy_is_named_and_kept(vast, tmp_path):  # noqa: F811
    stack = rented(tmp_path, "vast")
    (path := keeping.path_for(stack.state)).parent.mkdir(parents=True)
    path.write_text("{")
    assert f"{path} is left out: it is damaged" in stack.report()["notes"]
    assert path.read_text() == "{"


def test_the_last_releases_state_is_enough_and_no_price_is_not_zero(tmp_path, monkeypatch, capsys):
    """Its clouds and hosts are long gone, and are not asked."""
    from gpunode import clouds
    from gpunode.clouds.errors import CloudError

    def refuse(*arguments):
        raise CloudError("no key")

    monkeypatch.setattr(clouds, "connect", refuse)
    state = State(SavedProject(tmp_path))
    state.nodes = {name: node for name, node in state.nodes.items() if node.claim}
    unpriced = next(n for n in state.nodes.values() if n.claim["provider"] == "openstack")
    unpriced.machine["context"]["rental"]["has_price"], unpriced.machine["usd_per_hour"] = False, 0
    for node in state.nodes.values():
        node.created = node.changed = time.time() - 2 * HOUR
    found = report(state, 0, 1000)
    money = {row["node"]: row["usd"] for row in found["nodes"]}
    assert money["vast-0"] > 0 and money[unpriced.name] is None and found["known_usd"] > 0
    assert found["usd"] is found["usd_per_million_tokens"] is None
    cost.show(found)
    assert "not known" in (shown := capsys.readouterr().out) and "more than $" in shown
