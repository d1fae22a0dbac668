"""Holds the configuration to the size with which Pulumi can start a program on Linux.

Pulumi passes all of it in one environment variable, and Linux limits the length of each. Beyond
that no code of ours runs under Pulumi, so only the `gpunode` command can say what is wrong.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from gpunode.spec.loading.problems import KeyPath, Problems

MOST_BYTES = 128 * 1024 - len("PULUMI_CONFIG=\0")
_NEARLY = 0.85
_ESCAPED_BY_GO = "<>&\u2028\u2029"


def size(config: Mapping[str, Any]) -> int:
    """Returns the length of the JSON that Pulumi makes of the configuration."""
    text = json.dumps(config, ensure_ascii=False, separators=(",", ":"), default=str)
    for character in _ESCAPED_BY_GO:
        text = text.replace(character, f"\\u{ord(character):04x}")
    return len(text.encode(errors="replace"))


def _bulk(config: Mapping[str, Any]) -> KeyPath:
    """Returns the innermost key that holds most of the largest setting."""
    key = max(config, key=lambda key: len(str(config[key])))
    path, value = [key], config[key]
    with contextlib.suppress(TypeError, ValueError):
        value = json.loads(value) if key.startswith("gpunode:") else value
    while isinstance(value, dict) and value:
        sizes = {name: len(str(inner)) for name, inner in value.items()}
        if 2 * sizes[largest := max(sizes, key=sizes.__getitem__)] < sum(sizes.values()):
            break
        path, value = [*path, largest], value[largest]
    return path


def check(config: Mapping[str, Any], problems: Problems) -> None:
    if (found := size(config)) <= _NEARLY * MOST_BYTES:
        return
    report = problems.add if found > MOST_BYTES else problems.warn
    report(
        _bulk(config),
        f"is the largest part of a configuration of {found:,} bytes, and above {MOST_BYTES:,} "
        "Pulumi cannot start on Linux; move long scripts and texts to files, and upload those",
    )
