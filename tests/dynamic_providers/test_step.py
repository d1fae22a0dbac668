import dataclasses
import json
import re

import pytest
from pulumi.runtime import rpc

from dynamic_providers._shared import stack_config
from dynamic_providers._shared.errors import Error
from dynamic_providers._shared.run_state import this_run
from gpunode.common.host import bytecode_file
from gpunode.node.rpc.loader import read_bytecode
from gpunode.plan.steps import kinds
from gpunode.remote import pool
from gpunode.state.login import Connection
from tests.dynamic_providers.conftest import opened
from tests.support.plans import plan

STEP = "g-0: step.db"


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").touch()
    return path


@pytest.fixture
def script(log):
    return {"run": f"echo ran >>{log}", "remove": f"echo removed >>{log}"}


@pytest.fixture
def made(lab, script):
    """A stack on which the step `db` has run, at the start of its next run."""
    lab.write({"db": script})
    lab.up(lab.host())
    assert lab.up(lab.step("db")) == "create"
    lab.new_run()
    return lab


def test_a_step_runs_once_and_again_when_it_changes(made, script, log):
    assert made.up(made.step("db")) == "same"
    made.write({"db": script | {"run": f"echo edited >>{log}"}})
    assert made.up(made.step("db")) == "update"
    assert log.read_text().split() == ["ran", "edited"]


def test_drift_is_stored_by_a_refresh_and_mended_by_the_next_up(lab, tmp_path, said):
    mark = tmp_path / "mark"
    lab.write({"db": {"run": f"touch {mark}", "check": f"test -e {mark}"}})
    lab.up(lab.host())
    lab.up(lab.step("db"))
    assert lab.refresh(STEP)["condition"] == "in place"
    mark.unlink()
    drift = lab.refresh(STEP)["condition"]
    assert drift != "in place" and f"{STEP}: drift: {drift}" in said
    assert lab.up(lab.step("db")) == "update" and mark.exists()


def test_a_change_waits_while_the_node_is_parked(made, script, log):
    made.write({"db": script | {"run": f"echo edited >>{log}"}})
    made.up(made.host(park=True))
    assert made.up(made.step("db")) == "update" and log.read_text().split() == ["ran"]
    made.up(made.host())
    assert made.up(made.step("db")) == "update" and log.read_text().split() == ["ran", "edited"]


def test_replacing_a_step_runs_it_again_and_removes_nothing(made, log):
    made.replace(made.step("db"))
    assert log.read_text().split() == ["ran", "ran"]


def test_a_step_that_leaves_is_removed_without_a_look_at_the_stack_file(made, log, monkeypatch):
    monkeypatch.delattr(stack_config, "outlines_by_node")
    made.write()
    made.up(made.host())
    made.delete(STEP)
    assert log.read_text().split() == ["ran", "removed"]


def test_destroy_removes_a_step_that_the_stack_file_still_has(made, log):
    made.delete(STEP)
    assert log.read_text().split() == ["ran", "removed"]


@pytest.mark.parametrize("is_only_the_deletion_targeted", [False, True])
def test_a_renamed_step_keeps_its_work(made, script, log, is_only_the_deletion_targeted):
    made.write({"store": script})
    if not is_only_the_deletion_targeted:
        made.up(made.step("store"))
    made.delete(STEP)
    assert log.read_text().split() == ["ran"]


def test_a_step_that_left_a_parked_rented_node_goes_at_the_resume(lab, log, said):
    step = {"run": "true", "remove": f'echo "$WORD" >>{log}', "secrets": {"WORD": "word"}}
    lab.write({"db": step}, secrets={"word": "hidden"})
    lab.up(lab.host())
    lab.up(lab.step("db"))
    lab.up(lab.host(park=True))
    lab.up(lab.step("db"))
    lab.state[STEP]["connection"] = lab.state[STEP]["connection"] | {"is_rented": True}
    lab.write(secrets={"word": "hidden"})
    lab.up(lab.host(park=True))
    lab.delete(STEP)
    assert said[-1].endswith("undone at its resume") and not log.read_text()
    lab.up(lab.host())
    assert log.read_text().split() == ["hidden"]


@pytest.mark.parametrize("is_in_a_later_run", [False, True])
def test_what_clients_use_outlasts_a_resume_until_pulumi_deletes_it(
    made, log, monkeypatch, is_in_a_later_run
):
    served = dataclasses.replace(kinds.CUSTOM, is_used_by_clients=True)
    monkeypatch.setattr(kinds, "named", lambda kind: served)
    made.up(made.host(park=True))
    made.up(made.step("db"))
    moved_from = {"is_rented": True, "local_folder": None, "address": "127.0.0.1:1"}
    made.state[STEP]["connection"] = made.state[STEP]["connection"] | moved_from
    made.write()
    made.up(made.host())
    assert log.read_text().split() == ["ran"]
    if is_in_a_later_run:
        made.new_run()
        assert made.up(made.host()) == "same"
    made.delete(STEP)
    assert log.read_text().split() == ["ran", "removed"]


