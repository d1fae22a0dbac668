"""Logs in to a host, gathers its facts and runs the preflight."""

import contextlib
import functools
import ipaddress
import platform
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpunode.common.facts import ForTheRouter, Hardware, HardwareSummary, HostSummary, InnerSsh
from gpunode.common.host import LayoutRecord, Owner
from gpunode.common.protocol import FactsArgs
from gpunode.common.software import registries
from gpunode.node.system import reach
from gpunode.preflight import reach_checks
from gpunode.preflight.checks import Finding, PreflightInput, judge
from gpunode.preflight.login_checks import TUNNEL_USER, sudo_fix
from gpunode.remote import client, forwarding, pool, shell
from gpunode.remote.errors import NodeError
from gpunode.remote.ssh.link import Link
from gpunode.state.host_requirements import HostRequirements, Load
from gpunode.state.login import Connection, Login

_REGISTRIES = (registries.CONDA, registries.PYPI)
_looking_up = threading.Lock()  # all nodes' threads ask at once


class NoPython(NodeError):
    def __init__(self, can_be_installed: bool) -> None:
        super().__init__("the host has no Python 3.9 or newer; install python3 there")
        self.can_be_installed = can_be_installed


@dataclass(frozen=True)
class Report:
    """What the preflight found, and the connection by which the node is reached from now on."""

    connection: Connection
    summary: HostSummary
    findings: list[Finding]


def platform_name(system: str, architecture: str) -> str:
    return f"{system.lower()}-{'arm' if architecture.lower() in ('aarch64', 'arm64') else '64'}"


def operator_micromamba() -> str | None:
    """Returns the platform of this machine's micromamba, if it has one."""
    return platform_name(sys.platform, platform.machine()) if shutil.which("micromamba") else None


def local_layout(folder: str) -> LayoutRecord:
    return {
        "kind": "user",
        "root": str(Path(folder, "node")),
        "models": str(Path(folder, "models")),
    }


def hardware(connection: Connection, needs: HostRequirements) -> HardwareSummary:
    """Reads again those facts of a host that a refresh renews."""
    return _summarized(pool.client(connection, retry=False).hardware(needs.where_to_look))


def _summarized(found: Hardware) -> HardwareSummary:
    return {
        "gpus": found["gpus"],
        "private": found["private"],
        "adapters": found["adapters"],
        "models_disk_bytes": found["models_disk_bytes"],
    }


