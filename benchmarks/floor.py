"""What Pulumi alone costs: a stack's graph and properties, with a provider that does nothing."""

import json
from typing import Any

from benchmarks.lab import Lab, expect
from tests.support.stacks import REPOSITORY, Stack

FLOOR = "Pulumi alone"


def _resources(stack: Stack) -> list[dict[str, Any]]:
    exported = json.loads(stack.pulumi("stack", "export", "--show-secrets"))
    return list(exported["deployment"]["resources"])


def _plain(value: Any) -> Any:
    is_secret = isinstance(value, dict) and "plaintext" in value
    return json.loads(value["plaintext"]) if is_secret else value


def copy_of(lab: Lab, original: Stack) -> Stack:
    stack, graph = lab.empty_stack(), _resources(original)
    outputs = {
        saved["inputs"]["title"]: {
            key: _plain(value)
            for key, value in saved["outputs"].items()
            if key not in saved["inputs"]
        }
        for saved in graph
        if saved["type"].startswith("pulumi-python:")
    }
    (stack.folder / "graph.json").write_text(json.dumps(graph))
    (stack.folder / "outputs.json").write_text(json.dumps(outputs))
    (stack.folder / "__main__.py").write_text("from benchmarks.floor_program import main\nmain()\n")
    stack.environment["PYTHONPATH"] = str(REPOSITORY)
    return stack


def expect_same_size(copy: Stack, original: Stack) -> None:
    expect(len(_resources(copy)) == len(_resources(original)), "the floor has other resources")
