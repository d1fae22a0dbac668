"""What Pulumi alone costs: a stack's graph and properties, with a provider that does nothing."""

import json
from typing import Any

from benchmarks.lab import Lab, expect
from dynamic_providers._pulumi.values import as_secret
from tests.support.stacks import REPOSITORY, Stack

FLOOR = "Pulumi alone"


def _resources(stack: Stack) -> list[dict[str, Any]]:
    exported = json.loads(stack.pulumi("stack", "export", "--show-secrets"))
    return list(exported["deployment"]["resources"])


def _returned(value: Any) -> Any:
    """Returns an exported property as a provider returns it. A secret stays one."""
    if not isinstance(value, dict):
        return value
    if "plaintext" in value:
        return as_secret(json.loads(value["plaintext"]))
    return {key: _returned(inner) for key, inner in value.items()}


def copy_of(lab: Lab, original: Stack) -> Stack:
    stack, graph = lab.empty_stack(), _resources(original)
    properties = {
        saved["inputs"]["title"]: {side: _returned(saved[side]) for side in ("inputs", "outputs")}
        for saved in graph
        if saved["type"].startswith("pulumi-python:")
    }
    (stack.folder / "graph.json").write_text(json.dumps(graph))
    (stack.folder / "properties.json").write_text(json.dumps(properties))
    return running(stack, "main()")


def running(stack: Stack, call: str) -> Stack:
    """Has the stack's program make this call of `floor_program`."""
    program = f"from benchmarks import floor_program\nfloor_program.{call}\n"
    (stack.folder / "__main__.py").write_text(program)
    stack.environment["PYTHONPATH"] = str(REPOSITORY)
    return stack


def expect_same_size(copy: Stack, original: Stack) -> None:
    expect(len(_resources(copy)) == len(_resources(original)), "the floor has other resources")
