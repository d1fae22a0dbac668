"""Keeps the change of a step whose node is parked, until it can run or is taken back."""

from collections.abc import Mapping

from dynamic_providers._pulumi.values import is_unknown
from dynamic_providers._shared.parked import waking
from dynamic_providers._shared.run_state import this_run
from gpunode.common import files
from gpunode.common.params.step import Secrets, renewable_removed
from gpunode.state.resources.step import (
    StepInputs,
    StepProperties,
    is_pending,
    workers_of,
)


def lasting(secrets: Secrets) -> Secrets:
    """Drops the secrets whose change is no reason to run the step again."""
    return secrets if is_unknown(secrets) else renewable_removed(secrets)


def _effect(props: StepInputs) -> list[object]:
    """Returns all that decides what a run of the step leaves on its nodes."""
    compared = [props.get(key) for key in ("node", "machine", "revision", "params", "workers")]
    return [*compared, lasting(props["secrets"]), props["context"].get("drain")]


def _fingerprint(props: StepInputs) -> str:
    return files.fingerprint(_effect(props))


def _applied(olds: StepProperties) -> str | None:
    """Returns the fingerprint of the step as it last ran, if it ever has."""
    return olds.get("applied") if is_pending(olds) else _fingerprint(olds)


def done(news: StepInputs, result: Mapping[str, object]) -> StepProperties:
    return {**news, "result": result, "pending": False, "applied": None, "failure": None}


def deferred(olds: StepProperties | None, news: StepInputs) -> StepProperties:
    """Stores a step that cannot run now. Drift is dropped, since a later refresh finds it again."""
    applied, wanted = _applied(olds) if olds else None, _fingerprint(news)
    stored = done(news, olds["result"] if olds else {})
    if applied == wanted:
        return stored
    failure = waking.failure(news["node"], not olds or _fingerprint(olds) != wanted)
    return stored | {"pending": True, "applied": applied, "failure": failure}


def is_resumed(props: StepInputs) -> bool:
    workers = () if is_unknown(workers_of(props)) else workers_of(props)
    return not this_run().resumed.isdisjoint([props["node"], *workers])


def is_taken_back(olds: StepProperties, news: StepInputs) -> bool:
    """Says whether a pending change has been undone, so that nothing is left to apply."""
    if not is_pending(olds) or is_resumed(news) or not _is_known(_effect(news)):
        return False
    return _applied(olds) == _fingerprint(news)


def _is_known(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_known, value.values() if isinstance(value, dict) else value))
    return not is_unknown(value)
