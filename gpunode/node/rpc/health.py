"""Tells `gpunode status` what runs on the node, and what room is left. It changes nothing."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import cast

from gpunode.common import files
from gpunode.common.params.engine import Install
from gpunode.common.params.serve import ServeParams
from gpunode.common.protocol import DiskHealth, EngineHealth, GpuHealth, Health
from gpunode.node import engines, services
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.logs import restarts
from gpunode.node.serving import loopback
from gpunode.node.system import nvidia_smi

# The route on which each type of engine tells its version, and the key of its reply.
_VERSION_ROUTES = {
    "ollama": ("/api/version", "version"),
    "llamacpp": ("/props", "build_info"),
    "vllm": ("/version", "version"),
    "sglang": ("/server_info", "version"),
}
_ANSWER_SECONDS = 2
_VERSION = re.compile(r"[\w.+-]{1,40}")

_told: dict[tuple[str, int], str] = {}  # by service and pid, for a `status` that keeps watching


def _told_version(stored: StepFiles, params: ServeParams) -> str | None:
    """Asks the engine itself, past its proxy, so that this counts as no use."""
    engine = engines.of(stored.job(stored.recorded_request()), params)
    route, field = _VERSION_ROUTES.get(params["type"], ("", ""))
    key = files.read_json(stored.layout.state / "engine-key.json").get("key")
    with contextlib.suppress(loopback.NoAnswer, ValueError, LookupError, TypeError):
        with loopback.request(engine.address, route, key=key, timeout=_ANSWER_SECONDS) as reply:
            version = json.loads(reply.read(1 << 22))[field]
        return version if _VERSION.fullmatch(version) else None
    return None


def _written_version(install: Install, is_an_image: bool) -> str | None:
    if install["method"] == "path":
        return None
    if install["method"] == "conda":
        return next(iter(re.findall(r"=([\w.]+)", install["packages"][0])), None)
    if "version" in install:
        return cast(str, install.get("version"))
    if is_an_image:
        return install["image"].rpartition("/")[2].partition("@")[0].partition(":")[2] or None
    return install["package"].rpartition("==")[2]


def _engine(stored: StepFiles, params: ServeParams) -> EngineHealth:
    manager, name = services.manager(stored.layout), f"engine.{params['name']}"
    pid, count = manager.pid(name) or 0, restarts.count(manager, name)
    # conda-forge's llama.cpp calls itself build 1, and a conda package is pinned anyway.
    is_asked = pid and params["install"]["method"] != "conda" and (name, pid) not in _told
    if is_asked and (version := _told_version(stored, params)):
        _told[name, pid] = version
    is_an_image = engines.of(stored.job(stored.recorded_request()), params).runs_in_docker()
    return {
        "type": params["type"],
        "version": _told.get((name, pid)) or _written_version(params["install"], is_an_image),
        "restarts": count,
        "hangs": count and min(count, restarts.hangs(manager, name)),
    }


def _disks(folders: list[Path]) -> list[DiskHealth]:
    """Describes each file system once, under the first of the folders that lies on it."""
    found: dict[int, DiskHealth] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(folder)
            disk: DiskHealth = {
                "path": str(folder),
                "free_bytes": usage.free,
                "total_bytes": usage.total,
            }
            found.setdefault(folder.stat().st_dev, disk)
    return list(found.values())


def _gpus(layout: Layout) -> list[GpuHealth]:
    context = StepFiles(layout, "base").read().get("context", {})
    return [
        {"index": index, "free_mib": free, "total_mib": total}
        for index, (total, free) in enumerate(nvidia_smi.memory(context.get("nvidia_smi")))
    ]


def report(layout: Layout) -> Health:
    names = services.manager(layout).names()
    serving = [
        (stored, cast(ServeParams, record["params"]))
        for stored in StepFiles.all(layout)
        if (record := stored.last_success()).get("kind") == "serve"
        and f"engine.{record['params']['name']}" in names
    ]
    models = [layout.models(params.get("models_dir")) for _, params in serving]
    return {
        "engines": {params["name"]: _engine(stored, params) for stored, params in serving},
        "disks": _disks([*models, layout.root]),
        "gpus": _gpus(layout),
    }
