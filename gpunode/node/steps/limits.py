"""Starts the watchdog, and tries the key that was delivered for it."""

from __future__ import annotations

import functools
import time

from gpunode.common import files
from gpunode.common.node_key import Key
from gpunode.common.params.limits import (
    Enforcer,
    LimitsContext,
    LimitsMemory,
    LimitsParams,
    LimitsResult,
    counts_use,
)
from gpunode.common.params.step import Secrets
from gpunode.common.scaling.spending import FREE
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job
from gpunode.node.limits import connections, self_stop, service, use, watchdog
from gpunode.node.limits.clock import Settings
from gpunode.node.limits.folder import Folder
from gpunode.node.serving import live_config
from gpunode.node.system import locks, packages, processes

LimitsJob = Job[LimitsParams, LimitsContext, Secrets, LimitsMemory]


_PATIENCE, _PAUSE = 30, 2


def check(job: LimitsJob) -> list[str]:
    folder = Folder(job.layout)
    if folder.new_key.exists():
        return ["a new key is not in use yet"]
    for name, digest in job.remembered["files"].items():
        if files.checksum_if_present(folder.path / name) != digest:
            return [f"{folder.path / name} is missing or was changed"]
    if counts_use(job.params) and use.is_unseen(job.layout):
        return ["a proxy does not count use"]
    try:
        if key := self_stop.read_key(folder.key):
            self_stop.call(key, "probe")
    except self_stop.KeyRefused as error:
        return [f"the node's key no longer works: {error}"]
    except StepError:
        pass  # another run would not bring the cloud back
    return service.problems(folder)


def _start(job: LimitsJob, folder: Folder, enforced_by: Enforcer) -> None:
    uuid, life = watchdog.machine_uuid(), job.context["life"]
    settings: Settings = {
        **job.params,
        "enforced_by": enforced_by,
        "layout": job.layout.to_json(),
        "life": life,
        "uuid": uuid if uuid in life else "",
        "prices": job.context.get("prices") or folder.read_settings().get("prices", FREE),
        "assumed": job.context.get("assumed", []),
    }
    folder.intervals(job.context.get("intervals", []))
    files.write_json(folder.settings, settings)
    service.restart(job, folder)
    before = files.stamp(folder.clock)
    if not processes.wait_until(lambda: files.stamp(folder.clock) != before, 60):
        raise StepError(f"the watchdog does not count; run sh {folder.script} to see why")


def _set_counting(job: LimitsJob, is_wanted: bool) -> None:
    """Makes the running proxies count use or not, since they go on serving if this `up` fails."""
    live_config.edit_proxies(job, functools.partial(use.set_counting, is_wanted))


def _obstacle(job: LimitsJob, key: Key) -> StepError | None:
    """Returns why the node cannot use this key. It retries, since a new network may be slow."""
    packages.ensure_authorities(job)
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            self_stop.call(key, "probe")
        except StepError as error:
            if isinstance(error, (self_stop.KeyRefused, Stopped)) or time.monotonic() > deadline:
                return error
            job.progress(f"trying again: {error}")
            time.sleep(_PAUSE)
        else:
            return None


def apply(job: LimitsJob) -> LimitsResult:
    """Starts the watchdog. The result has a `reason` if the node cannot enforce these limits."""
    if not connections.TABLE.exists():
        raise StepError("limits need Linux; remove them")
    folder, wanted = Folder(job.layout), job.params["enforced_by"]
    key = self_stop.read_key(folder.new_key if folder.new_key.exists() else folder.key)
    # A watchdog that may work is given up only for one that does. A first one must not wait.
    is_guarded = bool(job.record and self_stop.read_key(folder.key)) and locks.is_held(folder.lock)
    if key and is_guarded and (obstacle := _obstacle(job, key)):
        folder.new_key.unlink(missing_ok=True)
        job.memory = job.remembered
        return {"enforced_by": "node", "reason": str(obstacle), "is_unchanged": True}
    if folder.new_key.exists():
        folder.new_key.replace(folder.key)
    result: LimitsResult = {
        "enforced_by": wanted if key or not job.params["is_rented"] else "watch"
    }
    _start(job, folder, result["enforced_by"])
    _set_counting(job, counts_use(job.params))
    if key and not is_guarded and (obstacle := _obstacle(job, key)):
        result["reason"] = str(obstacle)
        if isinstance(obstacle, self_stop.KeyRefused):  # any other may pass, so the key stays
            files.write_json(folder.key, {})
            _start(job, folder, "watch")
            result["enforced_by"] = "watch"
    watched = (folder.code, folder.script, folder.settings, folder.key)
    job.memory["files"] = {path.name: files.checksum_if_present(path) for path in watched}
    return result


def remove(job: LimitsJob) -> None:
    service.remove(job, folder := Folder(job.layout))
    folder.intervals(folder.read_clock().get("unsaved", []))  # for a budget that comes back
    files.remove(folder.path)
    _set_counting(job, False)


# A machine bills until its watchdog runs, so this step waits for nothing.
CODE = StepCode(check, apply, remove, waits_for_packages=False)
