"""Plans for machines that a program makes itself, and hands to `Provisioning`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pulumi
from pulumi.runtime import config

from components.errors import plainly
from components.models import informed
from components.settings import all_keys
from gpunode.errors import GpunodeError
from gpunode.plan.fleet import plan_fleet
from gpunode.plan.nodes import NodePlan
from gpunode.plan.setting import Setting

_GROUPS = "gpunode:groups"


@plainly()
def plan_nodes(group: str, keys: Mapping[str, Any], nodes: Sequence[str]) -> dict[str, NodePlan]:
    """`keys` are a group's, without `machine`. The stack file's other `gpunode:` keys count."""
    if "machine" in keys:
        raise GpunodeError(f"{group}: the program makes the machines; remove the key machine")
    # They are planned as hosts that exist. Provisioning takes the login from the Machine.
    machine = {"provider": "ssh", "hosts": {node: f"{node}.invalid" for node in nodes}}
    values = all_keys() | {_GROUPS: json.dumps({group: {**keys, "machine": machine}})}
    setting = Setting(pulumi.get_project(), pulumi.get_stack(), Path.cwd(), os.environ)
    plan = plan_fleet(values, [key for key in values if config.is_config_secret(key)], setting)
    # The models' pins need a parent, whose type keeps them apart from another group's.
    owner = pulumi.ComponentResource(f"gpunode:models:{group}", group)
    owner.register_outputs({})
    plan = informed(plan, owner)
    for warning in plan.warnings:
        pulumi.warn(warning, owner)
    return {node.name: node for node in plan.nodes}
