"""Runs a preview, and reads the engine's events. Pulumi has concealed all secrets in them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

from gpunode.cli.review.resources import NODE, AnyResource, Resource, Values
from gpunode.control.project import Project, config_values, failure
from gpunode.spec.loading import config_size
from gpunode.spec.loading.problems import Problems, SpecError
from gpunode.state import properties
from gpunode.state.resources.base import DYNAMIC

_OWNERS = (NODE.name, "gpunode:index:Provisioning")  # the components that are named after a node
_TOO_LONG = "argument list too long"
_OPS = {"import": "create", "import-replacement": "replace"}
_OPS |= {op: op for op in ("same", "create", "update", "replace", "delete")}


# These types hold the fields that we read of Pulumi's engine events.


class _Side(TypedDict, total=False):
    parent: str
    custom: bool
    retainOnDelete: bool
    inputs: Values | None
    outputs: Values | None


class _Metadata(TypedDict):
    op: str
    urn: str
    type: str
    old: NotRequired[_Side | None]
    new: NotRequired[_Side | None]


class _StepEvent(TypedDict):
    metadata: _Metadata


class _Diagnostic(TypedDict):
    severity: str
    message: str
    urn: NotRequired[str]
    ephemeral: NotRequired[bool]


class _Prelude(TypedDict):
    config: dict[str, str]


class Event(TypedDict, total=False):
    resourcePreEvent: _StepEvent
    resOutputsEvent: _StepEvent
    diagnosticEvent: _Diagnostic
    preludeEvent: _Prelude


class Message(NamedTuple):
    severity: str
    text: str
    about: AnyResource | None


@dataclass
class Preview:
    resources: list[AnyResource]
    messages: list[Message]
    config: dict[str, str]
    has_failed: bool


def _sides(step: _Metadata) -> tuple[_Side, _Side]:
    return step.get("old") or _Side(), step.get("new") or _Side()


def _resource(step: _Metadata) -> AnyResource:
    old, new = _sides(step)
    return Resource(
        kind=step["type"].removeprefix(DYNAMIC),
        name=step["urn"].rpartition("::")[2],
        op=_OPS[step["op"]],
        old=properties.unpack(old.get("inputs")) or None,
        new=properties.unpack(new.get("inputs")) or None,
        found=properties.unpack(old.get("outputs")) or None,
        is_component=not (new or old).get("custom", False),
        is_retained=old.get("retainOnDelete", False),
    )


def read(events: Iterable[Event], has_failed: bool) -> Preview:
    """Gathers the resources and the messages, and finds the node that each resource belongs to."""
    resources: dict[str, AnyResource] = {}
    parents: dict[str, str] = {}
    refreshed, said, config = set(), [], {}
    for event in events:
        if starting := event.get("resourcePreEvent"):
            step = starting["metadata"]
            if step["op"] == "refresh":
                refreshed.add(step["urn"])
            elif step["op"] in _OPS:
                old, new = _sides(step)
                resources[step["urn"]] = _resource(step)
                parents[step["urn"]] = (new or old).get("parent", "")
        elif ending := event.get("resOutputsEvent"):
            step = ending["metadata"]
            if step["type"] == NODE.name and step["op"] != "refresh" and step["urn"] in resources:
                resources[step["urn"]].planned = _sides(step)[1].get("outputs") or None
        elif (entry := event.get("diagnosticEvent")) and not entry.get("ephemeral", False):
            said.append(entry)
        elif prelude := event.get("preludeEvent"):
            config = prelude["config"]
    for urn, resource in resources.items():
        resource.has_vanished = resource.op == "create" and urn in refreshed
        while urn in resources and not resource.node:
            if resources[urn].kind in _OWNERS:
                resource.node = resources[urn].name
            urn = parents[urn]
    messages = [
        Message(entry["severity"], entry["message"].strip(), resources.get(entry.get("urn", "")))
        for entry in said
    ]
    return Preview(list(resources.values()), messages, config, has_failed)


def _of_the_size(project: Project) -> list[Message]:
    """Names the key that keeps Pulumi from starting the program, if that is why it failed."""
    problems = Problems()
    config_size.check(config_values(project.config()), problems)
    try:
        problems.raise_if_any()
    except SpecError as error:
        return [Message("error", str(error), None)]
    return []


def run(project: Project) -> Preview:
    """Previews with a refresh. A preview that fails always has an error among its messages."""
    # A preview saves no state, but would serialize all of it around every operation.
    settings = {"PULUMI_ENABLE_STREAMING_JSON_PREVIEW": "true", "PULUMI_SKIP_CHECKPOINTS": "true"}
    done = project.run("preview", "--json", "--refresh", "--color=never", environment=settings)
    lines = (line for line in done.stdout.split("\n") if line.startswith('{"'))
    seen = read(map(json.loads, lines), bool(done.returncode))
    if seen.has_failed and not any(message.severity == "error" for message in seen.messages):
        seen.messages.append(Message("error", failure("preview", done), None))
    if any(_TOO_LONG in message.text for message in seen.messages):
        seen.messages += _of_the_size(project)
    return seen
