"""Tells a router to leave nodes alone. Each pause is a file in the router's folder.

It is a file so that it holds for a router that is down, or that starts only later.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TypedDict

from gpunode.common import files

FOLDER = "pauses"
ALL_NODES = "*"
BY_HAND = "it was parked by hand, until gpunode resume"


class Pause(TypedDict):
    name: str  # a later pause of this name takes its place
    node: str  # its first name, or `ALL_NODES`
    reason: str  # a clause for waiting clients, such as "pulumi up is running"
    seconds: float | None  # None lasts until it is lifted, and 0 lifts it


def by_park(first_name: str, is_lifted: bool = False) -> Pause:
    """Returns the pause that `gpunode park` sets, and that `gpunode resume` lifts."""
    seconds = 0 if is_lifted else None
    return {"name": f"park/{first_name}", "node": first_name, "reason": BY_HAND, "seconds": seconds}


def file_name(pause: Pause) -> str:
    return f"{files.fingerprint(pause['name'])}.json"


def text_of(pause: Pause) -> str:
    until = None if pause["seconds"] is None else time.time() + pause["seconds"]
    return json.dumps({"node": pause["node"], "reason": pause["reason"], "until": until})


def put(router_folder: Path, pause: Pause) -> None:
    """Sets, renews or lifts a pause. On a node, `gpunode.node.router.pausing` does that."""
    path = router_folder / FOLDER / file_name(pause)
    if pause["seconds"] == 0:
        path.unlink(missing_ok=True)
    else:
        router_folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        files.write(path, text_of(pause))


def in_force(router_folder: Path) -> dict[str, str]:
    """Returns the reason for each node that is paused, and under `ALL_NODES` that for all."""
    stored = (files.read_json(path) for path in (router_folder / FOLDER).glob("*.json"))
    now = time.time()
    return {one["node"]: one["reason"] for one in stored if one and (one["until"] or now) >= now}
