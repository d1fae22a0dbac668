"""Outlines a node's own steps and agents, so that the node can tell a rename from a removal."""

from collections.abc import Mapping
from pathlib import Path

from gpunode.common import files, outlines
from gpunode.common.params.step import Outline
from gpunode.plan import uploads
from gpunode.plan.drafts import drafts_of
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import kinds
from gpunode.plan.steps.agents import written_binary
from gpunode.plan.steps.custom import script_params
from gpunode.spec.agents import Agent
from gpunode.spec.loading.load import read_stack
from gpunode.spec.loading.problems import Problems


def _of_agents(agents: Mapping[str, Agent]) -> dict[str, Outline]:
    return {
        f"agent.{name}": {
            "work": files.fingerprint(agent.model_dump(mode="json", exclude_defaults=True)),
            "program": outlines.program(written_binary(agent), agent.binary.file),
            "places": sorted(path for path in agent.files if path.startswith("/")),
        }
        for name, agent in agents.items()
    }


def of_node(plan: NodePlan) -> dict[str, Outline]:
    """Returns the outlines by their steps' names."""
    steps = {s.name: kinds.CUSTOM.outline(s) for s in plan.steps if kinds.CUSTOM.matches(s)}
    return steps | _of_agents({name: agent.spec for name, agent in plan.agents.items()})


def by_node(groups: object, project: Path) -> dict[str, dict[str, Outline]]:
    """Returns each node's outlines from the value of `gpunode:groups`, as far as that is valid."""
    ignored, found = Problems(), {}
    for draft in drafts_of(read_stack({"gpunode:groups": groups}, (), ignored), ignored):
        found[draft.name] = _of_agents(draft.group.agents)
        for name, step in draft.group.steps.items():
            params = script_params(step, draft)
            if step.upload:
                params["upload"] = {"to": uploads.target(step.upload, project)}
            found[draft.name][f"step.{name}"] = outlines.of_custom_step(params)
    return found
