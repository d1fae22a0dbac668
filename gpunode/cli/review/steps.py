"""Says what the change of a step means, by the table of step kinds."""

from collections.abc import Iterator, Mapping
from typing import cast

from gpunode.cli.review import engines
from gpunode.cli.review.differences import Addresses, differences, without
from gpunode.cli.review.effect import VERBS, Effect, Verb
from gpunode.cli.review.resources import Step
from gpunode.common import listings
from gpunode.common.params.custom import CustomParams
from gpunode.node.limits.clock import span
from gpunode.plan.drafts import natural_order
from gpunode.plan.engines import RULES
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import OnChange
from gpunode.state.resources.step import ShownStep, StoredWorker, shown_of, workers_of

_WRITTEN_UNDER = {"caddy": "tools."}  # where the stack file has a parameter


def as_written(step: ShownStep) -> Mapping[str, object]:
    """Returns the parameters, with an upload's digest under the name of what it stands for."""
    params = cast(CustomParams, listings.upgraded(step["params"]))
    if not (upload := params.get("upload")):
        return params
    return {**params, "upload": without(upload, ["digest"]) | {"files": upload["digest"]}}


def _readable(step: ShownStep) -> dict[str, object]:
    """Returns the parameters as a user would write them, but for those that `engines` describes."""
    params = without(as_written(step), ["models", "install"])
    if kinds.ROUTER.matches(step):  # its table follows from what other lines tell
        params = without(params, ["clients", "cors", "hold", "pools", "replicas"])
    if kinds.BASE.matches(step):
        params = without(params, ["router_clients"])
    if kinds.LIMITS.matches(step):
        limits = kinds.LIMITS.params_of(step)
        both = {"idle": limits.get("idle"), "max_uptime": limits.get("max_uptime")}
        params |= {name: span(seconds) for name, seconds in both.items() if seconds}
        params = without(params, ["budget", "is_scaled", "router_port"])
        params |= {name: f"{most:g}" for name, most in limits.get("budget", {}).items()}
    return params | {"revision": step["revision"], "workers": workers_of(step) or None}


def _renamed(
    old: Mapping[str, StoredWorker], new: Mapping[str, StoredWorker]
) -> dict[str, StoredWorker]:
    """Gives the workers of a renamed group their new names. They keep their order."""
    names = dict(zip(*(sorted(w, key=natural_order) for w in (old, new)), strict=False))
    return {names.get(name, name): worker for name, worker in old.items()}


def _changes(old: ShownStep, new: ShownStep, addresses: Addresses) -> dict[str, list[str]]:
    """Returns the texts that describe the change of each parameter that has one."""
    changes = {}
    if kinds.SERVE.matches(new):
        sides = kinds.SERVE.params_of(old), kinds.SERVE.params_of(new)
        changes = {"models": [*engines.models(*sides)], "install": [*engines.software(*sides)]}
    before, after = _readable(old), _readable(new)
    if old["title"] != new["title"] and workers_of(old):
        before["workers"] = _renamed(workers_of(old), workers_of(new))
    for key in sorted({*before, *after}):
        was, becomes = {key: before.get(key)}, {key: after.get(key)}
        changes[key] = [*differences(was, becomes, addresses, _WRITTEN_UNDER.get(key, ""))]
    return {key: texts for key, texts in changes.items() if texts}


def _live_params(step: ShownStep) -> frozenset[str]:
    """Returns the parameters that can change while the step's program goes on running."""
    live = kinds.named(step["kind"]).live_params
    engine = RULES[kinds.SERVE.params_of(step)["type"]] if kinds.SERVE.matches(step) else None
    return live | {"models"} if engine and engine.LOADS_MODELS_ON_DEMAND else live


def _of_update(step: Step, title: str, addresses: Addresses) -> Iterator[Effect]:
    assert step.old and step.new
    on_change = kinds.named(step.new["kind"]).on_change
    if on_change is OnChange.PREPARES:
        return
    changes = _changes(step.old, step.new, addresses)
    details = tuple(text for texts in changes.values() for text in texts)
    if not details and shown_of(step.old) == shown_of(step.new):
        details = ("a secret",)
    if not details:
        return
    if on_change is OnChange.RUNS_AGAIN:
        yield Effect(Verb.CHANGED, f"{title}, which runs again", details)
    elif on_change is OnChange.APPLIES:
        yield Effect(Verb.CHANGED, title, details)
    elif changes.keys() - _live_params(step.new):
        others = ", ".join(workers_of(step.new))
        yield Effect(Verb.RESTARTED, title + f", also on {others}" * bool(others), details)
    else:
        yield Effect(Verb.CHANGED, f"{title}, without a restart", details)


def _announcement(step: ShownStep, addresses: Addresses) -> tuple[str, ...]:
    """Returns the details with which a step is named when it comes or goes."""
    announced = kinds.named(step["kind"]).announced_params
    told = {key: value for key, value in _readable(step).items() if key in announced}
    models = engines.titles(kinds.SERVE.params_of(step)) if kinds.SERVE.matches(step) else []
    return (*models, *differences(None, told, addresses))


def effects(step: Step, addresses: Addresses) -> Iterator[Effect]:
    inputs = step.new or step.old
    assert inputs
    kind = kinds.named(inputs["kind"])
    title = kind.title_of(inputs["name"])
    if step.op in ("update", "replace"):
        if step.drift:
            yield Effect(Verb.REPAIRED, title, (step.drift,))
        yield from _of_update(step, title, addresses)
    elif step.op != "same" and kind.is_announced:
        yield Effect(VERBS[step.op], title, _announcement(inputs, addresses))
