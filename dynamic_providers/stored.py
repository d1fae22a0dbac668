"""The only class that a stack's state refers to. It must keep this module and this name."""

import importlib
from typing import Any

from pulumi import dynamic

from dynamic_providers import runtime
from dynamic_providers.lifecycle import Lifecycle
from gpunode.spec import properties


def _lifecycle(props: dict[str, Any]) -> Lifecycle:
    """`lifecycle` names a module of this package."""
    found: Lifecycle = importlib.import_module(f"dynamic_providers.{props['lifecycle']}").LIFECYCLE
    return found


class Provider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        runtime.start(req.config)

    def check(self, _olds: dict[str, Any], news: dict[str, Any]) -> dynamic.CheckResult:
        with runtime.plain_errors(news):
            _lifecycle(news).check(properties.unpack(_olds), properties.unpack(news))
        return dynamic.CheckResult(news, [])

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        olds, news = properties.unpack(_olds), properties.unpack(_news)
        with runtime.plain_errors(news):
            lifecycle = _lifecycle(news)
            changed = lifecycle.changes(olds, news)
        replaces = [key for key in changed if key in lifecycle.REPLACED_BY]
        return dynamic.DiffResult(
            bool(changed), replaces, delete_before_replace=lifecycle.DELETE_FIRST
        )

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        news = properties.unpack(props)
        with runtime.plain_errors(news):
            outputs = _lifecycle(news).create(news)
        return dynamic.CreateResult(news["title"], properties.pack(news | outputs))

    def read(self, id_: str, props: dict[str, Any]) -> dynamic.ReadResult:
        olds = properties.unpack(props)
        try:
            with runtime.plain_errors(olds):
                lifecycle = _lifecycle(olds)
                changes = lifecycle.read(olds)
        except runtime.Error as error:
            # A read that fails would block `up` and `destroy` for the whole stack.
            runtime.Row(olds).warn_untitled(str(error))
            return dynamic.ReadResult(id_, props)
        if changes is None:
            return dynamic.ReadResult("", {})
        found = olds | changes
        before, inputs = lifecycle.inputs(olds), lifecycle.inputs(found)
        drifted = properties.pack(inputs) if inputs != before else None
        return dynamic.ReadResult(id_, properties.pack(found), drifted)

    def update(
        self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]
    ) -> dynamic.UpdateResult:
        olds, news = properties.unpack(_olds), properties.unpack(_news)
        with runtime.plain_errors(news):
            outputs = _lifecycle(news).update(olds, news)
        return dynamic.UpdateResult(properties.pack(news | outputs))

    def delete(self, _id: str, _props: dict[str, Any]) -> None:
        olds = properties.unpack(_props)
        with runtime.plain_errors(olds):
            _lifecycle(olds).delete(olds)
