"""Long-running programs: under systemd where we may use it, else under supervisor."""

from __future__ import annotations

from gpunode.node.layout import Layout
from gpunode.node.services.base import Manager, Service

__all__ = ["Manager", "Service", "manager"]


def manager(layout: Layout) -> Manager:
    if layout.kind == "systemd":
        from gpunode.node.services.systemd import Systemd

        return Systemd(layout)
    from gpunode.node.services.supervisor import Supervisor

    return Supervisor(layout)
