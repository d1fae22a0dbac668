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
from gpunode.common.errors import GpunodeError
from gpunode.state import properties
from gpunode.state.resources.base import Inputs


def _unpacked(props: dict[str, Any]) -> Inputs:
    return cast(Inputs, properties.unpack(props))


def _lifecycle(props: Inputs) -> Lifecycle[Inputs, Inputs]:
    module = importlib.import_module(f"dynamic_providers.{props['lifecycle']}")
    return cast("Lifecycle[Inputs, Inputs]", module.LIFECYCLE)


@contextlib.contextmanager
def _noting_failure(props: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception:
        this_run().note_failure(props["title"])
        raise


def _take_over(handed: handover.Handover, title: str) -> None:
    if handed.get("is_incomplete", False):
        raise GpunodeError(
            "it needs a resource that this run has not made; run pulumi up without --target"
        )
    if node := handed.get("node"):
        this_run().nodes[title] = node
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
        news = _unpacked(_news)
        with errors.plain_errors(news):
            _take_over(handed, news["title"])
            _note_replacement(news, bool(_olds), handed.get("is_in_state", False))
            lifecycle = _lifecycle(news)
            if identity := lifecycle.identity(news):
                this_run().declared.add((news["lifecycle"], identity))
            lifecycle.check(_unpacked(_olds) or None, news)
        return dynamic.CheckResult(_news, [])

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        # Before a replacement, Pulumi asks what it would do to each dependent, and hides every
        # input that draws on the old resource. A context is never the reason for a change.
        if values.is_unknown(_news.get("context")):
            _news = _news | {"context": _olds["context"]}
        olds, news = _unpacked(_olds), _unpacked(_news)
        with errors.plain_errors(news):
            PAUSING.learn(olds)
            lifecycle = _lifecycle(news)
            changed = lifecycle.changes(olds, news)
            replaces = lifecycle.replacements(olds, news)
        return dynamic.DiffResult(
            bool(changed), replaces, delete_before_replace=lifecycle.DELETE_FIRST
        )

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        news = _unpacked(props)
        with errors.plain_errors(news), _noting_failure(news), resource_log.operation(news):
            PAUSING.before(news)
            made = _lifecycle(news).create(news)
            PAUSING.after(None, made)
        return dynamic.CreateResult(news["title"], properties.pack(made))

    def read(self, id_: str, props: dict[str, Any]) -> dynamic.ReadResult:
        olds = _unpacked(props)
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
        before, inputs = lifecycle.inputs(olds), lifecycle.inputs(found)
        drifted = properties.pack(inputs) if inputs != before else None
        return dynamic.ReadResult(id_, properties.pack(found), drifted)

    def update(
        self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]
    ) -> dynamic.UpdateResult:
        olds, news = _unpacked(_olds), _unpacked(_news)
        with errors.plain_errors(news), _noting_failure(news), resource_log.operation(news):
            PAUSING.before(olds, news)
            changed = _lifecycle(news).update(olds, news)
            PAUSING.after(olds, changed)
        return dynamic.UpdateResult(properties.pack(changed))

    def delete(self, _id: str, _props: dict[str, Any]) -> None:
        olds = _unpacked(_props)
        with errors.plain_errors(olds), resource_log.operation(olds):
            lifecycle = _lifecycle(olds)
            if (olds["lifecycle"], lifecycle.identity(olds)) not in this_run().declared:
                PAUSING.before(olds)
                lifecycle.delete(olds)
                PAUSING.after(olds, None)
