"""Reads what the preflight needs to know of a host. Nothing here changes it."""

from __future__ import annotations

import os
import platform
import pwd
import shutil
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gpunode.common import files
from gpunode.common.facts import DiskSpace, Facts, Hardware, Server, TriedServer
from gpunode.common.host import Owner
from gpunode.common.protocol import FactsArgs, WhereToLook
from gpunode.common.software.registries import PYPI, configured_address
from gpunode.common.step_errors import StepError
from gpunode.node.install import download
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.limits.folder import Folder
from gpunode.node.rpc import stock, versions
from gpunode.node.system import explain, machine, network, nvidia_smi, packages, reach

if TYPE_CHECKING:
    from gpunode.common.params.gateway import GatewayParams
    from gpunode.common.params.router import RouterParams
    from gpunode.common.params.serve import ServeParams

_HELPER_PROGRAMS = ("micromamba", "crontab", "zstd", "docker")


def gather(request: FactsArgs) -> Facts:
    """Gathers all facts. What waits for the network or for a program runs side by side."""
    now, models_dir = time.time(), request["models_dir"]
    known = request["layout"]
    layout = Layout.from_json(known) if known else Layout.choose(request["privileged"])
    spared = [
        key
        for key, source in request["sources"].items()
        if stock.has_all(layout, source["goods"], models_dir)
    ]
    addresses, programs = _addresses_to_try(request, spared), request["programs"]
    reach.use_proxy(request["mirror"])
    tasks = [*addresses, *programs, *request["control_planes"], *request["versions"]]
    with ThreadPoolExecutor(len(tasks) + 1) as pool:
        index = addresses.get(PYPI)
        exist = pool.map(lambda wanted: versions.exists(wanted, index), request["versions"])
        planes = pool.map(_tried, request["control_planes"])
        ways = {name: pool.submit(download.why_unreachable, a) for name, a in addresses.items()}
        tried = {path: pool.submit(_why_not_running, path, a) for path, a in programs.items()}
        ports = set(request["ports"]) - _our_ports(layout) - {Folder(layout).own_port()}
        return {
            "time": now,
            "layout": layout.to_json(),
            # A claim with no step behind it is what a killed `up` leaves, and holds nothing.
            "owner": cast(Owner, files.read_json(layout.owner_file))
            if StepFiles.all(layout)
            else {},
            "hostname": socket.gethostname(),
            "system": platform.system(),
            "architecture": platform.machine(),
            "release": machine.os_release(),
            "package_manager": packages.manager(),
            "programs": [name for name in _HELPER_PROGRAMS if shutil.which(name)],
            "program_errors": {path: future.result() for path, future in tried.items()},
            "versions_exist": list(exist),
            "glibc": platform.libc_ver()[1],
            "free_bytes": {
                "software": _free(layout.root),
                "models": _free(layout.models(models_dir)),
            },
            "busy_ports": [port for port in ports if machine.is_taken(port)],
            "nvidia_devices": len(machine.nvidia_devices()["gpus"]),
            **hardware(layout, request),
            "unreachable": {name: future.result() for name, future in ways.items()},
            "spared_sources": spared,
            "proxy_problem": reach.proxy_problem(request["mirror"]),
            "control_planes": list(planes),
            "networks": network.networks(),
        }


def hardware(layout: Layout, where: WhereToLook) -> Hardware:
    return {
        **nvidia_smi.query(where["nvidia_smi"]),
        **network.gather(where["discovery"]),
        "models_disk_bytes": _free(layout.models(where["models_dir"]))["total"],
    }


def _addresses_to_try(request: FactsArgs, spared: list[str]) -> dict[str, str]:
    """Returns a URL for each place that is needed. The host's own setting for a registry wins."""
    sources, registries = request["sources"], request["registries"]
    wanted = {url for key, s in sources.items() if key not in spared for url in s["places"]}
    addresses = {url: url for url in (*request["urls"], *wanted) if url not in registries}
    for name, usual in registries.items():
        if name in wanted and (address := configured_address(name) or usual):
            addresses[name] = address
    return addresses


def _tried(server: Server) -> TriedServer:
    return {**server, **reach.look_at(server["host"], server["port"], server["has_tls"])}


def _why_not_running(path: str, arguments: list[str]) -> str | None:
    if not (program := shutil.which(Path(path).expanduser())):
        return "is no program on the node"
    # Not as root where that can be helped. The engines' user may not exist yet.
    account = pwd.getpwnam("nobody") if os.geteuid() == 0 and _is_public(program) else None
    with tempfile.TemporaryDirectory(prefix="gpunode-") as home:
        if account:
            os.chown(home, account.pw_uid, account.pw_gid)
        job = Job(Layout("user", Path(home), Path(home)), "", {}, {}, {}, {})
        try:
            status, tail = job.attempt(
                [program, *arguments],
                env={"HOME": home, **explain.WHEN_TRYING},
                account=account,
                timeout=explain.TRY_SECONDS,
            )
        except StepError as error:
            return f"does not run: {error}"
    return f"does not run: {explain.reason_of(status, tail)}" if status else None


def _is_public(program: str) -> bool:
    path = Path(program).resolve()
    return all(place.stat().st_mode & 0o001 for place in (path, *path.parents))


def _our_ports(layout: Layout) -> set[int]:
    """Returns the ports that our own services listen on, which do not count as taken."""
    ports: set[int | None] = set()
    for record in (stored.read() for stored in StepFiles.all(layout)):
        if record.get("kind") == "serve":
            engine = cast("ServeParams", record["params"])
            ports |= {engine["port"], engine["engine_port"]}
        elif record.get("kind") == "gateway":
            gateway = cast("GatewayParams", record["params"])
            ports |= {gateway.get("port"), gateway["inner_port"]}
        elif record.get("kind") == "router":
            ports.add(cast("RouterParams", record["params"])["port"])
    return {port for port in ports if port}


def _free(path: Path) -> DiskSpace:
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    usage = shutil.disk_usage(existing)
    return {"path": str(path), "bytes": usage.free, "total": usage.total}
