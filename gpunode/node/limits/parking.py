"""Parks an owned host by stopping its services, and readies any node after a resume."""

from __future__ import annotations

from pathlib import Path

from gpunode.common import files
from gpunode.common.params.step import StepRequest
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.job.context import Job, output_of
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import gate


def is_parked(layout: Layout) -> bool:
    return layout.parked_file.exists()


def resume_mark(layout: Layout, step: str) -> Path:
    """Returns the file that exists from a resume until the step has tested its work again."""
    return layout.steps / step / "resumed"


def _start_at_boot(manager: services.Manager, name: str, is_wanted: bool) -> None:
    if manager.layout.kind == "systemd":  # `reconfigure` does it for supervisor
        verb = "enable" if is_wanted else "disable"
        output_of("systemctl", verb, "-q", manager.definition(name).name)


def park(layout: Layout) -> None:
    manager = services.manager(layout)
    files.write_json(layout.parked_file, {})
    for name in manager.names():
        _start_at_boot(manager, name, False)
        manager.pause(name)
    manager.reconfigure()


def resume(layout: Layout, planned: list[str]) -> list[StepRequest]:
    """Starts the services. Returns the steps that have left the stack file, the last first."""
    steps = StepFiles.all(layout)
    left = [s.recorded_request() for s in reversed(steps) if s.read() and s.name not in planned]
    for stored in steps:
        resume_mark(layout, stored.name).touch()
    for marker in gate.markers(layout):  # it was drained for its parking
        marker.unlink(missing_ok=True)
    if is_parked(layout):
        manager = services.manager(layout)
        job: Job = Job(layout, "resume", {}, {}, {}, {})
        layout.parked_file.unlink()
        manager.reconfigure()
        for name in manager.names():
            _start_at_boot(manager, name, True)
            try:
                manager.restart(job, name)
            except StepError:
                continue  # its own step mends it, or says why it cannot
    return left
