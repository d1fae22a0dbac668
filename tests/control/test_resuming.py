"""`present` and `gpunode resume` against a simulated cloud. The stories have the machine's side."""

import json
from types import SimpleNamespace

import pytest

from dynamic_providers._pulumi import engine
from gpunode.clouds import operator_address
from gpunode.common.errors import GpunodeError
from gpunode.common.scaling import pauses
from gpunode.control import clients, following, pausing, present
from gpunode.control.machines import Machines, Unreported
from gpunode.control.resuming import choice, waking
from gpunode.control.state import State
from gpunode.remote import pool, steps
from gpunode.remote.errors import Refused
from gpunode.state import properties
from tests.clouds.conftest import clock, drained, hyperstack, vast  # noqa: F401
from tests.support.nodes import Node


class Rented:
    """Puts a simulator's machine in the place of the saved stack's, and answers for its SSH."""

    def __init__(self, project, cloud, provider, monkeypatch):
        self.project, self.cloud, self.name = project, cloud, f"{provider}-0"
        self.written, self.told, self.problems = {}, [], []
        kept = (f"::{self.name}", f"::{self.name}/", "Stack::", "Identity::", "ApiKey::")
        project.stored = [r for r in project.stored if any(part in r["urn"] for part in kept)]
        monkeypatch.setattr(engine, "log", lambda *given, **more: None)
        made = Node(provider).up().state
        for kind in ("claim", "machine"):
            resource = project.resource(kind.title(), f"{self.name}/{kind}")
            resource["outputs"] = resource["inputs"] = properties.pack(made[kind])
        host = project.outputs("Host", self.name)
        host["connection"] = self.node.connection.model_dump() | {
            "address": made["machine"]["address"]
        }
        client = SimpleNamespace(wake=lambda: None, check=lambda step: self.problems)
        client.expect_parking = client.wake
        client.intervals, client.limits = lambda known=(): [], dict
        monkeypatch.setattr(pool, "client", lambda connection, retry=True: client)
        monkeypatch.setattr(steps, "run", lambda *given: given[-1]("result", "smol answers"))
        monkeypatch.setattr(waking, "_WATCHDOG_SECONDS", -1)
        monkeypatch.setattr(operator_address, "look_up", lambda: f"{self.node.allow_from[0]}")
        monkeypatch.setattr(project, "config", lambda: self.config)
        monkeypatch.setattr(project, "stamp", lambda: "unchanged")
        project.stack_flags = ["--stack", "saved"]

    @property
    def config(self):
        return {f"gpunode:{k}": {"value": json.dumps(v)} for k, v in self.written.items()}

    @property
    def node(self):
        return State(self.project).nodes[self.name]

    @property
    def power(self):
        return Machines(State(self.project)).power(self.node)

    @property
    def now(self):
        return present.look(State(self.project)).nodes[self.name]

    def park(self):
        self.power.park(Unreported(""))
        return self

    def resume(self, *names):
        machines = Machines(State(self.project))
        chosen = choice.choose(machines, names)
        return waking.wake(machines, chosen, lambda node, text: self.told.append(text))


@pytest.fixture
def on_vast(project, vast, monkeypatch):  # noqa: F811
    return Rented(project, vast, "vast", monkeypatch)


@pytest.fixture
def on_hyperstack(project, hyperstack, monkeypatch):  # noqa: F811
    return Rented(project, hyperstack, "hyperstack", monkeypatch)


def test_a_node_is_seen_parked_and_then_at_its_new_address(on_vast):
    stored, state = on_vast.node, State(on_vast.project)
    assert on_vast.now.login == stored.login and on_vast.park().now.phase.is_parked
    with pytest.raises(GpunodeError, match="vast-0 is parked; run gpunode resume"):
        clients.operators_profile(present.look(state), None).choose("vast", None)

    pausing.in_folder(state.usage_folder())([pausing.by_hand("vast-0", is_pooled=False)])
    assert on_vast.resume() == choice.Outcome()
    assert on_vast.told[0].startswith("starting, at $0.") and on_vast.told[1] == "smol answers"
    host, port = on_vast.power.look().place
    assert on_vast.now.login.address == f"root@{host}:{port}" != stored.login.address
    [exported] = clients.export(present.look(state), "ci").endpoints
    assert exported.login.address.endswith(f"@{host}:{port}")
    assert not pauses.in_force(state.usage_folder())


