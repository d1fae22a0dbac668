"""Keeps the watchdog running.

It is no service of `gpunode.node.services`: it must start before anything is downloaded, as
supervisor would be, and go on while all others are stopped.
"""

from __future__ import annotations

import shlex
import sys

from gpunode.common import files
from gpunode.node import services
from gpunode.node.job.context import Job
from gpunode.node.limits.folder import Folder
from gpunode.node.services import boot
from gpunode.node.services.systemd import Systemd, quote_path
from gpunode.node.system import locks, processes, reach

_NAME = "limits"
_MAIN = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from gpunode.node.limits.watchdog import main; main()"
)


def _script(job: Job, folder: Folder) -> str:
    # The same way out as that on which the step tries the key.
    proxy = reach.proxy_variables(job.context.get("mirror", {}))
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in proxy.items())
    command = shlex.join(
        [sys.executable, "-I", "-c", _MAIN, str(folder.code), str(folder.settings)]
    )
    if folder.layout.kind == "systemd":
        return f"{exports}exec {command}\n"
    return f"""\
{exports}cd {shlex.quote(str(folder.path))} || exit
export {processes.MARK}={shlex.quote(processes.mark(folder.layout, _NAME))}
trap '' HUP
sh -c 'until "$@"; do sleep 2; done' sh {command} </dev/null >>{folder.log.name} 2>&1 &
"""


def _unit(folder: Folder) -> str:
    return f"""\
# Written by gpunode. `pulumi up` undoes changes.
[Unit]
Description=gpunode {_NAME}
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh {quote_path(folder.script)}
SyslogIdentifier=gpunode-{_NAME}
Restart=on-failure
RestartSec=2
OOMScoreAdjust=-900

[Install]
WantedBy=multi-user.target
"""


def restart(job: Job, folder: Folder) -> None:
    files.write(folder.script, _script(job, folder))
    if isinstance(manager := services.manager(job.layout), Systemd):
        unit = manager.definition(_NAME)
        if files.write(unit, _unit(folder)) or manager.problems(_NAME):
            job.run(["systemctl", "enable", "-q", unit.name], "systemd refused the unit")
        manager.restart(job, _NAME)
        return
    with job.exclusively("supervisor"):  # which edits the same files
        boot.add(job, folder.script)
    processes.kill_marked(job.layout, _NAME)
    job.run(["/bin/sh", folder.script], "the watchdog did not start")


def problems(folder: Folder) -> list[str]:
    if not locks.is_held(folder.lock):
        return ["the watchdog is not running"]
    if isinstance(manager := services.manager(folder.layout), Systemd):
        return manager.problems(_NAME)
    is_missing = boot.is_missing(folder.layout, folder.script)
    return ["the watchdog would not start at boot"] if is_missing else []


def remove(job: Job, folder: Folder) -> None:
    if isinstance(manager := services.manager(job.layout), Systemd):
        manager.unregister(job, _NAME)
    else:
        with job.exclusively("supervisor"):
            boot.remove(job, folder.script)
        processes.kill_marked(job.layout, _NAME)
