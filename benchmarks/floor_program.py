"""Pulumi programs that declare the resources of a stack, with no work in them."""

import atexit
import gc
import json
from pathlib import Path
from typing import Any

import pulumi
from pulumi import dynamic

from benchmarks.floor_provider import Bare, Nothing
from dynamic_providers._pulumi import stack_traces
from dynamic_providers._pulumi.waiting import wait_in_linear_time

# The project's own __main__.py does the same.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class Idle(dynamic.Resource, module="gpunode", name="Idle"):
    pass


def _revived(value: Any) -> Any:
    """Secrets stay secrets, since the engine pays for them."""
    if not isinstance(value, dict):
        return value
    if "plaintext" in value:
        return pulumi.Output.secret(json.loads(value["plaintext"]))
    return {key: _revived(inner) for key, inner in value.items() if key != "__provider"}


@stack_traces.left_out()
def main() -> None:
    made: dict[str, pulumi.Resource] = {}
    for saved in json.loads(Path("graph.json").read_text()):
        name, outputs = saved["urn"].rpartition("::")[2], saved.get("outputs", {})
        options = pulumi.ResourceOptions(
            parent=made.get(saved.get("parent")),
            depends_on=[made[urn] for urn in saved.get("dependencies", [])],
            additional_secret_outputs=saved.get("additionalSecretOutputs"),
        )
        if saved["type"] == "pulumi:pulumi:Stack":
            for key, value in _revived(outputs).items():
                pulumi.export(key, value)
        elif not saved["custom"]:
            made[saved["urn"]] = part = pulumi.ComponentResource(saved["type"], name, None, options)
            part.register_outputs(outputs)
        elif saved["type"].startswith("pulumi-python:"):
            inputs = _revived(saved["inputs"])
            sent = {key: inputs[key] for key in saved["propertyDependencies"] if key in inputs}
            made[saved["urn"]] = Idle(
                Nothing(), name, sent | {"handover": inputs["title"]}, options
            )
    wait_in_linear_time()  # gpunode's tuning of the SDK belongs to the floor too


@stack_traces.left_out()
def bare(nodes: int, steps: int) -> None:
    """Declares two components, a host and a row of steps for each node, without any property."""
    for node in range(nodes):
        inside = pulumi.ResourceOptions()
        for kind in ("GpuNode", "Provisioning"):
            part = pulumi.ComponentResource(f"gpunode:index:{kind}", f"node-{node}", None, inside)
            part.register_outputs({})
            inside = pulumi.ResourceOptions(parent=part)
        for number in range(1 + steps):
            last = Idle(Bare(), f"node-{node}/{number}", {}, inside)
            inside = pulumi.ResourceOptions(parent=inside.parent, depends_on=[last])
    wait_in_linear_time()
