"""A cloud from one package, one model and one registry line. tests/contract gives it hosts."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from dynamic_providers._shared import cloud as provider
from gpunode.cli import init, installation, workflow
from gpunode.clouds.errors import CloudError
from gpunode.clouds.lifecycle import parking
from gpunode.clouds.lifecycle.continuity import continued
from gpunode.clouds.pricing.cost_summary import cost_summary
from gpunode.clouds.pricing.forecast import forecast
from gpunode.spec.loading.problems import SpecError
from gpunode.state.past import Past, PastNode
from tests.support import assets
from tests.support.nodes import Node
from tests.support.plans import plan
from tests.support.stacks import NOWHERE, REDIRECTED


def test_a_node_is_rented_refreshed_and_destroyed(toy):
    node = Node("toy", size="Large").up()
    assert [box["size"] for box in toy.machines()] == ["large"]
    before = dict(node.machine)
    node.refresh()
    assert (node.up().machine, toy.created) == (before, 1)
    node.destroy()
    assert toy.leftovers() == []


def test_a_machine_that_the_state_lost_is_adopted(toy):
    node = Node("toy").up()
    del node.state["machine"]
    assert (node.up().machine["instance"], toy.created) == ("1", 1)


def test_its_disk_is_not_given_up_unasked(toy):
    old = PastNode("chat-0", "chat", "chat-0", Node("toy").up().rental, "", "1", used={"1"})
    groups = {"chat": {"machine": {"provider": "toy", "size": "large"}}}
    with pytest.raises(SpecError, match="another size would delete the disk of chat-0"):
        continued(plan(groups, past=Past(nodes={"chat-0": old})), provider.connect)


@pytest.mark.parametrize(
    ("group", "keys", "said"),
    [
        ({"state": "parked"}, {}, "state: a machine on toy cannot be parked"),
        ({"limits": {"idle": "1h"}}, {}, "then: a machine on toy cannot be parked; write destroy"),
        ({"limits": {"idle": "1h", "enforced_by": "node"}}, {}, "cannot stop itself"),
        ({"volume": {"size_gb": 1}}, {}, "toy has none"),
        ({"machine": {"provider": "toy", "max_usd_per_hour": 1}}, {}, "Toy tells no price"),
        ({}, {"max_usd_per_hour": 1}, "machine: has no price"),
    ],
)
def test_what_needs_a_capability_is_refused_by_the_plan(toy, group, keys, said):
    with pytest.raises(SpecError, match=said):
        plan({"g": {"machine": "toy", **group}}, **keys)


def test_parking_by_hand_says_that_it_goes_on_billing(toy):
    Node("toy").up()
    with pytest.raises(CloudError, match="Toy cannot park a machine, so it bills until"):
        parking.park(provider.connect("toy"), "1", False, None)


def test_init_writes_its_stack_file_and_a_preview_describes_it(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(installation, "lend_packages", lambda folder: None)
    init.write_project(tmp_path, "Toy")
    assert "pulumi config set --secret gpunode:toy_api_key" in capsys.readouterr().out
    config = yaml.safe_load((tmp_path / "Pulumi.dev.yaml").read_text())["config"]
    [node] = plan(config["gpunode:groups"]).nodes
    assert node.rental.machine.size == "large"
    [line] = cost_summary([node], forecast([node.rental], None, provider.connect))
    assert "is destroyed after 30m without use, but only while gpunode watch runs" in line


def test_the_workflow_passes_its_key_on(toy, tmp_path):
    (tmp_path / ".git").mkdir()
    workflow.write(SimpleNamespace(folder=tmp_path, full_name=lambda: "org/lab/dev"), "main")
    [path] = (tmp_path / ".github/workflows").iterdir()
    steps = yaml.safe_load(path.read_text())["jobs"]["gpunode"]["steps"]
    [run] = (step for step in steps if step.get("name") == "Run")
    assert run["env"]["TOY_API_KEY"] == "${{ secrets.TOY_API_KEY }}"


def test_the_stack_file_holds_its_key(toy):
    """The stack's keys are settled at import, so this needs a process that starts with the line."""
    script = (
        "from pathlib import Path;"
        "from gpunode.plan.environment import Environment;"
        "from gpunode.plan.fleet import plan_fleet;"
        "config = {'gpunode:groups': {'g': {'machine': 'toy'}}, 'gpunode:toyApiKey': 'hidden'};"
        "planned = plan_fleet(config, ['gpunode:toyApiKey'], Environment('p', 's', Path(), {}));"
        "print(planned.nodes[0].provider, planned.cloud_keys['toy_api_key'])"
    )
    assert assets.run(sys.executable, "-c", script).split() == ["toy", "hidden"]


@pytest.mark.slow("processes of its own")
def test_the_audit_finds_its_machine_and_deletes_it(toy, tmp_path):
    def audit(*arguments):
        # It has no other cloud's credentials, and no project.
        environment = {"PATH": os.defpath, "HOME": str(tmp_path), **toy.environment}
        environment |= dict.fromkeys(REDIRECTED, NOWHERE)
        command = [sys.executable, "-m", "gpunode.cli", "audit", *arguments]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    Node("toy").up()
    [item] = json.loads(audit("--json"))
    assert (item["id"], item["usd_per_hour"], item["stack"]) == ("toy:1", None, None)
    assert "Deleted toy:1." in audit("--delete", "toy:1", "--yes")
    assert toy.leftovers() == []
