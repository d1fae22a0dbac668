"""Pulumi renames a node first, and its resources one by one. A router reads the state meanwhile."""

import dataclasses

from gpunode.control import endpoints
from gpunode.control.state import State
from gpunode.state.resources.base import NODE
from tests.support.saved_stack import SavedProject


def test_a_renamed_node_keeps_the_resources_that_still_have_its_former_name(tmp_path):
    project = SavedProject(tmp_path)
    before = State(project)
    renamed = {resource["urn"] for resource in project.stored if resource["type"] == NODE}
    for resource in project.stored:
        resource |= {k: f"{resource[k]}-b" for k in ("urn", "parent") if resource.get(k) in renamed}

    after = State(project)
    for name, node in before.nodes.items():
        names = {"name": name, "urn": node.urn, "first_name": node.first_name}
        assert dataclasses.replace(after.nodes[f"{name}-b"], **names) == node
    assert len(endpoints.table(after).endpoints) == len(endpoints.table(before).endpoints) > 0
