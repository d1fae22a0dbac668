"""How a `machine` list is read, and each of its entries checked against the group."""

import pytest

from gpunode.spec.loading.problems import SpecError
from tests.support.market import entries
from tests.support.nodes import MACHINES
from tests.support.plans import plan

HYPERSTACK, VAST = MACHINES["hyperstack"], MACHINES["vast"]
OPENSTACK = {"provider": "openstack", "flavor": "small"}
OLLAMA = {"ollama": {"model": "qwen3:8b"}}


def problems(machine, stack=None, **keys):
    with pytest.raises(SpecError) as error:
        plan({"chat": {"machine": machine, **keys}}, **(stack or {}))
    return [line.removeprefix("gpunode:groups.chat.") for line in error.value.problems]


@pytest.mark.parametrize(
    ("machine", "start"),
    [
        ([], "machine: has 0 entries; write 1 to 20"),
        ([VAST] * 21, "machine: has 21 entries"),
        ([VAST, "local"], "machine[1]: local is not rented"),
        ([VAST, None], "machine[1]: must be a mapping"),
        ([VAST, [VAST]], "machine[1]: must be a mapping"),
        ([VAST, {"gpu": "L40"}], "machine[1]: has no provider"),
        ([VAST, VAST | {"gpus": 2}], "machine[1].gpus: unknown key"),
        ([VAST | {"gpus": 2}], "machine[0].gpus: unknown key"),
        (VAST | {"gpus": 2}, "machine.gpus: unknown key"),
        ([VAST, MACHINES["runpod"] | {"region": None}], "machine[1].region: is blank"),
        ([VAST, MACHINES["lambda"] | {"region": ""}], "machine[1].region: is blank"),
        ([OPENSTACK, VAST], "machine: has openstack as entry 0, but OpenStack tells no stock"),
    ],
)
def test_a_bad_list_is_refused_at_its_entry(machine, start):
    [problem] = problems(machine)
    assert problem.startswith(start)


@pytest.mark.parametrize(
    ("machine", "keys", "start"),
    [
        (VAST, {"access": "https", "engines": OLLAMA}, "access.mode: for machine[1] on vast, is"),
        (VAST, {"volume": {"size_gb": 50}}, "volume: for machine[1] on vast, vast has none"),
        (VAST, {"driver": True}, "driver: for machine[1] on vast, "),
        (MACHINES["lambda"], {"state": "parked"}, "state: for machine[1] on lambda, "),
        (OPENSTACK, {"limits": {"usd_per_month": 9, "enforced_by": "node"}}, "machine[1].usd_per"),
    ],
)
def test_a_later_entry_is_held_against_the_group(machine, keys, start):
    plan({"chat": {"machine": HYPERSTACK, **keys}})
    assert any(line.startswith(start) for line in problems([HYPERSTACK, machine], **keys))


def test_a_problem_of_all_entries_is_told_once_and_without_any():
    [problem] = problems([HYPERSTACK, VAST], limits={"then": "destroy"})
    assert problem == "limits: sets no limit; add idle or max_uptime"


def test_a_list_beside_a_longer_one_gets_only_its_own_problems():
    groups = {"a": {"machine": [VAST, HYPERSTACK], "volume": {"size_gb": 9}}}
    groups["b"] = {"machine": entries("vast", "runpod", "lambda", "hyperstack")}
    with pytest.raises(SpecError) as error:
        plan(groups)
    assert [line.partition(",")[0] for line in error.value.problems] == [
        "gpunode:groups.a.volume: for machine[0] on vast"
    ]


def test_each_entry_is_planned_as_it_would_be_alone():
    written = entries("vast", "runpod", "lambda", "hyperstack")
    [node] = plan({"chat": {"machine": written, "engines": OLLAMA}}).nodes
    for entry, machine in zip(node.entries, written, strict=True):
        [alone] = plan({"chat": {"machine": machine, "engines": OLLAMA}}).nodes
        assert (entry.steps, entry.endpoints) == (alone.steps, alone.endpoints)
        assert entry.rental.shape_id == alone.rental.shape_id


def test_a_list_of_one_is_a_mapping_and_names_stand_for_entries():
    assert plan({"g": {"machine": ["local"]}}).nodes == plan({"g": {"machine": "local"}}).nodes
    [node] = plan({"g": {"machine": ["Vast.ai", "RunPod"]}}).nodes
    assert [entry.provider for entry in node.entries] == ["vast", "runpod"]
