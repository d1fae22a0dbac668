"""Sets up the engines' user and folders, the firewall of their ports, and the clients' keys."""

from __future__ import annotations

from gpunode.common.host import ENGINE_USER
from gpunode.common.params.base import BaseResult
from gpunode.common.params.router import ROUTER_CLIENT
from gpunode.node import services
from gpunode.node.access import engine_firewall, entrances, tunnel_keys
from gpunode.node.access.base_job import BaseJob
from gpunode.node.job.code import StepCode
from gpunode.node.lasting import keeping
from gpunode.node.limits import router_key
from gpunode.node.limits.folder import Folder
from gpunode.node.system import accounts, packages, processes


def _router_key(job: BaseJob) -> str | None:
    return job.secrets.get("api_keys", {}).get(ROUTER_CLIENT)


def _check_router_key(job: BaseJob) -> list[str]:
    key, is_asked = _router_key(job), "router_port" in Folder(job.layout).read_settings()
    if key and is_asked and not router_key.matches(job.layout, key):
        return ["the watchdog does not know the router's key"]
    return []


def check(job: BaseJob) -> list[str]:
    home = job.layout.engine_home
    if not home.is_dir():
        return [f"{home} is missing"]
    if drift := _check_router_key(job):
        return drift
    if not job.layout.privileged:
        return tunnel_keys.check(job)
    if not (account := accounts.find(ENGINE_USER)):
        return [f"the user {ENGINE_USER} is missing"]
    if home.stat().st_uid != account.pw_uid:
        return [f"{home} has another owner"]
    groups = accounts.missing_groups(ENGINE_USER)
    missing = [f"{ENGINE_USER} is not in the group {group}" for group in groups]
    return missing + engine_firewall.check(job) + tunnel_keys.check(job)


def apply(job: BaseJob) -> BaseResult:
    layout = job.layout
    entrances.admit(job)  # first, since what follows may fail
    router_key.keep(layout, _router_key(job))
    if layout.privileged:
        packages.wait_for_apt(job)
        accounts.ensure(job, ENGINE_USER)
        packages.ensure_authorities(job)
    accounts.private_folder(layout, layout.engine_home, ENGINE_USER)
    engine_firewall.apply(job)
    return tunnel_keys.apply(job)


def remove(job: BaseJob) -> None:
    manager = services.manager(job.layout)
    for name in manager.names():
        manager.remove(job, name)
    manager.uninstall(job)
    processes.kill_marked(job.layout)
    tunnel_keys.remove(job)
    for name in (accounts.AGENT, accounts.GATEWAY, accounts.ROUTER, ENGINE_USER):
        accounts.remove(job, name)


def _unsaved(job: BaseJob) -> list[str]:
    return keeping.failures()


CODE = StepCode(check, apply, remove, warnings=_unsaved, is_foundation=True)
