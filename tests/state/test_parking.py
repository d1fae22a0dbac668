import itertools

import pytest

from gpunode.state.parking import (
    Event,
    Intent,
    Parking,
    Phase,
    Policy,
    event_of,
    resume_variables,
    sighting,
)

RUNNING, PARKED, HELD, ESCAPED = Phase.RUNNING, Phase.PARKED, Phase.HELD, Phase.ESCAPED
EVENTS = (
    Event.HOLD,
    Event.WAKE,
    Event.PASS_OVER,
    Event.FOUND_PARKED,
    Event.FOUND_RUNNING,
    Event.LEAVE,
)
TABLE = {
    RUNNING: (HELD, RUNNING, RUNNING, PARKED, RUNNING, RUNNING),
    PARKED: (HELD, RUNNING, PARKED, PARKED, RUNNING, PARKED),
    HELD: (HELD, RUNNING, RUNNING, HELD, ESCAPED, PARKED),
    ESCAPED: (HELD, RUNNING, RUNNING, HELD, ESCAPED, RUNNING),
}


@pytest.mark.parametrize(("phase", "event"), list(itertools.product(Phase, Event)))
def test_each_event_leads_from_each_phase_to_one_other(phase, event):
    assert phase.after(event) is TABLE[phase][EVENTS.index(event)]


def test_only_an_up_that_leaves_the_node_as_it_is_needs_a_look():
    pairs = itertools.product(Phase, Event)
    left = {
        (RUNNING, Event.PASS_OVER),
        (PARKED, Event.PASS_OVER),
        *((p, Event.LEAVE) for p in Phase),
    }
    assert {(p, e) for p, e in pairs if p.must_look(e)} == left


@pytest.mark.parametrize(
    ("stored", "phase"),
    [
        ({}, RUNNING),
        ({"park": None, "parked": False}, RUNNING),
        ({"parked": True}, PARKED),
        ({"park": True, "parked": True}, HELD),
        ({"park": True, "parked": False}, ESCAPED),
    ],
)
def test_the_phase_follows_from_the_stored_flags(stored, phase):
    assert Phase.of(stored) is phase


@pytest.mark.parametrize(
    ("is_wanted", "is_manual", "resumed", "intent", "event"),
    [
        (False, False, [], Intent(wakes=True, may_rent=True), Event.WAKE),
        (False, False, ["a", "b"], Intent(wakes=True, may_rent=True), Event.WAKE),
        (False, False, ["ab"], Intent(wakes=False, may_rent=False), Event.PASS_OVER),
        (False, True, [], Intent(wakes=False, may_rent=True), Event.PASS_OVER),
        (False, True, ["a", "b"], Intent(wakes=True, may_rent=True), Event.WAKE),
        (False, True, ["ab"], Intent(wakes=False, may_rent=False), Event.PASS_OVER),
        (True, False, [], Intent(wakes=True, may_rent=False), Event.HOLD),
        (True, False, ["a", "b"], Intent(wakes=True, may_rent=False), Event.HOLD),
        (True, False, ["ab"], Intent(wakes=False, may_rent=False), Event.HOLD),
        (True, True, [], Intent(wakes=False, may_rent=False), Event.HOLD),
        (True, True, ["a", "b"], Intent(wakes=True, may_rent=False), Event.HOLD),
        (True, True, ["ab"], Intent(wakes=False, may_rent=False), Event.HOLD),
    ],
)
def test_a_runs_intent_follows_from_the_policy(is_wanted, is_manual, resumed, intent, event):
    policy = Policy(is_wanted=is_wanted, is_manual=is_manual)
    assert policy.intent_for("a", resume_variables(resumed)) == intent
    assert policy.with_intent(intent).event is event


@pytest.mark.parametrize(
    ("is_wanted", "resumed", "on_demand", "event"),
    [
        (False, [], True, Event.LEAVE),
        (False, ["a"], True, Event.WAKE),
        (False, ["b"], False, Event.LEAVE),
        (True, [], False, Event.HOLD),
    ],
)
def test_a_pools_node_is_started_only_on_demand(is_wanted, resumed, on_demand, event):
    policy = Policy(is_wanted=is_wanted, is_scaled=True)
    parking = policy.with_intent(policy.intent_for("a", resume_variables(resumed)))
    assert (parking.on_demand, parking.event) == (on_demand, event)
    assert event_of({"park": is_wanted, "context": parking.context}) is event


def test_policy_and_intent_are_stored_side_by_side():
    policy, intent = Policy(idle=60), Intent(wakes=False)
    stored = policy.with_intent(intent).model_dump(exclude_defaults=True)
    assert stored == {"idle": 60, "wakes": False}
    assert (Parking(**stored).policy, Parking(**stored).intent) == (policy, intent)


@pytest.mark.parametrize(
    ("keys", "way"),
    [({}, "up"), ({"is_manual": True}, "resume"), ({"is_manual": True, "is_wanted": True}, "edit")],
)
def test_the_policy_says_what_wakes_a_node(keys, way):
    assert Policy(**keys).way_back == way


@pytest.mark.parametrize(
    ("phase", "are_parked", "seen"),
    [
        (PARKED, [True, False], "running"),
        (RUNNING, [True], "parked"),
        (HELD, [], "parked"),
        (RUNNING, [], "gone"),
    ],
)
def test_a_node_runs_if_any_of_its_machines_does(phase, are_parked, seen):
    assert sighting(phase, are_parked) == seen
