"""Completes a node's plan with what the look-up of its models has found."""

import dataclasses
import math
from collections.abc import Mapping

from gpunode.common import urls
from gpunode.common.models import model_config, model_files
from gpunode.common.params.goods import Good
from gpunode.common.params.step import Context
from gpunode.common.step_errors import StepError
from gpunode.models import fit
from gpunode.models.query import ModelFacts, Query
from gpunode.plan.nodes import NodePlan
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import Late, StepPlan
from gpunode.spec.loading.problems import Problems
from gpunode.state.host_requirements import Load

UNKNOWN_GB = 10  # what a model of unknown size counts as, where traffic has a price


def _static_refusals(demand: fit.Demand) -> list[tuple[str, str]]:
    """Returns each key that the model rules out on any machine, with the reason."""
    found = []
    limits = [shape.context_limit for shape in demand.shapes.values()]
    are_known = len(limits) == len(demand.pins) and all(limits)
    if are_known and not demand.context_may_shrink and demand.context > max(limits, default=0) > 0:
        found.append(("context", f"is above the model's own limit; write {max(limits)} or less"))
    for shape in demand.shapes.values() if demand.tensor else ():
        try:
            model_config.parallelism(demand.tensor or 1, 1, shape.heads, demand.tensor, 1)
        except StepError as error:
            found.append(("tensor_parallel", f"does not suit the model: {error}"))
    return found


def _disk_verdicts(node: NodePlan, models: int) -> list[fit.Verdict]:
    if not node.rental:
        return []
    if volume := node.rental.volume:
        if node.rental.machine.LASTING_FOLDER:  # the engines must lie there too
            models += int(node.needs.software_gb * 1e9)
        return [*fit.judge_disk(models, volume.size_gb * fit.GIB, "a volume", "raise size_gb")]
    if (size := node.rental.machine.disk_size_gb) is None:
        return []
    needed = models + node.needs.software_gb * 1e9
    return [*fit.judge_disk(needed, size * fit.GIB, "a disk", "raise disk_gb")]


def _goods(node: NodePlan) -> dict[str, list[Good]]:
    return {source.key: urls.concealed(source.goods, {}) for source in node.needs.sources}


def _with_sizes(step: StepPlan, node: NodePlan, sizes: list[int | None]) -> StepPlan:
    """Tells the volume's step how much room the models and the engines take, if that is known."""
    lists = [kinds.MODELS.params_of(s)["models"] for s in node.steps if kinds.MODELS.matches(s)]
    if None in sizes or len(sizes) < sum(map(len, lists)):
        return step
    both = [math.ceil(sum(filter(None, sizes)) / 1e8) / 10, node.needs.software_gb]
    context = kinds.VOLUME.context_of(step) | {"models_and_software_gb": both}
    return kinds.VOLUME.edited(step, context=context)


def with_model_facts(
    node: NodePlan, facts: Mapping[str, ModelFacts], problems: Problems
) -> NodePlan:
    """Returns the node's plan with its models' commits and shapes. Refusals go to `problems`."""
    is_checked = "fit" not in node.needs.ignore
    report = problems.add if is_checked else problems.warn
    for use in node.uses:
        found = facts[use.query.key]
        if found.refusal:
            report(use.path, f"{use.name} cannot be had: {found.refusal}")
        elif found.is_in_parts and use.why_no_parts:
            report(use.path, f"{use.name} cannot be served: {use.why_no_parts}")
        elif use.query.wants_shape and is_checked and not found.has_cache_figure:
            why = found.problem or "its architecture is not known"
            problems.warn(use.path, f"whether {use.name} fits is not known: {why}")
    demands, paths = [], {use.engine: use.path for use in node.uses}
    for demand in node.load.demands if is_checked else ():
        shapes = {name: shape for name, key in demand.pins.items() if (shape := facts[key].shape)}
        demands.append(demand := demand.model_copy(update={"shapes": shapes}))
        for key, text in _static_refusals(demand):
            (problems.warn if demand.doubt else problems.add)([*paths[demand.engine], key], text)
    sizes = [facts[use.query.key].disk_bytes for use in node.uses]
    known = sum(filter(None, sizes))
    for verdict in _disk_verdicts(node, known) if known else ():
        report(["groups", node.group], str(verdict))
    commits = {
        model_files.source_id(use.query.source): commit
        for use in node.uses
        if (commit := facts[use.query.key].commit)
    }
    steps = [
        dataclasses.replace(s, context={**s.context, **Context(commits=commits)})
        if Late.COMMITS in kinds.named(s.kind).late
        else s
        for s in node.steps
    ]
    steps = [_with_sizes(s, node, sizes) if kinds.VOLUME.matches(s) else s for s in steps]
    download = sum(UNKNOWN_GB if size is None else size / 1e9 for size in sizes)
    load = Load(demands=demands, model_bytes=known if is_checked else 0)
    learned = {"load": load, "download_gb": download}
    rental = node.rental.model_copy(update=learned) if node.rental else None
    if rental and (rental.volume or rental.machine.disk_size_gb is not None):
        # That size was checked above. The host shows it only later, once mounted or grown.
        load = Load(demands=demands)
    load = load.model_copy(
        update={"goods": _goods(node), "has_volume": bool(rental and rental.volume)}
    )
    return dataclasses.replace(node, steps=steps, load=load, rental=rental)


def queries(nodes: list[NodePlan]) -> dict[str, Query]:
    """Returns one query for each model, however many engines and groups use it."""
    ordered = sorted(
        (use.query for node in nodes for use in node.uses), key=lambda q: q.wants_shape
    )
    return {query.key: query for query in ordered}
