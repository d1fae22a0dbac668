"""Plans the user's own steps: it checks them, and puts them in order."""

import graphlib

from gpunode.common.errors import suggestion
from gpunode.common.params.custom import CustomContext, CustomParams
from gpunode.plan import uploads
from gpunode.plan.drafts import Draft
from gpunode.plan.environment import Environment
from gpunode.plan.nodes import BASE
from gpunode.plan.steps import kinds, wiped_disk
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.stack import Group, Stack
from gpunode.spec.steps import MOST_STEPS_IN_ALL, Step


def secret_named(name: str, stack: Stack, path: KeyPath, problems: Problems) -> str:
    """Returns the value of one of `gpunode:secrets`, and reports a name that is not there."""
    if name not in stack.secrets:
        # The name is not repeated: someone may have written the secret itself.
        known = f" (there are: {', '.join(stack.secrets)})" if stack.secrets else ""
        fix = "add it with pulumi config set --secret --path gpunode:secrets.NAME"
        problems.add(path, f"is not the name of a secret{known}; {fix}")
    return stack.secrets.get(name, "")


def script_params(step: Step, draft: Draft) -> CustomParams:
    """Returns all parameters but `upload`, for which files must be read."""
    params: CustomParams = {}
    if step.run is not None:
        params["run"] = step.run
    if step.python is not None:
        params["python"] = step.python
    if step.check is not None:
        params["check"] = step.check
    if step.remove is not None:
        params["remove"] = step.remove
    if step.sudo:
        params["sudo"] = True
    if step.secrets:
        params["secrets"] = dict(step.secrets)
    if env := {**draft.group.vars, **draft.host.vars, **step.env}:
        params["env"] = env
    return params


def refuse_too_many(drafts: list[Draft], problems: Problems) -> None:
    """Raises a SpecError at once, since planning so many steps would take long itself."""
    if (count := sum(len(draft.group.steps) for draft in drafts)) > MOST_STEPS_IN_ALL:
        problems.add(
            ["groups"],
            f"has {count:,} steps on all nodes together, and the limit is {MOST_STEPS_IN_ALL:,}; "
            "join them in fewer scripts, or split the stack",
        )
        problems.raise_if_any()


def _follows_an_engine(name: str, group: Group, engines: list[str]) -> bool:
    """Says whether the step waits for an engine to serve, itself or through other steps."""
    seen, waiting = set(), [name]
    while waiting:
        if (other := waiting.pop()) not in seen:
            seen.add(other)
            waiting += group.steps[other].after if other in group.steps else ()
    return any(other.removeprefix("serve.") in engines for other in seen - set(group.steps))


def steps(
    draft: Draft, stack: Stack, environment: Environment, problems: Problems
) -> list[StepPlan]:
    group, group_name, engines = draft.group, draft.group_name, draft.engine_names
    # On a worker, a step waits only for the model: the head serves it, and comes last.
    served = [name for name in engines if not draft.is_a_worker(name)]
    earlier = {
        BASE: BASE,
        **{f"{kind}.{e}": f"{kind}.{e}" for e in engines for kind in ("engine", "models")},
        **{
            name: f"{'serve' if engine in served else 'models'}.{engine}"
            for engine in engines
            for name in (engine, f"serve.{engine}")
        },
        **{name: f"step.{name}" for name in group.steps},
    }
    plans = {}
    for name, step in group.steps.items():
        path = ["groups", group_name, "steps", name]
        params, context = script_params(step, draft), CustomContext()
        if step.upload:
            context["upload_from"] = step.upload.source
            try:
                params["upload"] = environment.uploads.describe(step.upload)
            except uploads.Unusable as error:
                problems.add([*path, "upload", "from"], str(error))
        secrets = {
            variable: secret_named(secret, stack, [*path, "secrets", variable], problems)
            for variable, secret in step.secrets.items()
        }
        for unknown in (other for other in step.after if other not in earlier):
            fix = suggestion(unknown, earlier)
            problems.add([*path, "after"], f"{unknown} is no step or engine on this node; {fix}")
        after = (BASE, *(earlier[other] for other in step.after if other in earlier))
        if wiped_disk.is_wiped(step, group):
            context["is_wiped"] = True
            context["follows_an_engine"] = _follows_an_engine(name, group, engines)
        plans[f"step.{name}"] = kinds.CUSTOM.plan(
            params,
            name,
            prefix="step",
            context=context,
            secrets={"env": secrets} if secrets else {},
            after=after,
        )
    order = graphlib.TopologicalSorter({name: plan.after for name, plan in plans.items()})
    try:
        return [plans[name] for name in order.static_order() if name in plans]
    except graphlib.CycleError as error:
        circle = " > ".join(name.removeprefix("step.") for name in error.args[1])
        problems.add(
            ["groups", group_name, "steps"], f"wait for each other ({circle}); change after"
        )
        return []
