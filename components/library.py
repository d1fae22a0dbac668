"""Plans for machines that a program makes itself, and hands to `Provisioning`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi

from components.errors import plainly
from components.fleet import plan_from_config
from components.models import with_model_facts
from gpunode.common.errors import GpunodeError
from gpunode.plan.nodes import NodePlan


@plainly()
def plan_nodes(group: str, keys: Mapping[str, Any], nodes: Sequence[str]) -> dict[str, NodePlan]:
    """`keys` are a group's, without `machine`. The stack file's other `gpunode:` keys count."""
    for key in keys.keys() & {"machine", "limits", "scale", "state"}:  # parking would stop no bill
        raise GpunodeError(f"{group}: the machines are the program's own; remove the key {key}")
    # They are planned as hosts that exist. Provisioning takes the login from the Machine.
    machine = {"provider": "ssh", "hosts": {node: f"{node}.invalid" for node in nodes}}
    groups = json.dumps({group: {**keys, "machine": machine}})
    plan = plan_from_config({"gpunode:groups": groups}, with_router=False)
    # The models' pins need a parent, whose type keeps them apart from another group's.
    owner = pulumi.ComponentResource(f"gpunode:models:{group}", group)
    owner.register_outputs({})
    plan = with_model_facts(plan, owner)
    for warning in plan.warnings:
        pulumi.warn(warning, owner)
    return {node.name: node for node in plan.nodes}