def test_after_a_failure_nothing_that_clients_use_is_deleted(made):
    made.write({"db": {"run": "exit 3"}})
    with pytest.raises(Error, match=STEP):
        made.up(made.step("db"))
    made.state["g-0: gateway"] = made.state[STEP] | {"title": "g-0: gateway", "kind": "gateway"}
    with pytest.raises(Error, match=f"left as it is, since {STEP} failed"):
        made.delete("g-0: gateway")


def test_a_rollout_stops_at_the_first_node_that_fails(made, script, log):
    def in_turn(run):
        made.plan = plan({"g": {"machine": "local", "steps": {"db": script | {"run": run}}}}).nodes[
            0
        ]
        inputs = made.step("db")
        return made.up(inputs | {"context": inputs["context"] | {"rollout": "one_at_a_time"}})

    with pytest.raises(Error):
        in_turn("exit 3")
    assert this_run().rollouts["g"].failed == STEP
    with pytest.raises(Error, match="left as it is"):
        in_turn(f"echo second >>{log}")
    assert log.read_text().split() == ["ran"]


def test_a_change_that_is_taken_back_while_the_node_is_parked_leaves_nothing_pending(made, script):
    made.up(made.host(park=True))
    assert made.up(made.step("db")) == "same" and not made.state[STEP]["pending"]
    for run, is_pending in (("true", True), (script["run"], False)):
        made.write({"db": script | {"run": run}})
        made.up(made.host(park=True))
        assert made.up(made.step("db")) == "update" and made.state[STEP]["pending"] is is_pending


def test_a_parked_step_of_the_first_release_runs_when_its_node_does(made, log, script):
    made.write({"db": script | {"run": f"echo edited >>{log}"}})
    made.state[STEP] = made.step("db") | {"parked": True, "result": {}}
    assert made.up(made.step("db")) == "update" and log.read_text().split() == ["ran", "edited"]


def test_what_a_parked_host_lacks_is_no_drift(lab, tmp_path, said):
    mark = tmp_path / "mark"
    lab.write({"db": {"run": f"touch {mark}", "check": f"test -e {mark}"}})
    lab.up(lab.host())
    lab.up(lab.step("db"))
    pool.client(Connection(**lab.state[STEP]["connection"])).park()
    mark.unlink()
    assert lab.refresh(STEP)["condition"] == "in place" and not any("drift" in s for s in said)


def test_what_is_secret_is_no_stored_input_and_leaves_the_provider_marked(lab):
    lab.write({"db": {"run": "true", "secrets": ["db"]}}, secrets={"db": "hunter2"})
    for inputs in (lab.host, lambda: lab.step("db")):
        shown = lab.check(inputs(), {})
        made = lab.provider.create(shown)
        lab.state[made.id] = opened(made)
        for result in (made, lab.provider.read(made.id, lab.state[made.id])):
            plain = {key: v for key, v in result.outs.items() if not rpc.is_rpc_secret(v)}
            assert not re.search("hunter2|PRIVATE KEY", json.dumps([shown, plain]))
    assert "hunter2" in str(lab.state["g-0: step.db"]) and "connection" not in shown


def test_a_diff_without_a_check_finds_only_drift(lab):
    """A refresh asks for one, with the stored inputs."""
    lab.write({"db": {"run": "true"}})
    lab.up(lab.host())
    lab.up(lab.step("db"))
    shown = [
        lab.check(inputs, lab.state[inputs["title"]]) for inputs in (lab.host(), lab.step("db"))
    ]
    lab.new_run()
    for inputs in shown:
        assert not lab.provider.diff("", lab.state[inputs["title"]], inputs).changes
    drifted = lab.state["g-0: step.db"] | {"condition": "its check fails"}
    assert lab.provider.diff("", drifted, shown[1]).changes


def test_a_step_leaves_its_bytecode_for_later_logins_and_a_look_leaves_none(lab):
    lab.write({"db": {"run": "true"}})
    lab.up(lab.host())
    path = bytecode_file(lab.state["g-0: host"]["connection"]["layout"])
    assert read_bytecode(path) == {}
    lab.up(lab.step("db"))
    assert {"gpunode/node/rpc/server.py", "gpunode/node/steps/custom.py"} <= {*read_bytecode(path)}
