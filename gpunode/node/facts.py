"""Reads what the preflight needs to know of a host. Nothing here changes it."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpunode.node import Json, download, files, packages
from gpunode.node.job import output_of
from gpunode.node.layout import Layout
from gpunode.node.records import StepFiles
from gpunode.node.registries import configured_address

_GPU_FIELDS = "index,uuid,name,memory.total,compute_cap,driver_version"


def gather(
    layout: Json | None,
    privileged: bool,
    ports: list[int],
    models_dir: str | None,
    urls: list[str],
    registries: dict[str, str | None],
    nvidia_smi: str,
) -> Json:
    """`registries` maps a registry's name to its usual address, if the operator's side knows it."""
    now = time.time()
    place = Layout.from_json(layout) if layout else Layout.choose(privileged)
    addresses = {url: url for url in urls}
    for name, fallback in registries.items():
        if address := configured_address(name) or fallback:
            addresses[name] = address
    with ThreadPoolExecutor(len(addresses) + 1) as pool:
        reach = {name: pool.submit(download.why_unreachable, a) for name, a in addresses.items()}
        return {
            "time": now,
            "layout": place.to_json(),
            # A claim with no step behind it is what a killed `up` leaves, and holds nothing.
            "owner": files.read_json(place.owner_file) if StepFiles.all(place) else {},
            "hostname": socket.gethostname(),
            "system": platform.system(),
            "architecture": platform.machine(),
            "release": _os_release(),
            "is_root": os.geteuid() == 0,
            "package_manager": packages.manager(),
            "programs": [name for name in ("micromamba", "crontab", "zstd") if shutil.which(name)],
            "free_bytes": {
                "software": _free(place.root),
                "models": _free(place.models(models_dir)),
            },
            "busy_ports": [port for port in set(ports) - _our_ports(place) if is_taken(port)],
            **gpus(nvidia_smi),
            "unreachable": {name: future.result() for name, future in reach.items()},
        }


def gpus(nvidia_smi: str) -> Json:
    """`gpus`, and `gpu_error` with nvidia-smi's own words if it is there and fails."""
    if not shutil.which(nvidia_smi):
        return {"gpus": [], "gpu_error": None}
    status, lines = output_of(
        nvidia_smi, f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"
    )
    if status:
        return {"gpus": [], "gpu_error": " ".join(lines[:2]) or f"exit status {status}"}
    rows = [[cell.strip() for cell in line.split(",")] for line in lines]
    found = [
        {
            "index": int(row[0]),
            "uuid": row[1],
            "name": row[2],
            "memory_mib": int(row[3]) if row[3].isdigit() else None,  # shared memory: [N/A]
            "compute_capability": row[4],
            "driver": row[5],
        }
        for row in rows
        if len(row) == len(_GPU_FIELDS.split(",")) and row[0].isdigit()
    ]
    return {"gpus": found, "gpu_error": None}


def is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


def _our_ports(layout: Layout) -> set[int]:
    records = [stored.record() for stored in StepFiles.all(layout)]
    served = [record["params"] for record in records if record.get("kind") == "serve"]
    return {params[key] for params in served for key in ("port", "engine_port")}


def _free(path: Path) -> Json:
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    return {"path": str(path), "bytes": shutil.disk_usage(existing).free}


def _os_release() -> Json:
    values = {"ID": sys.platform, "VERSION_ID": ""}
    with contextlib.suppress(OSError):
        text = Path("/etc/os-release").read_text()
        values.update(re.findall(r"""^(\w+)=["']?(.*?)["']?$""", text, re.MULTILINE))
    return {"id": values["ID"], "version": values["VERSION_ID"]}
