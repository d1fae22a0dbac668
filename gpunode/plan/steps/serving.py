"""The three steps of an engine: install it, fetch its models, and serve them."""

from collections.abc import Iterator

from gpunode.common.params.engine import EngineParams
from gpunode.common.params.goods import Good
from gpunode.common.params.models import (
    Model,
    ModelsParams,
    source_kind,
)
from gpunode.common.params.serve import Browsers, Placement, ServeContext, ServeParams, Tuning
from gpunode.common.params.step import Secrets
from gpunode.common.software.registries import CONDA, PYPI
from gpunode.plan.engines.resolved import ResolvedEngine
from gpunode.plan.environment import Environment, tool_settings
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.engines import Engine
from gpunode.spec.stack import Group, Stack
from gpunode.state.host_requirements import MODELS, Source, origin


def hf_token(stack: Stack, environment: Environment) -> str | None:
    return stack.hf_token or environment.variables.get("HF_TOKEN")


def _tuning(spec: Engine) -> Tuning:
    found: Tuning = {}
    if spec.tensor_parallel:
        found["tensor_parallel"] = spec.tensor_parallel
    if spec.pipeline_parallel:
        found["pipeline_parallel"] = spec.pipeline_parallel
    if spec.tool_parser:
        found["tool_parser"] = spec.tool_parser
    if spec.reasoning_parser:
        found["reasoning_parser"] = spec.reasoning_parser
    return found


def _models_params(engine: ResolvedEngine, group: Group, placement: Placement) -> ModelsParams:
    params: ModelsParams = {"name": engine.name, "type": engine.type, "models": engine.models}
    if group.models_dir is not None:
        params["models_dir"] = group.models_dir
    same_commit: bool = placement.get("same_commit", False)
    if same_commit:
        params["same_commit"] = True
    return params


def engine_steps(
    engine: ResolvedEngine,
    port: int,
    engine_port: int,
    group: Group,
    stack: Stack,
    environment: Environment,
    placement: Placement,
) -> list[StepPlan]:
    """Returns the engine's three steps. The first two run side by side, and `serve` after both."""
    spec, name = engine.spec, engine.name
    software: EngineParams = {**engine.software, "caddy": tool_settings("caddy", stack.tools.caddy)}
    models = _models_params(engine, group, placement)
    secrets: Secrets = {}
    if (token := hf_token(stack, environment)) and "hf" in map(source_kind, engine.models):
        secrets["hf_token"] = token
    for_metrics = engine.rules.metrics_arguments(spec) if group.metrics else None
    browsers: Browsers = {"cors": sorted(group.access.cors)} if group.access.cors else {}
    serving: ServeParams = {
        **software,
        **models,
        "context": spec.context,
        "device": "gpu" if spec.device == "gpu" else "cpu",
        "gpu_ids": list(spec.gpu_ids),
        "partial_offload": spec.partial_offload,
        "args": [*spec.args, *(word for word in for_metrics or () if word not in spec.args)],
        "env": dict(spec.env),
        **_tuning(spec),
        **placement,
        **browsers,
        "port": port,
        "engine_port": engine_port,
        "routes": sorted({*engine.rules.ROUTES, *group.access.routes}),
        "clients": stack.clients_of(group),
    }
    first = [
        kinds.ENGINE.plan(software, name),
        kinds.MODELS.plan(models, name, secrets=secrets, context={"install": engine.install}),
    ]
    after = tuple(step.name for step in first)
    context: ServeContext = {"rollout": group.rollout.order, "drain": group.rollout.drain}
    return [*first, kinds.SERVE.plan(serving, name, after=after, context=context)]


def _engine_sources(engine: ResolvedEngine, environment: Environment) -> Iterator[Source]:
    def sources(models: list[Model]) -> Iterator[Source]:
        return engine.rules.sources(engine.install, models, environment)

    for source in sources(engine.models):
        goods = [Good(engine=engine.software)]
        if source.what == MODELS:
            its = [model for model in engine.models if source in sources([model])]
            goods = [Good(engine=engine.software, model=model) for model in its]
        yield source.model_copy(update={"goods": goods})


def download_sources(
    engines: list[ResolvedEngine],
    stack: Stack,
    environment: Environment,
    caddy: bool,
    services: bool,
) -> list[Source]:
    """Returns each place that a node downloads from, with the goods that it gets there."""
    found = [source for engine in engines for source in _engine_sources(engine, environment)]
    if goods := [good for source in found if CONDA in source.places for good in source.goods]:
        place = origin(stack.tools.micromamba.url or environment.github)
        found.append(Source(what="micromamba", places=[place], unless="micromamba", goods=goods))
    if caddy:
        place = origin(stack.tools.caddy.url or environment.github)
        goods = [Good(caddy=tool_settings("caddy", stack.tools.caddy))]
        found.append(Source(what="Caddy", places=[place, CONDA], goods=goods))
    if services:
        goods = [Good(supervisor=True)]
        found.append(Source(what="supervisor", places=[PYPI], unless="systemd", goods=goods))
    merged: dict[str, Source] = {}
    for source in found:
        known = merged.setdefault(source.key, source).goods
        merged[source.key].goods = known + [good for good in source.goods if good not in known]
    return list(merged.values())
