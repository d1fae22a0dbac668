"""The only class that a stack's state refers to. It must keep this module and this name.

It passes each of Pulumi's calls on to the resource's lifecycle. Its imports are light, so that the
provider's process is prepared before the heavy ones.
"""

import contextlib
import importlib
import json
from collections.abc import Iterator
from typing import Any, cast

from pulumi import dynamic

from dynamic_providers._pulumi import config, values
from dynamic_providers._shared import errors, handover, process, resource_log
from dynamic_providers._shared.lifecycle import Lifecycle
from dynamic_providers._shared.pausing import PAUSING
from dynamic_providers._shared.resource_log import ResourceLog
from dynamic_providers._shared.run_state import this_run
from dynamic_providers._shared.timeline import spans
from gpunode.common.errors import GpunodeError
from gpunode.state import properties
from gpunode.state.resources.base import Inputs, context_of


def _unpacked(props: dict[str, Any]) -> Inputs:
    return cast(Inputs, properties.unpack(props))


def _lifecycle(props: Inputs) -> Lifecycle[Inputs, Inputs]:
    module = importlib.import_module(f"dynamic_providers.{props['lifecycle']}")
    return cast("Lifecycle[Inputs, Inputs]", module.LIFECYCLE)


def _stored(props: dict[str, Any]) -> Inputs:
    """Returns the properties of a resource that is in the state."""
    olds = _unpacked(props)
    return _lifecycle(olds).upgraded(olds)


def _outputs(props: Inputs) -> dict[str, Any]:
    """Marks the secrets at once. Pulumi does that a moment later, and may save the state first."""
    hidden = _lifecycle(props).secrets()
    packed = properties.pack(props).items()
    return {key: values.as_secret(value) if key in hidden else value for key, value in packed}


def _key(props: dict[str, Any]) -> tuple[str, str]:
    """Two fleets in one program may use one title, but not on one machine."""
    machine = props.get("machine", "")
    return props["title"], "" if values.is_unknown(machine) else machine


def _whole(news: dict[str, Any], olds: Inputs | None = None) -> Inputs:
    """Completes the inputs that Pulumi stores with the others that `check` was handed."""
    if "lifecycle" in news:  # nothing is left out
        return _unpacked(news)
    if checked := this_run().inputs.get(_key(news)):
        return checked
    # A refresh, and a replacement's look at its dependents, ask for a diff without a check.
    assert olds
    whole = {**_lifecycle(olds).inputs(olds), **_unpacked(news), "context": context_of(olds)}
    return cast(Inputs, whole)


@contextlib.contextmanager
def _noting_failure(props: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception:
        this_run().note_failure(props["title"])
        raise


@contextlib.contextmanager
def _changing(news: Inputs) -> Iterator[None]:
    with (
        errors.plain_errors(news),
        _noting_failure(news),
        resource_log.operation(news),
        spans.measuring(news),
    ):
        yield


def _take_over(handed: handover.Handover, title: str) -> None:
    if handed.get("is_incomplete", False):
        raise GpunodeError(
            "it needs a resource that this run has not made; run pulumi up without --target"
        )
    if node := handed.get("node"):
        this_run().nodes[title] = node
        this_run().times_file = handed.get("times_file", "")
        if plans := handed.get("plans"):
            this_run().learn(node, json.loads(plans))


def _note_replacement(news: Inputs, has_olds: bool, is_in_state: bool) -> None:
    """Notices `--replace`, and refuses it where it would lose something.

    Pulumi withholds the old inputs for `--replace`, and in the second check of any replacement.
    """
    run, key = this_run(), (news["lifecycle"], news["title"])
    if has_olds:
        run.checked.add(key)
    elif is_in_state and key not in run.checked:
        if loss := _lifecycle(news).NOT_REPLACEABLE:
            raise GpunodeError(
                f"--replace would lose {loss}; leave it out. For "
                "another machine, run pulumi up --replace '**::NODE/machine'"
            )
        run.replaced.add(key)


class Provider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        """Pulumi calls this again if an earlier release stored the class in other bytes."""
        run = this_run()
        is_first, run.config = run.config is None, config.of_provider(req.config)
        if is_first:
            process.prepare()

    def check(self, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.CheckResult:
        handed: handover.Handover = _news.pop(handover.KEY, {})
        news = _unpacked(_news | handed.get("inputs", {}))
        with errors.plain_errors(news):
            _take_over(handed, news["title"])
            _note_replacement(news, bool(_olds), handed.get("is_in_state", False))
            lifecycle = _lifecycle(news)
            if identity := lifecycle.identity(news):
                this_run().declared.add((news["lifecycle"], identity))
            lifecycle.check(_unpacked(_olds) or None, news)
        if lifecycle.DECLARED:
            this_run().inputs[_key(dict(news))] = news
            _news = properties.pack(lifecycle.shown(news))
        return dynamic.CheckResult(_news, [])

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        # Before a replacement, Pulumi asks what it would do to each dependent, and hides every
        # input that draws on the old resource. A context is never the reason for a change.
        if values.is_unknown(_news.get("context")):
            _news = _news | {"context": _olds["context"]}
        olds = _stored(_olds)
        news = _whole(_news, olds)
        with errors.plain_errors(news):
            PAUSING.learn(olds)
            lifecycle = _lifecycle(news)
            changed = lifecycle.changes(olds, news)
            replaces = lifecycle.replacements(olds, news)
        return dynamic.DiffResult(
            bool(changed), replaces, delete_before_replace=lifecycle.DELETE_FIRST
        )

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        news = _whole(props)
        with _changing(news):
            PAUSING.before(news)
            made = _lifecycle(news).create(news)
            PAUSING.after(None, made)
        return dynamic.CreateResult(news["title"], _outputs(made))

    def read(self, id_: str, props: dict[str, Any]) -> dynamic.ReadResult:
        olds = _stored(props)
        try:
            with errors.plain_errors(olds), resource_log.operation(olds):
                PAUSING.learn(olds)
                lifecycle = _lifecycle(olds)
                found = lifecycle.read(olds)
        except errors.Error as error:
            # A read that fails would block `up` and `destroy` for the whole stack.
            ResourceLog(olds).warn_untitled(str(error))
            return dynamic.ReadResult(id_, props)
        if found is None:
            return dynamic.ReadResult("", {})
        before, inputs = (lifecycle.shown(lifecycle.inputs(p)) for p in (_unpacked(props), found))
        drifted = properties.pack(inputs) if inputs != before else None
        return dynamic.ReadResult(id_, _outputs(found), drifted)

    def update(
        self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]
    ) -> dynamic.UpdateResult:
        olds, news = _stored(_olds), _whole(_news)
        with _changing(news):
            PAUSING.before(olds, news)
            changed = _lifecycle(news).update(olds, news)
            PAUSING.after(olds, changed)
        return dynamic.UpdateResult(_outputs(changed))

    def delete(self, _id: str, _props: dict[str, Any]) -> None:
        olds = _stored(_props)
        with errors.plain_errors(olds), resource_log.operation(olds):
            lifecycle = _lifecycle(olds)
            if (olds["lifecycle"], lifecycle.identity(olds)) not in this_run().declared:
                PAUSING.before(olds)
                lifecycle.delete(olds)
                PAUSING.after(olds, None)
