"""Runs the router. A new table reaches it live, and only new code or a new port restarts it."""

from __future__ import annotations

import contextlib
import shutil

from gpunode.common import files
from gpunode.common.params.router import USAGE_FILE, RouterMemory, RouterParams, RouterSecrets
from gpunode.common.params.router_keys import RouterResult, rented_members
from gpunode.common.params.step import Context
from gpunode.common.scaling import interval_store
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.access import entrances
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import TAIL_LINES, Job
from gpunode.node.router import credentials, reachability, running, software, table
from gpunode.node.router.software import Software
from gpunode.node.router.table import NAME
from gpunode.node.serving.liveness import service as liveness
from gpunode.node.serving.liveness.watch import Probe
from gpunode.node.system import accounts, machine, processes, reach


class _Memory(RouterMemory, total=False):
    proxy: str  # a fingerprint of the variables with which it calls clouds, if it has any


RouterJob = Job[RouterParams, Context, RouterSecrets, _Memory, RouterResult]

_START_SECONDS = 60
_RELOAD_SECONDS = 20
_FINISHING_SECONDS = 135  # the router gives its running answers two minutes


def _needs_ssh(params: RouterParams) -> bool:
    members = (member for pool in params.get("pools", ()) for member in pool["members"])
    return any(r.get("login") for r in params["replicas"]) or any(m.get("login") for m in members)


def _proxy(job: RouterJob) -> dict[str, str]:
    calls_clouds = any(rented_members(job.params))
    return reach.proxy_variables(job.context.get("mirror", {})) if calls_clouds else {}


def _proxy_mark(job: RouterJob) -> str:
    return files.fingerprint(proxy) if (proxy := _proxy(job)) else ""


def _service_drift(job: RouterJob) -> list[str]:
    drift = files.differing(job.remembered["files"]) + services.manager(job.layout).problems(NAME)
    if not software.installed(job.layout, job.params["code"]):
        drift.append(f"the router's files in {software.folder(job.layout)} are missing or damaged")
    if job.remembered.get("proxy", "") != _proxy_mark(job):
        drift.append("the router runs with another mirror.proxy")
    return drift


def _drift(job: RouterJob, asks_clouds: bool) -> list[str]:
    layout = job.layout
    drift = _service_drift(job) + liveness.problems(services.manager(layout))
    drift += files.differing({str(table.path(layout)): job.remembered["table"]})
    if _needs_ssh(job.params) and not shutil.which("ssh"):
        drift.append("OpenSSH's client, which the router needs, is not installed")
    if not drift and not running.await_table(layout, job.params["port"], 5):
        drift.append("the router does not answer")
    installed = software.installed(layout, job.params["code"]) if asks_clouds else None
    unused = (job.previous_result or RouterResult()).get("lacking", {})
    return drift + credentials.drift(layout, installed, job.params, unused)


def check(job: RouterJob) -> list[str]:
    return _drift(job, asks_clouds=True)


def status(job: RouterJob) -> list[str]:
    """Asks no cloud, since `status --watch` calls it every few seconds."""
    return _drift(job, asks_clouds=False)


def warnings(job: RouterJob) -> list[str]:
    """Leaves out the nodes that the router parks and wakes, of which it tells by itself."""
    pools = job.params.get("pools", ())
    scaled = {member["node"] for pool in pools if pool["scale"] for member in pool["members"]}
    return [
        f"the router gets no answer from {seen['node']}/{seen['engine']}: {seen['reason']}"
        for replica, seen in running.replicas(job.layout, job.params["port"])
        if seen["state"] == "down" and not replica.get("leaving") and seen["node"] not in scaled
    ]


def _service(job: RouterJob, installed: Software, port: int) -> services.Service:
    home = accounts.home(job.layout, accounts.ROUTER)
    arguments = [str(table.path(job.layout)), str(port), str(home)]
    # ssh starts a jump through the user's shell, and this user has none.
    env = {"PYTHONPATH": str(installed.archive), "SHELL": "/bin/sh", **_proxy(job)}
    if job.layout.kind == "systemd":  # its own, which goes with it and its copies of the key
        env["TMPDIR"] = "/tmp"
    return services.Service(
        NAME,
        [str(installed.python), "-P", "-m", "gpunode.router", *arguments],
        env,
        folder=home,
        user=accounts.ROUTER,
        logs_secrets=True,
        is_hardened=True,
        finishing_seconds=_FINISHING_SECONDS,
    )