def test_a_follower_notices_a_resume_and_keeps_it_while_the_cloud_is_silent(on_vast, monkeypatch):
    follower = following.of_state(on_vast.park().project, lambda state: state.nodes["vast-0"])
    assert follower.current.phase.is_parked and not follower.refresh()
    monkeypatch.setattr(following, "_LOOK_SECONDS", 0)
    on_vast.resume()
    assert follower.refresh() and follower.current.login == on_vast.now.login != on_vast.node.login
    monkeypatch.setenv("VAST_API_KEY", "wrong")
    assert not follower.refresh() and on_vast.now.login == on_vast.node.login


def test_a_broken_stack_file_holds_nothing_up_and_its_restrictions_hold(on_vast):
    on_vast.park().written = {"groups": {"vast": {"machine": "local", "state": "parked"}}}
    with pytest.raises(GpunodeError, match=r"groups\.vast\.state is parked"):
        on_vast.resume()
    on_vast.written = {"groups": {"vast": {"machine": "broken"}}, "max_usd_per_hour": 0.05}
    with pytest.raises(GpunodeError, match=r"raise gpunode:max_usd_per_hour of \$0.05"):
        on_vast.resume()
    assert on_vast.now.phase.is_parked
    on_vast.written["max_usd_per_hour"] = 5
    assert on_vast.resume() == choice.Outcome() and not on_vast.now.phase.is_parked


def test_a_node_with_a_pending_step_or_a_revoked_key_is_left_to_up(on_vast):
    step = on_vast.park().project.outputs("Step", "vast-0/base")
    step["pending"] = True
    assert on_vast.resume().for_up == {"vast-0": "it has pending steps (base)"}
    step |= {"pending": False, "secrets": {"api_keys": {"former": "gn-former"}}}
    assert on_vast.resume().for_up == {"vast-0": "it still holds a revoked key"}
    assert on_vast.now.phase.is_parked


def test_a_node_whose_machine_is_gone_is_left_to_up(on_vast):
    Machines(State(on_vast.project)).destroy(on_vast.node)
    assert on_vast.resume().for_up == {"vast-0": "its machine is gone"}
    assert "has no machine any longer" in on_vast.now.parked_text


def test_a_spent_node_is_not_started(on_vast, clock, monkeypatch):  # noqa: F811
    from gpunode.control.cost import budgets

    monkeypatch.setattr(budgets, "verdict", lambda *given: "its hours_per_day is spent until then")
    assert "spent until then" in on_vast.park().resume().failures["vast-0"]
    assert on_vast.now.phase.is_parked


def test_a_machine_is_parked_again_unless_its_limits_are_seen_to_hold(on_vast, monkeypatch):
    on_vast.park().problems.append("the watchdog is not running")
    assert "the watchdog is not running" in on_vast.resume().for_up["vast-0"]
    assert "so it is parked" in on_vast.told[-1] and on_vast.now.phase.is_parked

    def refuse(connection, retry=True):
        raise Refused("it refuses our keys")

    monkeypatch.setattr(pool, "client", refuse)
    assert "refuses our keys" in on_vast.resume().failures["vast-0"]
    assert on_vast.now.phase.is_parked


def test_a_taken_gpu_leaves_the_node_parked(on_hyperstack):
    on_hyperstack.park().cloud.switch_on("restore_without_stock", 1)
    assert "it stays parked (" in on_hyperstack.resume().failures["hyperstack-0"]
    assert on_hyperstack.now.phase.is_parked


def test_a_firewall_that_would_shut_the_operator_out_is_left_to_up(on_hyperstack, monkeypatch):
    monkeypatch.setattr(operator_address, "look_up", lambda: "198.51.100.9/32")
    assert "your present address" in on_hyperstack.park().resume().for_up["hyperstack-0"]
    assert on_hyperstack.now.phase.is_parked
