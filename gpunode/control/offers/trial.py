"""Plans a stack of one group that serves one model, with the same checks as any stack."""

import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from gpunode.common import Json
from gpunode.common.errors import GpunodeError, suggestion
from gpunode.models.lookup import look_up
from gpunode.models.query import ModelFacts
from gpunode.plan import models
from gpunode.plan.engines.presets import BUILT_IN
from gpunode.plan.environment import Environment
from gpunode.plan.fleet import FleetPlan, plan_fleet
from gpunode.plan.nodes import NodePlan
from gpunode.spec.base import match
from gpunode.spec.engines import ENGINE_TYPES, HUB_PAGE_PATTERN, REPOSITORY_PATTERN
from gpunode.spec.loading.load import value_of
from gpunode.spec.loading.problems import SpecError

_GROUP = "model"
_ANY_HOST = {"provider": "ssh", "hosts": "gpu"}  # only planned, and never reached
_FOR_THE_LOOK_UP = ("gpunode:hf_token", "gpunode:mirror")
_FILE_PAGE = rf"({REPOSITORY_PATTERN})/(?:blob|resolve)/([^/]+)/([^?]+\.gguf)(?:\?.*)?"

Written = str | Json  # a model, as a stack file has it


@dataclass(frozen=True)
class Trial:
    """Holds an engine with its model, which can then be planned on any machine."""

    kind: str
    settings: Json
    config: Mapping[str, str | None] = field(repr=False)  # the user's stack file, if any
    facts: dict[str, ModelFacts] = field(default_factory=dict)

    def _fleet(self, group: Json) -> FleetPlan:
        groups = {_GROUP: {**group, "engines": {self.kind: self.settings}}}
        config = {key: found for key in _FOR_THE_LOOK_UP if (found := value_of(self.config, key))}
        config |= {"gpunode:groups": json.dumps(groups, default=str), "gpunode:allow_from": "self"}
        environment = Environment("gpunode", "offers", Path(), os.environ)
        return plan_fleet(config, ["gpunode:hf_token"], environment)

    def look_up(self) -> None:
        fleet = self._fleet({"machine": _ANY_HOST})
        for key, query in models.queries(fleet.nodes).items():
            self.facts[key] = look_up(query, fleet.hf_token)

    def on(self, machine: Json = _ANY_HOST, volume: Json | None = None) -> NodePlan:
        group = {"machine": machine, **({"volume": volume} if volume else {})}
        return self._fleet(group).with_model_facts(self.facts).nodes[0]


def _read(name: str) -> Written:
    """Reads a name, a mapping in YAML, or the address of a page on Hugging Face."""
    if name.startswith("{"):
        try:
            return dict(yaml.safe_load(name))
        except (yaml.YAMLError, TypeError, ValueError):
            raise GpunodeError(
                "--model is no mapping; write it as '{hf: owner/repository, file: Q8_0}'"
            ) from None
    path, is_on_the_hub = re.subn(f"^{HUB_PAGE_PATTERN}", "", name)
    if not is_on_the_hub:
        return name
    if found := re.fullmatch(_FILE_PAGE, path):
        repository, revision, file = map(urllib.parse.unquote, found.groups())
        return {"hf": repository, "file": file} | (
            {"revision": revision} if revision != "main" else {}
        )
    repository, _, file = path.removesuffix("/tree/main").strip("/").partition(":")
    return {"hf": repository} | ({"file": file} if file else {})


def _usual_engines(model: Written) -> list[str]:
    """Lists the engines that may serve a model, the likeliest first."""
    if isinstance(model, str):
        if not re.fullmatch(rf"{REPOSITORY_PATTERN}(:[\w.-]+)?", model):
            return ["ollama"]
        is_gguf = ":" in model or "gguf" in model.lower()
        return ["llamacpp", "ollama"] if is_gguf else ["vllm", "llamacpp", "ollama"]
    if "hf" in model:
        is_gguf = "file" in model or "gguf" in str(model["hf"]).lower()
        return ["llamacpp"] if is_gguf else ["vllm", "llamacpp"]
    return ["llamacpp"] if "url" in model else ["ollama"]


def _candidates(name: str, engine: str | None) -> list[tuple[str, Json]]:
    """Lists the engines to try, each with its settings. `owner/name` may be several things."""
    if preset := match(name, BUILT_IN):
        return [(engine or "vllm", {"preset": preset})]
    model = _read(name)
    found = [(kind, {"model": model}) for kind in ([engine] if engine else _usual_engines(model))]
    if engine == "ollama" and isinstance(model, str) and _usual_engines(model) != ["ollama"]:
        found.append((engine, {"model": _read(f"hf.co/{model}")}))
    return found


def _as_flags(error: SpecError) -> list[str]:
    """Puts the command's flags in the place of the keys of a stack file that nobody wrote."""

    def flag(path: re.Match[str]) -> str:
        return "--context " if path[0].endswith(".context: ") else ""

    return [re.sub(r"^gpunode:groups\S*: ", flag, problem) for problem in error.problems]


def for_model(
    name: str, engine: str | None, context: int | None, config: Mapping[str, str | None]
) -> Trial:
    """Finds the model, with the first engine that can serve it unless one is given."""
    kind = engine and match(engine, ENGINE_TYPES)
    if engine and not kind:
        raise GpunodeError(f"there is no --engine {engine}; {suggestion(engine, ENGINE_TYPES)}")
    reasons: dict[str, list[str]] = {}
    for candidate, settings in _candidates(name.strip(), kind):
        trial = Trial(
            candidate, settings | ({} if context is None else {"context": context}), config
        )
        try:
            trial.look_up()
            if any(demand.shapes for demand in trial.on().load.demands):
                return trial
            problems = (facts.problem for facts in trial.facts.values() if facts.problem)
            said = [f"its size is not known: {next(problems, 'it has no weights')}"]
        except SpecError as error:
            said = _as_flags(error)
        for reason in said:
            reasons.setdefault(reason, []).append(candidate)
        # Another reading of the name is another model, so it is tried only if this one is absent.
        if not any(facts.refusal for facts in trial.facts.values()):
            break
    lines = [f"{', '.join(kinds)}: {reason}" for reason, kinds in reasons.items()]
    raise GpunodeError("\n  ".join(["no machine can be chosen for this --model:", *lines]))
