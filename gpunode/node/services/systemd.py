"""Services as systemd units."""

from __future__ import annotations

import re
from pathlib import Path

from gpunode.common import files
from gpunode.node.job.context import Job, output_of
from gpunode.node.services.base import STOP_SECONDS, Manager, Service

_CURSOR = "-- cursor: "
# CUDA would load its module and make its devices through a setuid program, which NoNewPrivileges
# stops. The plus sign runs this as root, and the minus sign lets it fail.
_PREPARE_GPU = (
    "ExecStartPre=-+/bin/sh -c 'exec >/dev/null 2>&1; modprobe nvidia-uvm; "
    "nvidia-modprobe -u -c 0; timeout 60 nvidia-smi -L'\n"
)
_HARDENED = """\
CapabilityBoundingSet=
KeyringMode=private
LimitCORE=0
LimitNOFILE=524288
LockPersonality=yes
MemoryDenyWriteExecute=yes
PrivateDevices=yes
PrivateTmp=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHome=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
RemoveIPC=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service
UMask=0077
"""


def quote_path(path: Path) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", str(path)).replace("%", "%%") + '"'


def _unit(name: str) -> str:
    return f"gpunode-{name}.service"


class Systemd(Manager):
    def prepare(self, job: Job) -> None:
        pass

    def definition(self, name: str) -> Path:
        return Path("/etc/systemd/system", _unit(name))

    def _text(self, service: Service) -> str:
        shared = None if service.is_hardened else self.layout.engine_home
        folders = " ".join(quote_path(path) for path in (shared, service.folder) if path)
        user, docker, more = service.user, "", ""
        if service.container:
            user, docker = "root", " docker.service"
            more = f"ExecStopPost=-docker rm --force {service.container}\n"
        elif service.uses_gpu:
            more = _PREPARE_GPU
        more += "PrivateTmp=yes\n" * service.needs_tmp
        more += "LimitMEMLOCK=infinity\n" * service.locks_memory
        more += "AmbientCapabilities=CAP_NET_BIND_SERVICE\n" * service.binds_low_ports
        more += "KillMode=mixed\n" * bool(service.finishing_seconds)
        if service.is_hardened:
            hidden = (self.layout.engine_home, self.layout.state)
            more += f"{_HARDENED}InaccessiblePaths={' '.join(map(quote_path, hidden))}\n"
        confined = f"NoNewPrivileges=yes\nProtectSystem=strict\nReadWritePaths={folders}\n"
        more = more if service.user == "root" else confined + more
        return f"""\
# Written by gpunode. `pulumi up` undoes changes.
[Unit]
Description=gpunode {service.name}
After=network.target{docker}
RequiresMountsFor={folders}
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart=/bin/sh {quote_path(self.script(service.name))}
SyslogIdentifier=gpunode-{service.name}
Restart=always
RestartSec=2
TimeoutStopSec={service.finishing_seconds or 15}
{more}
[Install]
WantedBy=multi-user.target
"""

    def _show(self, name: str) -> dict[str, str]:
        wanted = "MainPID,UnitFileState,NeedDaemonReload"
        lines = output_of("systemctl", "show", "-p", wanted, _unit(name)).tail
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def register(self, job: Job, service: Service) -> bool:
        changed = files.write(self.definition(service.name), self._text(service))
        shown = self._show(service.name)
        # Only when needed: a reload can take the GPU from running Docker containers.
        if shown.get("UnitFileState") != "enabled":
            job.run(["systemctl", "enable", "-q", _unit(service.name)], "systemd refused the unit")
        elif changed or shown.get("NeedDaemonReload") == "yes":
            job.run(["systemctl", "daemon-reload"], "systemd could not reload")
        return changed

    def pause(self, name: str) -> None:
        output_of("systemctl", "stop", _unit(name), timeout=STOP_SECONDS)

    def unregister(self, job: Job, name: str) -> None:
        self.pause(name)
        Path("/etc/systemd/system/multi-user.target.wants", _unit(name)).unlink(missing_ok=True)
        self.definition(name).unlink(missing_ok=True)
        job.run(["systemctl", "daemon-reload"], "systemd could not reload")
        output_of("systemctl", "reset-failed", _unit(name))

    def restart(self, job: Job, name: str) -> None:
        # A unit that is stopped between two tries would keep its count of restarts.
        output_of("systemctl", "reset-failed", _unit(name))
        job.run(["systemctl", "restart", _unit(name)], f"systemd could not start {_unit(name)}")

    def start_all(self, job: Job) -> None:
        if units := [_unit(name) for name in self.names() if self.definition(name).exists()]:
            # In one call, since each reloads systemd.
            job.run(["systemctl", "enable", "-q", *units], "systemd refused the units")
            job.run(["systemctl", "start", "--no-block", *units], "systemd could not start them")

    def pid(self, name: str) -> int | None:
        return int(self._show(name).get("MainPID", 0)) or None

    def problems(self, name: str) -> list[str]:
        shown = self._show(name)
        if shown.get("MainPID", "0") == "0":
            return [f"{_unit(name)} is not running"]
        if shown.get("UnitFileState") != "enabled":
            return [f"{_unit(name)} is not enabled"]
        return []

    def log(self, name: str, after: str | None, limit: int) -> tuple[list[str], str | None]:
        # By identifier: journald cannot tell the unit of a process that ends at once.
        command = ["journalctl", "-q", "-o", "cat", "--show-cursor", "-t", f"gpunode-{name}"]
        lines = output_of(*command, f"--after-cursor={after}" if after else f"-n{limit}").tail
        if lines and lines[-1].startswith(_CURSOR):
            after = lines.pop().removeprefix(_CURSOR)
        return lines[-limit:], after

    def uninstall(self, job: Job) -> None:
        for path in self.definition("*").parent.glob(_unit("*")):
            if path.read_text().startswith("# Written by gpunode"):
                self.unregister(job, path.stem.removeprefix("gpunode-"))
