"""Plans a stack without Pulumi."""

import json
from pathlib import Path

from gpunode.plan.fleet import plan_fleet
from gpunode.plan.setting import Setting


def plan(groups, folder=Path("."), environment=None, **keys):
    written = {"groups": groups, **keys}
    config = {
        f"gpunode:{k}": v if isinstance(v, str) else json.dumps(v) for k, v in written.items()
    }
    setting = Setting("gpunode", "test", folder, environment or {})
    return plan_fleet(config, ["gpunode:secrets", "gpunode:hf_token"], setting)


def node(**group):
    return plan({"g": {"machine": "local", **group}}).nodes[0]


def params(planned, step):
    return next(found.params for found in planned.steps if found.name == step)