def operator_address(link: Link) -> str:
    """Returns this machine's address as the node sees it, or as the first relay of SSH does."""
    first = link.hops[0]
    if len(link.hops) == 1 and not first.proxy_command:
        said = " ".join(link.run("sh", 'echo "from=${SSH_CONNECTION%% *}"').lines)
        with contextlib.suppress(ValueError):
            seen = ipaddress.ip_address(said.rpartition("from=")[2].partition("%")[0])
            if not seen.is_loopback:
                return str(seen)
    try:
        family, kind, _, _, place = socket.getaddrinfo(first.host, 22, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # it sends nothing
            return str(probe.getsockname()[0])
    except OSError:
        raise NodeError(f"there is no route to {first.host} for self; write your address") from None


def _inner_ssh(link: Link, privileged: bool) -> InnerSsh:
    said = " ".join(link.run("sh", 'echo "ends=$SSH_CONNECTION"').lines)
    ends, hop = said.rpartition("ends=")[2].split(), link.hops[-1]
    is_told = len(ends) >= 4 and ends[3].isdigit()
    return {
        "address": ends[2] if is_told else "",
        "port": int(ends[3]) if is_told else hop.port,
        "is_relayed": len(link.hops) > 1 or bool(hop.proxy_command),
        "tunnel_user": TUNNEL_USER if privileged else hop.user,
    }


def has_systemd(login: Login) -> bool:
    """Says whether the host runs systemd, and we can be root there.

    No password is sent, since the host's key may not be pinned yet.
    """
    link = pool.link(login)
    found = shell.probe(link, login.model_copy(update={"sudo_password": None}), 0, lambda _: None)
    runs_it = link.run("sh", "test -d /run/systemd/system").status == 0
    return runs_it and (found.privileged or bool(login.sudo_password))


@functools.cache
def _look_up(registry: str) -> Future[str | None]:
    thread = ThreadPoolExecutor(1)
    address = thread.submit(registries.usual_address, registry)
    thread.shutdown(wait=False)
    return address


def _usual_addresses(needs: HostRequirements) -> dict[str, Future[str | None]]:
    """Starts to look the needed registries up, once a process. pip takes as long as a login."""
    with _looking_up:
        return {name: _look_up(name) for name in _REGISTRIES if name in needs.places}


def _facts_request(
    needs: HostRequirements,
    load: Load,
    layout: LayoutRecord | None,
    privileged: bool,
    operator: str | None,
) -> FactsArgs:
    usual = {name: address.result() for name, address in _usual_addresses(needs).items()}
    mirrors = {url for key, url in reach_checks.mirror_places(needs).items() if key != "proxy"}
    return {
        **needs.where_to_look,
        "layout": layout,
        "privileged": privileged,
        "ports": needs.ports,
        "urls": sorted(mirrors),
        "sources": {
            source.key: {"places": source.places, "goods": load.goods.get(source.key, [])}
            for source in needs.sources
        },
        "registries": usual,
        "programs": needs.programs,
        "versions": [version.to_json() for version in needs.versions],
        "mirror": needs.mirror,
        "control_planes": reach_checks.control_plane_hosts(needs, operator),
    }


def examine(
    login: Login,
    needs: HostRequirements,
    owner: Owner,
    layout: LayoutRecord | None = None,
    *,
    load: Load | None = None,
    boot_seconds: float = 0,
    is_node: Callable[[str], bool] = lambda name: False,
    progress: pool.Progress = lambda text: None,
) -> Report:
    """Logs in, gathers the host's facts, and checks them against `needs`.

    `layout` is that of an earlier run. With `boot_seconds`, a host that lacks Python gets it.
    Without, nothing on the host is changed.
    """
    _usual_addresses(needs)
    link, load = pool.link(login), load or Load()
    found = shell.probe(link, login, boot_seconds, progress)
    if not found.python and boot_seconds:
        variables = reach.proxy_variables(needs.mirror)
        shell.install_python(link, login, found, boot_seconds, progress, variables)
        found = shell.probe(link, login, boot_seconds, progress)
    if not found.python:
        raise NoPython(found.privileged and not boot_seconds)
    if login.local_folder:
        layout = layout or local_layout(login.local_folder)
    privileged = layout["kind"] != "user" if layout else found.privileged
    if privileged and not found.privileged:
        fix = sudo_fix(found.sudo_problem or "", bool(login.sudo_password))
        raise NodeError(f"{found.sudo_problem}, and the node was set up with it; {fix}")
    pinned, use_sudo = link.pinned(login), found.use_sudo and privileged
    progress("checking the host")
    operator = operator_address(link) if needs.operator else None
    request = _facts_request(needs, load, layout, privileged, operator)
    session = pool.session(pinned, found.python, use_sudo)
    asked = time.time()
    facts = client.gather_facts(session, request)
    connection = Connection(
        **pinned.model_dump(exclude_defaults=True),
        python=found.python,
        use_sudo=use_sudo,
        layout=facts["layout"],
        owner=owner,
    )
    fits = operator_micromamba() == platform_name(facts["system"], facts["architecture"])
    situation = PreflightInput(
        needs,
        facts,
        owner,
        load,
        clock_error=facts["time"] - asked,
        sudo_problem=found.sudo_problem,
        has_password=bool(login.sudo_password),
        forwarding=forwarding.look(connection, needs.tunnel_ports, privileged),
        is_rented=login.is_rented,
        brings=frozenset(["micromamba"] if fits else []),
        is_node=is_node,
    )
    hop = link.hops[-1]
    for_router: ForTheRouter = {"inner": _inner_ssh(link, privileged)} if needs.inner_ssh else {}
    summary: HostSummary = {
        "hostname": facts["hostname"],
        "address": hop.host,
        "ssh": {"port": hop.port, "user": hop.user, "host_key": link.host_keys[-1]},
        **_summarized(facts),
        "operator": operator,
        **for_router,
    }
    return Report(connection, summary, judge(situation))
