"""What a plan allows on machines of which a stop leaves only one folder."""

import pytest

from gpunode.spec.loading.problems import SpecError
from tests.support.nodes import MACHINES
from tests.support.plans import plan

POD = MACHINES["runpod"]
PARKS = {"limits": {"idle": "30m"}}
SUDO = {"steps": {"s": {"run": "true", "sudo": True}}}
AGENT = {"binary": {"path": "/usr/bin/agent"}, "certificate": False}


def upload(to):
    return {"steps": {"s": {"upload": {"from": "README.md", "to": to}}}}


def planned(machine=POD, **group):
    keys = {"router": {}} if "scale" in group else {}
    return plan(
        {"g": {"machine": machine, "engines": {"ollama": {"model": "qwen3:4b"}}, **group}}, **keys
    )


ELSEWHERE = {
    "steps.s.sudo": SUDO,
    "steps.s.upload.to": upload("/etc/ours"),
    "agents.a.sudo": {"agents": {"a": AGENT | {"sudo": True}}},
    "agents.a.files./etc/a": {"agents": {"a": AGENT | {"files": {"/etc/a": "text"}}}},
    "models_dir": {"models_dir": "/workspace-2/models"},
}


@pytest.mark.parametrize("key", ELSEWHERE)
@pytest.mark.parametrize("parks", [PARKS, {"state": "parked"}, {"scale": {"down_after": "5m"}}])
def test_a_group_that_parks_refuses_what_a_stop_would_wipe(key, parks):
    with pytest.raises(SpecError, match=f"groups.g.{key}: .*a stop on RunPod wipes"):
        planned(**parks, **ELSEWHERE[key])
    planned(MACHINES["vast"], **parks, **ELSEWHERE[key])


@pytest.mark.parametrize("key", ELSEWHERE)
def test_it_is_allowed_if_the_machine_is_disposable_or_does_not_park(key):
    planned(POD | {"disposable": True}, **PARKS, **ELSEWHERE[key])
    for limits in (False, {"idle": "30m", "then": "destroy"}):
        assert "parking wipes" in planned(limits=limits, **ELSEWHERE[key]).nodes[0].parking.loss


@pytest.mark.parametrize("to", ["a", "~/a", "/root/a", "/workspace/a", "../workspace/a"])
def test_an_upload_to_a_place_that_lasts_is_allowed(to):
    assert planned(**PARKS, **upload(to)).nodes[0].parking.loss == ""


@pytest.mark.parametrize("to", ["../etc/a", "~/../a", "/workspace/../a", "//etc/a", "/rooted"])
def test_an_upload_cannot_leave_those_places_unnoticed(to):
    with pytest.raises(SpecError, match="is outside /workspace"):
        planned(**PARKS, **upload(to))


def test_only_what_the_node_cannot_repeat_makes_a_resume_need_an_up():
    machine = POD | {"disposable": True}
    assert planned(machine, **PARKS, **SUDO).nodes[0].parking.loss == ""
    loss = planned(machine, **PARKS, **upload("/etc/a")).nodes[0].parking.loss
    assert loss == "parking wipes the work of s"


@pytest.mark.parametrize("more", [{"scale": {"down_after": "5m"}}, {"volume": {"size_gb": 50}}])
def test_models_must_last_for_a_request_and_on_a_volume(more):
    with pytest.raises(SpecError, match="models_dir: is outside /workspace"):
        planned(POD | {"disposable": True}, models_dir="/data", **more)
    planned(POD, models_dir="/workspace/mine", **more)


def test_a_repeated_step_waits_for_an_engine_only_if_it_did_at_first():
    steps = {name: {"run": name, "sudo": True} for name in ("first", "second", "alone")}
    steps["first"]["after"], steps["second"]["after"] = ["ollama"], ["first"]
    found = planned(limits=False, steps=steps).nodes[0].steps
    waiting = {step.name for step in found if step.context.get("follows_an_engine")}
    assert waiting == {"step.first", "step.second"}
