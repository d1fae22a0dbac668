"""Plans the step that mounts a node's data volume."""

from gpunode.common.params.volume import VolumeParams
from gpunode.plan.nodes import waiting_for
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan


def with_volume(steps: list[StepPlan], models_dir: str | None) -> list[StepPlan]:
    """Adds the step, and makes whatever may write to the volume wait for it."""
    params: VolumeParams = {"models_dir": models_dir} if models_dir else {}
    early = {step.name for step in steps if not kinds.named(step.kind).waits_for_volume}
    return waiting_for(kinds.VOLUME.plan(params), steps, but=early)
