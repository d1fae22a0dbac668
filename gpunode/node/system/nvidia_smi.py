"""Asks nvidia-smi for the GPUs, and tells its failures apart."""

from __future__ import annotations

import re
import shutil

from gpunode.common.facts import Gpu, GpuFault, GpuReport
from gpunode.node.job.context import Finished, output_of

_FIELDS = ("index", "uuid", "name", "memory.total", "compute_cap", "driver_version")
_ON_WSL = "/usr/lib/wsl/lib"  # it is on the PATH of neither sshd nor sudo
_FAULTS: dict[GpuFault, str] = {
    "mismatch": r"version mismatch",
    "lost": r"Unable to determine the device handle|GPU is lost",
    # Closed modules find no Blackwell card, and open ones do not load for a card before Turing.
    "driver": r"couldn't communicate with the NVIDIA driver|couldn't find libnvidia-ml|"
    r"No devices were found",
}


def program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=_ON_WSL)


def _run(path: str, fields: list[str]) -> Finished:
    return output_of(path, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")


def _fault(said: str) -> GpuFault:
    return next((kind for kind, pattern in _FAULTS.items() if re.search(pattern, said)), "other")


def query(name: str) -> GpuReport:
    """Lists the GPUs with the program of that name, or says why it fails."""
    if not (path := program(name)):
        return {"gpus": [], "gpu_error": None, "gpu_fault": None}
    fields = list(_FIELDS)
    status, lines = _run(path, fields)
    if status and any("compute_cap" in line for line in lines):  # a driver before 510
        fields.remove("compute_cap")
        status, lines = _run(path, fields)
    cells = [[cell.strip() for cell in line.split(",")] for line in lines]
    is_row = [len(row) == len(fields) and row[0].isdigit() for row in cells]
    if status:
        said = [line for index, line in enumerate(lines) if line and not is_row[index]]
        error = " ".join(said[:2]) or f"exit status {status}"
        return {"gpus": [], "gpu_error": error, "gpu_fault": _fault(" ".join(said))}
    rows = [dict(zip(fields, row)) for index, row in enumerate(cells) if is_row[index]]
    found: list[Gpu] = [
        {
            "index": int(row["index"]),
            "uuid": row["uuid"],
            "name": row["name"],
            # With shared memory it is [N/A].
            "memory_mib": int(row["memory.total"]) if row["memory.total"].isdigit() else None,
            "compute_capability": row.get("compute_cap", ""),
            "driver": row["driver_version"],
        }
        for row in rows
    ]
    return {"gpus": found, "gpu_error": None, "gpu_fault": None}


def memory(name: str | None) -> list[tuple[int | None, int | None]]:
    """Returns each GPU's total and free memory in MiB. It is empty if the program fails."""
    if not (path := program(name or "nvidia-smi")):
        return []
    status, lines = _run(path, ["memory.total", "memory.free"])
    rows = [[int(c) if c.strip().isdigit() else None for c in line.split(",")] for line in lines]
    return [] if status else [(row[0], row[1]) for row in rows if len(row) == 2]
