"""What both service managers share.

A service's command and environment go into a shell script of their own. So users' text is quoted
in one way, here, and never meets the syntax of a unit or of supervisor.
"""

from __future__ import annotations

import abc
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.common import files
from gpunode.common.host import ENGINE_USER
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.node.system import accounts, processes

STOP_SECONDS = 180  # more than any service may take to stop


@dataclass
class Service:
    name: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None  # its working folder, and the one it may write besides its home
    settings: dict[Path, str] = field(default_factory=dict)  # files that it reads when it starts
    needs_tmp: bool = False
    locks_memory: bool = False
    container: str | None = None  # its name. The command is then Docker's, and runs as root
    user: str = ENGINE_USER  # where we have root. Any other has `folder` for its home
    binds_low_ports: bool = False
    socket: Path | None = None  # that it makes, and could not if a predecessor's were there
    logs_secrets: bool = False
    uses_gpu: bool = False
    is_hardened: bool = False  # under systemd it gets only the network and its `folder`
    # For so long after SIGTERM it may finish its work, and its children get no signal.
    finishing_seconds: int = 0
    # Last arguments that are known only at a start: each flag, with a pipeline for its value.
    measured: dict[str, list[list[str]]] = field(default_factory=dict)


def launch_script(layout: Layout, service: Service) -> str:
    home = str(layout.engine_home if service.user == ENGINE_USER else service.folder)
    mark = shlex.quote(f"{processes.MARK}={processes.mark(layout, service.name)}")
    # Docker's command must not read settings that the engines' user can write.
    env = {"HOME": "/root"} if service.container else {"HOME": home, "TMPDIR": home, **service.env}
    stale = [f"docker rm --force {service.container} >/dev/null 2>&1"] if service.container else []
    stale += [f"rm -f {shlex.quote(str(service.socket))}"] if service.socket else []
    measured = "".join(
        f' {shlex.quote(flag)} "$({" | ".join(map(shlex.join, commands))})"'
        for flag, commands in service.measured.items()
    )
    lines = [
        "# Written by gpunode. `pulumi up` undoes changes.",
        "# Children of a killed predecessor would hold on to the port and the GPU.",
        f"for pid in $(grep -lszxF -e {mark} /proc/[0-9]*/environ | cut -d/ -f3); do",
        '    kill -9 "$pid"',
        "done",
        *stale,
        f"cd {shlex.quote(str(service.folder or home))} || exit",
        f"export {mark}",
        *(f"export {name}={shlex.quote(value)}" for name, value in sorted(env.items())),
        f"exec {shlex.join(service.command)}{measured}",
    ]
    return "\n".join(lines) + "\n"


class Manager(abc.ABC):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def folder(self, name: str) -> Path:
        return self.layout.services / name

    def script(self, name: str) -> Path:
        return self.folder(name) / "start.sh"

    def names(self) -> list[str]:
        return [path.name for path in files.children(self.layout.services) if path.is_dir()]

    def write_private(self, path: Path, text: str, user: str = ENGINE_USER) -> bool:
        """Writes a file that the service can read but not change, and others cannot read."""
        if owner := accounts.owner(self.layout, user):
            return files.write(path, text, 0o640, (0, owner[1]))
        return files.write(path, text, 0o600)

    def converge(
        self, job: Job, service: Service, before_starting: Callable[[], None] = lambda: None
    ) -> bool:
        """Makes the service run as described, and says whether it had to be started for that."""
        texts = {self.script(service.name): launch_script(self.layout, service), **service.settings}
        # The mark outlives a run that is cut off between the writing and the restart.
        started = self.folder(service.name) / "started"
        wanted = files.fingerprint([*texts.values(), files.stamp(Path(service.command[0]))])
        changed = [self.write_private(path, text, service.user) for path, text in texts.items()]
        if service.logs_secrets:  # supervisor's logs are for all to read
            if owner := accounts.owner(self.layout, service.user):
                os.chown(self.folder(service.name), 0, owner[1])
            self.folder(service.name).chmod(0o750 if owner else 0o700)
        changed.append(self.register(job, service))
        if not any(changed) and self.pid(service.name) and not files.write(started, wanted):
            return False
        started.unlink(missing_ok=True)
        before_starting()
        job.note(f"starting {service.name}")
        self.restart(job, service.name)
        files.write(started, wanted)
        return True

    def has_died(self, name: str, pid: int | None) -> bool:
        return pid is None or self.pid(name) != pid

    def remove(self, job: Job, name: str) -> None:
        self.unregister(job, name)
        processes.kill_marked(self.layout, name)
        files.remove(self.folder(name))

    def reconfigure(self) -> None:
        """Takes note that the node was parked or resumed."""
        return

    @abc.abstractmethod
    def prepare(self, job: Job) -> None:
        """Installs what the manager itself needs."""

    @abc.abstractmethod
    def definition(self, name: str) -> Path:
        """Returns the manager's own file about the service."""

    @abc.abstractmethod
    def register(self, job: Job, service: Service) -> bool:
        """Registers the service, also for each boot. Says whether its definition changed."""

    @abc.abstractmethod
    def unregister(self, job: Job, name: str) -> None: ...

    @abc.abstractmethod
    def restart(self, job: Job, name: str) -> None: ...

    @abc.abstractmethod
    def start_all(self, job: Job) -> None:
        """Starts all services of a node that was parked, also at each boot, and waits for none."""

    @abc.abstractmethod
    def pause(self, name: str) -> None:
        """Stops the service until `restart`."""

    @abc.abstractmethod
    def pid(self, name: str) -> int | None: ...

    @abc.abstractmethod
    def problems(self, name: str) -> list[str]:
        """Says why the service does not run now, or would not after a reboot."""

    @abc.abstractmethod
    def log(self, name: str, after: str | None, limit: int) -> tuple[list[str], str | None]:
        """Returns the last `limit` lines since the position `after`, and where they end."""

    @abc.abstractmethod
    def uninstall(self, job: Job) -> None:
        """Takes away the manager's own traces, once no service is left."""
