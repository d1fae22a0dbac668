"""Plans a stack without Pulumi."""

import json
from pathlib import Path

from gpunode.models.lookup import look_up
from gpunode.plan import models
from gpunode.plan.environment import Environment
from gpunode.plan.fleet import plan_fleet
from gpunode.state.past import Past
from tests.support.stacks import NOWHERE


def plan(groups, folder=Path("."), environment=None, past=None, **keys):
    written = {"groups": groups, **keys}
    config = {
        f"gpunode:{k}": v if isinstance(v, str) else json.dumps(v, default=str)
        for k, v in written.items()
    }
    environment = Environment(
        "gpunode",
        "test",
        folder,
        dict.fromkeys(["GPUNODE_OLLAMA_URL"], NOWHERE) | (environment or {}),
        past=past or Past(),
    )
    return plan_fleet(config, ["gpunode:secrets", "gpunode:hf_token"], environment)


def with_model_facts(planned):
    queries = models.queries(planned.nodes)
    return planned.with_model_facts(
        {key: look_up(q, planned.hf_token) for key, q in queries.items()}
    )


def judged(downloads, **engines):
    """With the models of a GPU host's engines looked up."""
    group = {"machine": {"provider": "ssh", "hosts": "gpu"}, "engines": engines}
    return with_model_facts(plan({"g": group}, environment=downloads.environment))


def node(**group):
    return plan({"g": {"machine": "local", **group}}).nodes[0]


def params(planned, step):
    return next(found.params for found in planned.steps if found.name == step)