def _start(job: RouterJob, installed: Software, port: int) -> None:
    """Makes the router run as described, with the table that is in place."""
    layout, manager = job.layout, services.manager(job.layout)
    log_start = manager.log(NAME, None, 1)[1]
    if not manager.converge(job, _service(job, installed, port)):
        if running.await_table(layout, port, _RELOAD_SECONDS):
            return
        manager.restart(job, NAME)
    processes.wait_until(lambda: manager.pid(NAME), 5)
    pid = manager.pid(NAME)
    processes.wait_until(
        lambda: running.has_table(layout, port) or manager.has_died(NAME, pid), _START_SECONDS
    )
    if not running.has_table(layout, port):
        lines = manager.log(NAME, log_start, TAIL_LINES)[0]
        reason = lines[-1].removeprefix("error: ") if lines else "see gpunode logs"
        raise StepError(f"the router did not start: {reason}", lines)


def _runs_as_wanted(job: RouterJob) -> bool:
    before, params = job.previous_params, job.params
    is_same = before and (before["code"], before["port"]) == (params["code"], params["port"])
    return bool(is_same) and not _service_drift(job)


def _switch(job: RouterJob, installed: Software, is_live: bool, keys: credentials.Keys) -> None:
    layout, before, port = job.layout, job.previous_params, job.params["port"]
    # The base step has already taken revoked keys out of it.
    is_intact = files.checksum_if_present(table.path(layout)) == job.remembered.get("table")
    previous = table.read(layout) if is_intact else None
    answering = running.answering(layout, before["port"]) if before and previous else []
    table.write(layout, table.build(job.params, job.secrets, answering, keys))
    try:
        if not (is_live and running.await_table(layout, port, _RELOAD_SECONDS)):
            _start(job, installed, port)
    except StepError as error:
        if before and (former := software.installed(layout, before["code"])):
            job.note("going back to the previous router")
            if previous:
                table.write(layout, previous)
            with contextlib.suppress(StepError):
                _start(job, former, before["port"])
                error = StepError(f"{error}. The previous router is serving again.", error.log)
        elif not before:  # the state will not know this step, so nothing else would end it
            services.manager(layout).remove(job, NAME)
        raise error from None


def apply(job: RouterJob) -> RouterResult:
    layout, params, manager = job.layout, job.params, services.manager(job.layout)
    before, port, is_live = job.previous_params, params["port"], _runs_as_wanted(job)
    installed = software.installed(layout, params["code"]) if is_live else None
    installed = installed or software.install(job, params["code"])
    if _needs_ssh(params):
        software.ensure_ssh(job)
    is_ours = manager.pid(NAME) and (not before or before["port"] == port)
    if not is_ours and machine.is_taken(port):
        raise StepError(f"another program has the router's port {port}; end that program")
    accounts.ensure_with_home(job, accounts.ROUTER)
    manager.prepare(job)
    chosen = credentials.choose(layout, installed, params, job.secrets.get("cloud_keys", {}))
    with job.exclusively(NAME):
        _switch(job, installed, is_live, chosen.working)
        credentials.save(layout, params, chosen.kept)
        job.memory = {
            "table": files.checksum(table.path(layout)),
            "files": files.checksums([manager.script(NAME), manager.definition(NAME)]),
            "proxy": _proxy_mark(job),
        }
    liveness.watch(job, NAME, Probe(port, "/healthz"))
    return chosen.result


def _finish(job: RouterJob) -> None:
    entrances.follow(job)
    if installed := software.installed(job.layout, job.params["code"]):
        software.drop_all_but(job.layout, installed)
    reachability.warn(job, job.params["port"])


def remove(job: RouterJob) -> None:
    """Keeps the usage, the intervals and their owner, which go only with the node."""
    services.manager(job.layout).remove(job, NAME)
    liveness.remove_if_unused(job)
    entrances.follow(job)
    files.remove(software.folder(job.layout))
    for path in files.children(accounts.home(job.layout, accounts.ROUTER)):
        if not path.name.startswith((USAGE_FILE, interval_store.FILE)):
            files.remove(path)


CODE = StepCode(check, apply, remove, status=status, warnings=warnings, after_saving=_finish)
