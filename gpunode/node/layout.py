"""Where things live on a node. These paths are stored data: later releases must find them."""

from __future__ import annotations

import os
import pwd
import socket
from dataclasses import dataclass
from pathlib import Path

from gpunode.common.host import ENGINE_USER, LayoutKind, LayoutRecord
from gpunode.node.lasting import mount


@dataclass(frozen=True)
class Layout:
    kind: LayoutKind
    root: Path  # all that `destroy` removes
    default_models: Path

    @classmethod
    def choose(cls, privileged: bool) -> Layout:
        if privileged:
            has_systemd = Path("/run/systemd/system").is_dir()
            kind: LayoutKind = "systemd" if has_systemd else "container"
            data = lasting.path if (lasting := mount.find()) else Path("/var/lib/gpunode")
            return cls(kind, Path("/opt/gpunode"), data / "models")
        # The machines of a cluster often share their home folders.
        folder = Path.home() / ".gpunode"
        return cls("user", folder / f"on-{socket.gethostname()}", folder / "models")

    @classmethod
    def from_json(cls, data: LayoutRecord) -> Layout:
        return cls(data["kind"], Path(data["root"]), Path(data["models"]))

    def to_json(self) -> LayoutRecord:
        return {"kind": self.kind, "root": str(self.root), "models": str(self.default_models)}

    @property
    def privileged(self) -> bool:
        return self.kind != "user"

    @property
    def state(self) -> Path:
        return self.root / "state"

    @property
    def owner_file(self) -> Path:
        return self.state / "owner.json"

    @property
    def parked_file(self) -> Path:
        return self.state / "parked.json"

    @property
    def held_file(self) -> Path:
        return self.state / "held.json"

    @property
    def steps(self) -> Path:
        return self.state / "steps"

    @property
    def inbox(self) -> Path:
        return self.state / "inbox"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def tools(self) -> Path:
        return self.root / "tools"

    @property
    def engines(self) -> Path:
        return self.root / "engines"

    @property
    def services(self) -> Path:
        return self.root / "services"

    @property
    def engine_home(self) -> Path:
        return self.root / "home"

    def models(self, configured: str | None) -> Path:
        return Path(configured).expanduser() if configured else self.default_models

    def engine_account(self) -> pwd.struct_passwd | None:
        """Returns the account that services run as, or None if that is the current one."""
        return pwd.getpwnam(ENGINE_USER) if self.privileged else None


def login_account() -> pwd.struct_passwd:
    """Returns the account that logged in, also when this process runs under sudo."""
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        return pwd.getpwuid(int(os.environ["SUDO_UID"]))
    return pwd.getpwuid(os.geteuid())
