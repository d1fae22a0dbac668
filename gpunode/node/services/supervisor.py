"""Services under a supervisord of our own, for containers and plain users."""

from __future__ import annotations

import http.client
import os
import shlex
import socket
import sys
import xmlrpc.client
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpunode.common import files
from gpunode.common.step_errors import StepError
from gpunode.node.install import tools
from gpunode.node.job.context import Job
from gpunode.node.services import boot
from gpunode.node.services.base import STOP_SECONDS, Manager, Service
from gpunode.node.system import processes, reach

_SOCKET = "supervisor.sock"
_STOP_TRIES = 5
# A socket's path may have about 100 bytes, and Linux can reach any folder by a short one.
_SHORT_PATHS = sys.platform == "linux"

# By itself, supervisord polls for a second before it starts its programs.
_MAIN = (
    "import sys; sys.path[0:0] = [sys.argv.pop(1)]; from supervisor.supervisord import *; "
    "loop = Supervisor.runforever; Supervisor.runforever = "
    "lambda self: ([group.transition() for group in self.process_groups.values()], loop(self)); "
    "main()"
)

# All paths are relative to the services folder, whose own name may hold any character.
_CONFIGURATION = f"""\
; Written by gpunode. `pulumi up` undoes changes.
[supervisord]
logfile=supervisord.log
logfile_maxbytes=1MB
logfile_backups=1
pidfile=supervisord.pid
childlogdir=.
nocleanup=true

[unix_http_server]
file={"/proc/self/cwd/" if _SHORT_PATHS else ""}{_SOCKET}
chmod=0700

[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
"""


class _Transport(xmlrpc.client.Transport):
    def __init__(self, folder: Path, seconds: float) -> None:
        super().__init__()
        self._folder, self._seconds = folder, seconds

    def make_connection(self, host: Any) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(self._seconds)
        self._connection = (host, connection)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            place = f"/proc/self/fd/{descriptor}" if _SHORT_PATHS else self._folder
            connection.sock.connect(f"{place}/{_SOCKET}")
        finally:
            os.close(descriptor)
        return connection


class Supervisor(Manager):
    @property
    def _start_script(self) -> Path:
        return self.layout.services / "start.sh"

    def _call(self, method: str, *args: object, seconds: float = 60) -> Any:
        """Calls supervisord. Returns None if it is down, or the program is unknown or stopped."""
        transport = _Transport(self.layout.services, seconds)
        with xmlrpc.client.ServerProxy("http://localhost", transport) as server:
            try:
                return getattr(server.supervisor, method)(*args)
            except (OSError, http.client.HTTPException, xmlrpc.client.Error):
                return None

    def prepare(self, job: Job) -> None:
        tools.python_package(job, tools.SUPERVISOR)

    def definition(self, name: str) -> Path:
        return self.folder(name) / "program.conf"

    def _configure(self) -> None:
        # One file, since `[include]` would put the folder's name through a glob and a format.
        names = [] if self.layout.parked_file.exists() else self.names()
        programs = [self.definition(name) for name in names]
        parts = [_CONFIGURATION, *(path.read_text() for path in programs if path.exists())]
        files.write(self.layout.services / "supervisord.conf", "\n".join(parts))

    def reconfigure(self) -> None:
        if self._start_script.exists():
            self._configure()

    def _start(self, job: Job) -> None:
        is_down = self._call("getPID") is None
        package = tools.python_package(job, tools.SUPERVISOR, in_doubt=is_down)
        command = [sys.executable, "-I", "-c", _MAIN, str(package)]
        script = f"cd {shlex.quote(str(self.layout.services))} || exit\n"
        files.write(self._start_script, f"{script}exec {shlex.join(command)} -c supervisord.conf\n")
        boot.add(job, self._start_script)
        if is_down:
            self._launch(job, reach.proxy_variables(job.context.get("mirror", {})))

    def _launch(self, job: Job, proxy_variables: Iterable[str]) -> None:
        mark = {processes.MARK: processes.mark(self.layout, "supervisord")}
        # The proxy is for downloads, and services would not have it after a reboot.
        env = dict.fromkeys(proxy_variables, "") | mark
        job.run(["/bin/sh", self._start_script], "supervisord did not start", env=env)
        if not processes.wait_until(lambda: self._call("getPID"), 30):
            raise StepError(f"supervisord did not start; see {self.layout.services}")

    def start_all(self, job: Job) -> None:
        if not self._start_script.exists():
            return
        self._configure()
        if self._call("getPID") is None:  # as on `local` after a reboot
            self._launch(job, [name for name in os.environ if name.lower().endswith("_proxy")])
            return
        self._call("reloadConfig")
        for name in self.names():
            self._call("addProcessGroup", name)
            self._call("startProcess", name, False)

    def register(self, job: Job, service: Service) -> bool:
        name = service.name
        lines = [
            f"[program:{name}]",
            f"command=/bin/sh {name}/start.sh",
            *([f"user={service.user}"] if self.layout.privileged else []),
            "autorestart=true",
            "startsecs=1",
            "startretries=1000000",  # or one bad spell would keep it down for good
            f"stopwaitsecs={wait}" if (wait := service.finishing_seconds) else "stopasgroup=true",
            "killasgroup=true",
            "redirect_stderr=true",
            f"stdout_logfile={name}/log",
            "stdout_logfile_maxbytes=10MB",
            "stdout_logfile_backups=2",
        ]
        with job.exclusively("supervisor"):
            self._configure()
            self._start(job)  # first, since a new supervisord starts every program that it knows
            changed = files.write(self.definition(name), "\n".join(lines) + "\n")
            self._configure()
        return changed

    def pause(self, name: str) -> None:
        # supervisord does not stop a program that has just died, and then starts it again.
        for _ in range(_STOP_TRIES):
            self._call("stopProcessGroup", name, seconds=STOP_SECONDS)
            if self._call("removeProcessGroup", name) or not self._call("getProcessInfo", name):
                return

    def unregister(self, job: Job, name: str) -> None:
        with job.exclusively("supervisor"):
            self.definition(name).unlink(missing_ok=True)
            self._configure()
        self.pause(name)

    def restart(self, job: Job, name: str) -> None:
        self.pause(name)
        self._call("reloadConfig")
        if not self._call("addProcessGroup", name):
            raise StepError(f"supervisord refused {name}; see {self.layout.services}")
        self._call("startProcess", name, False)

    def pid(self, name: str) -> int | None:
        return (self._call("getProcessInfo", name) or {}).get("pid") or None

    def problems(self, name: str) -> list[str]:
        if not self.pid(name):
            return [f"the service {name} is not running"]
        if not self._start_script.exists() or boot.is_missing(self.layout, self._start_script):
            return ["the services would not start at boot"]
        return []

    def log(self, name: str, after: str | None, limit: int) -> tuple[list[str], str | None]:
        return files.last_lines(self.folder(name) / "log", after, limit)

    def uninstall(self, job: Job) -> None:
        boot.remove(job, self._start_script)
        if self._call("shutdown"):
            processes.wait_until(
                lambda: not (self.layout.services / "supervisord.pid").exists(), 20
            )
