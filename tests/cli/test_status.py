"""What `gpunode status` prints of the saved stack, and of a real router."""

import contextlib
import json
import time

import pytest
from typer.testing import CliRunner

from gpunode.cli import status as command
from gpunode.cli import status_view
from gpunode.cli.app import app
from gpunode.common.scaling import pauses, spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.control import endpoints
from gpunode.control.nodes import routing, status
from gpunode.control.state import State
from gpunode.router.clients import key_digest
from gpunode.state.parking import Policy
from tests.router.rig import Rig
from tests.support.reporting_nodes import ENGINE, ReportingNodes
from tests.support.saved_stack import SavedProject


@pytest.fixture
def state(tmp_path, monkeypatch):
    made = State(SavedProject(tmp_path))
    monkeypatch.setattr(command, "read_state", lambda stack: made)
    return made


@pytest.fixture
def nodes(state, monkeypatch):
    return ReportingNodes(state, monkeypatch)


def shown(*arguments, exits=0):
    result = CliRunner().invoke(app, ["status", *arguments], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result.stdout


def test_it_shows_versions_restarts_and_room(nodes):
    row = " ".join(shown("vast").splitlines()[1].split())
    assert row.endswith("21763/v1 0.33.3 2 (1 hung) 50/100 GiB 1.5/24 GiB")
    told = json.loads(shown("vast", "--json"))["vast-0"]
    released = {"stage": "done", "status": "ready", "failure": None, "limits": {}, "warning": None}
    assert told.items() >= released.items() and told["engines"] == {"ollama": ENGINE}


def test_it_tells_what_a_watchdog_reports(state, nodes):
    state.nodes["openstack-0"].parking = Policy(idle=900, hours_per_day=10)
    nodes.limits |= {"then": "park", "enforced_by": "watch", "busy": None, "failure": "no key"}
    nodes.limits["left"] = {"idle": 600, "hours_per_day": 5400}
    assert shown("openstack", exits=1).splitlines()[-2:] == [
        "openstack-0: limits: idle in 10m, then park, if gpunode watch runs; no key",
        "openstack-0: budget: hours_per_day leaves 1h30m of running today",
    ]


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        (Policy(is_wanted=True), "the stack file parks it; write state: running"),
        (Policy(idle=60), "it parks itself by its limits (idle); gpunode resume wakes it"),
        (Policy(idle=60, is_scaled=True), "no router answers that could wake it"),
    ],
)
def test_a_node_that_is_parked_on_purpose_is_no_failure(state, nodes, policy, said):
    state.nodes["vast-0"].parking = policy
    nodes.parked.add("vast-0")
    assert f"vast-0: parked: {said}" in shown("vast") and not nodes.asked["ssh"]


def test_a_machine_that_nobody_here_has_parked_is_one(state, nodes):
    state.nodes["vast-0"].parking = Policy()
    nodes.parked.add("vast-0")
    assert "its cloud has stopped it" in shown("vast", exits=1)
    pauses.put(state.usage_folder(), pauses.by_park("vast-0"))
    assert "gpunode park has parked it" in shown("vast")


def test_a_spent_budget_is_told_with_its_end(state, nodes, monkeypatch):
    noon = spending.day_of(time.time())[1] + spending.DAY / 2
    monkeypatch.setattr(time, "time", lambda: noon)
    state.nodes["vast-0"].parking = Policy(hours_per_day=1)
    nodes.parked.add("vast-0")
    ran = spending.interval(noon - 7200, noon - 3600, True, spending.FREE)
    IntervalStore(state.usage_folder()).add("vast-0", [ran])
    end = time.strftime("%Y-%m-%d", time.gmtime(noon + spending.DAY))
    assert f"parked: its hours_per_day is spent until {end} 00:00 UTC; after that" in shown("vast")


def test_it_asks_the_router_and_gives_its_key_to_no_other_program(
    state, nodes, tmp_path, downloads
):
    def told(port):
        state.published_url = f"http://127.0.0.1:{port}/v1"
        assert endpoints.router(state).url == state.published_url
        return shown("vast")

    state.router, state.router_key = {"local_port": 1, "clients": {}}, "gn-_router"
    with contextlib.closing(Rig(tmp_path / "router")) as rig:
        rig.add_engine("vast-0")
        assert "HTTP 401" in told(rig.port)  # so it has not sent the router's own key
        rig.table["clients"]["_status"] = {"key_sha256": key_digest(state.status_key), "limits": {}}
        assert f"router: {rig.url}/v1: 0 running, 0 held" in told(rig.port)
        assert json.loads(shown("vast", "--json"))["vast-0"]["router"]["running"] == 0
    assert "router: it is not running; start it with gpunode router" in told(rig.port)
    assert "another program has its port" in told(downloads.url.rpartition(":")[2])
    assert "gn-_router" not in str(downloads.requests)


def _report(state, word, pool_state, doing, load=0):
    member = {"node": "vast-0", "state": pool_state, "doing": doing}
    pool = {"group": "vast", "load": load, "wanted": min(load, 1), "count": 1, "nodes": [member]}
    found = {"vast-0": status.Status("machine", word, "no answer" * (word != "parked") or None)}
    return status.completed(state, found, routing.Routing("URL", held=load, pools=[pool]))


def test_without_a_terminal_only_changes_are_printed(state, monkeypatch, capsys):
    state.nodes["vast-0"].parking = Policy(idle=60, is_scaled=True)
    reports = [
        *[_report(state, "parked", "parked", "")] * 2,
        _report(state, "parked", "parked", "its GPU is taken; next try in 1m20s", 3),
        _report(state, "parked", "parked", "its GPU is taken; next try in 38s", 3),
        waking := _report(state, "unreachable", "waking", "its machine starts", 3),
        status.Report({}, waking.routing),
    ]
    monkeypatch.setattr(command, "_reports", lambda live: reports)
    command._print_changes(type("Live", (), {"problem": ""}), as_json=False)
    assert [line[20:] for line in capsys.readouterr().out.splitlines()] == [
        "vast-0: parked: its pool does not need it now; the router wakes it when it does",
        "the router: URL: 0 running, 0 held; vast: load 0, wants 0 of 1 (1 parked)",
        "vast-0: parked: its GPU is taken; next try in 1m20s",
        "the router: URL: 0 running, 3 held; vast: load 3, wants 1 of 1 (1 parked)",
        "vast-0: waking; router: its machine starts",
        "the router: URL: 0 running, 3 held; vast: load 3, wants 1 of 1 (1 waking)",
        "vast-0: it has left the stack",
    ]
    assert status_view.as_json(waking)["vast-0"]["ok"]
