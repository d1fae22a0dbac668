"""Finds our keys in another namespace, where nothing would read them.

`pulumi config set KEY` puts a key without a namespace into the project's.
"""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from gpunode.spec.base import plain
from gpunode.spec.loading.problems import Problems
from gpunode.spec.stack import Stack

_OURS = "gpunode"
_CAP = "max_usd_per_hour"  # no other package has such a key
# Each key, and where it belongs.
_PLACES = {
    **{key: key for key in Stack.model_fields},
    "limits": "groups.GROUP.limits",
    "idle": "groups.GROUP.limits.idle",
    "max_uptime": "groups.GROUP.limits.max_uptime",
    "hours_per_day": "groups.GROUP.limits.hours_per_day",
    "usd_per_month": "groups.GROUP.limits.usd_per_month",
}


def _resembles(word: str, known: str, cutoff: float) -> bool:
    return difflib.SequenceMatcher(None, plain(word), plain(known)).ratio() >= cutoff


def _meant(name: str) -> str | None:
    """Finds the key of ours that `name` is, or is a path into. A long one may have a typo."""
    name = re.sub(rf"^{_OURS}[._-]", "", name, flags=re.IGNORECASE)
    for key in _PLACES:
        cutoff = 0.9 if "_" in key else 1
        if _resembles(name, key, cutoff) or _resembles(name.partition(".")[0], key, cutoff):
            return key
    return None


def _declared(folder: Path, project: str) -> set[str]:
    """Returns the program's own keys: those that its Pulumi.yaml gives a type."""
    files = (
        place / f"Pulumi.{end}" for place in (folder, *folder.parents) for end in ("yaml", "yml")
    )
    file = next(filter(Path.is_file, files), None)
    keys = (yaml.safe_load(file.read_bytes()).get("config") if file else None) or {}
    return {
        key if ":" in key else f"{project}:{key}"
        for key, entry in keys.items()
        if isinstance(entry, dict) and "type" in entry
    }


def refuse_strays(keys: Iterable[str], project: str, folder: Path, problems: Problems) -> None:
    for full_key in keys:
        namespace, _, name = full_key.partition(":")
        if namespace == _OURS:
            continue
        is_nested = namespace == project and plain(name) == _OURS  # all keys under `gpunode:`
        meant = _meant(name)
        is_near = namespace == project or _resembles(namespace, _OURS, 0.8)
        if not (is_nested or meant == _CAP or (meant and is_near)):
            continue
        if full_key in _declared(folder, project):
            continue
        place = _PLACES[meant] if meant else "KEY for each of its keys"
        text = f"is not read by gpunode; remove it, and set {_OURS}:{place}"
        if namespace == project:
            text += ". If it is your program's own key, give it a type under config in Pulumi.yaml"
        problems.add([full_key], text)
