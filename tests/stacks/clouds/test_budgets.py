"""A budget through the real engine, on a cloud that does not tell when a machine was parked."""

import json
import shutil
import time

import pytest

from tests.support.calendar_days import one_day_for
from tests.support.consoles import VastConsole
from tests.support.stacks import eventually

ROOMY = {"hours_per_day": 1}
MACHINE = "--replace=**::chat-0/machine"


def test_a_budget_holds_through_a_park_and_a_replacement(stack, vast):
    one_day_for(420)
    console = VastConsole(stack, vast)
    console.configure(ROOMY).up()
    its_hours_are_carried_to_another_machine(stack, console)
    it_parks_itself_and_is_refused(stack, console)
    its_cost_outlasts_its_group_and_the_stack(stack, console)


def as_in_ci(stack):
    shutil.rmtree(stack.folder / ".gpunode" / "_usage", ignore_errors=True)
    return stack


def cost(stack):
    return json.loads(stack.gpunode("cost", "--json"))


def seconds_used(stack):
    """By the present machine's watchdog."""
    return 3600 - stack.status()["chat-0"]["limits"]["left"]["hours_per_day"]


def its_hours_are_carried_to_another_machine(stack, console):
    stack.gpunode("park", "--yes")
    as_in_ci(stack).up()
    preview = as_in_ci(stack).preview("--expect-no-changes")
    assert not console.is_parked() and preview.changes == {} and "intervals" not in preview.text
    used, first, started = seconds_used(stack), console.machine["id"], time.time()
    as_in_ci(stack).up(MACHINE)
    assert console.machine["id"] != first
    # The new machine alone cannot have run for longer than this.
    assert seconds_used(stack) > time.time() - started
    [row] = cost(as_in_ci(stack))["nodes"]
    assert len(row["machines"]) == 2 and row["hours_parked"] > 0 and row["hours_guessed"] == 0
    assert row["budgets"]["hours_per_day"]["used"] * 3600 > used


def it_parks_itself_and_is_refused(stack, console):
    tight = {"hours_per_day": round((seconds_used(stack) + 25) / 3600, 5)}
    console.configure(tight).up()
    eventually(console.is_parked)
    created, said = console.backend.created, "its hours_per_day is spent until"
    assert said in as_in_ci(stack).gpunode("resume", "--yes", ok=False)
    assert said in as_in_ci(stack).up(ok=None).text and console.is_parked()
    assert said in as_in_ci(stack).up(MACHINE, ok=False).text
    assert console.backend.created == created and console.is_parked()
    assert "spent until" in stack.gpunode("cost")
    console.configure(ROOMY).up()
    assert not console.is_parked()


def its_cost_outlasts_its_group_and_the_stack(stack, console):
    before = cost(stack)
    stack.configure({"other": {"machine": "local"}}).up()
    assert console.backend.machines() == []
    gone, _ = cost(as_in_ci(stack))["nodes"]
    assert (gone["node"], gone["state"], len(gone["machines"])) == ("chat-0", "gone", 2)
    assert gone["usd"] > before["usd"] > 0 and gone["hours_guessed"] == 0
    as_in_ci(stack).destroy()
    after = cost(stack)
    assert after["usd"] == pytest.approx(gone["usd"]) and after["nodes"][0]["state"] == "gone"
