"""Parks an owned host by stopping its services, and readies any node after a resume."""

from __future__ import annotations

import contextlib
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.step import StepRequest
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.job.context import Job, output_of
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.serving import gate
from gpunode.node.system import locks


def is_parked(layout: Layout) -> bool:
    return layout.parked_file.exists()


def is_held(layout: Layout) -> bool:
    """Says whether `gpunode park` parked the node, which no router may undo."""
    return layout.held_file.exists()


def set_held(layout: Layout, is_wanted: bool) -> None:
    if is_wanted:
        files.write_json(layout.held_file, {})
    else:
        layout.held_file.unlink(missing_ok=True)


def woken_file(layout: Layout) -> Path:
    """Returns the file that is touched whenever a parked host's services are started again."""
    return layout.state / "woken"


def resume_mark(layout: Layout, step: str) -> Path:
    """Returns the file that exists from a resume until the step has tested its work again."""
    return layout.steps / step / "resumed"


def _start_at_boot(manager: services.Manager, name: str, is_wanted: bool) -> None:
    if manager.layout.kind == "systemd":  # `reconfigure` does it for supervisor
        verb = "enable" if is_wanted else "disable"
        output_of("systemctl", verb, "-q", manager.definition(name).name)


def _alone(layout: Layout) -> contextlib.AbstractContextManager[None]:
    """Keeps the watchdog and the operator from stopping and starting the services at once."""
    return locks.holding(layout.state / "locks" / "parking", lambda: None)


def park(layout: Layout) -> None:
    manager = services.manager(layout)
    with _alone(layout):
        files.write_json(layout.parked_file, {})
        for name in manager.names():
            _start_at_boot(manager, name, False)
            manager.pause(name)
        manager.reconfigure()


def start_services(layout: Layout) -> None:
    """Starts a parked host's services as a boot would, and so leaves no step to be run again."""
    gate.open_abandoned(layout)
    with _alone(layout):
        if not is_parked(layout):
            return
        woken_file(layout).touch()
        layout.parked_file.unlink()
        try:
            services.manager(layout).start_all(Job(layout, "resume", {}, {}, {}, {}))
        except StepError:
            files.write_json(layout.parked_file, {})  # so that the next try starts them
            raise


def wake(layout: Layout) -> None:
    """Readies any node for `gpunode resume`."""
    set_held(layout, False)
    start_services(layout)


def resume(layout: Layout, planned: list[str]) -> list[StepRequest]:
    """Starts the services. Returns the steps that have left the stack file, the last first."""
    steps = StepFiles.all(layout)
    left = [s.recorded_request() for s in reversed(steps) if s.read() and s.name not in planned]
    set_held(layout, False)
    for stored in steps:
        resume_mark(layout, stored.name).touch()
    for marker in gate.markers(layout):  # it was drained for its parking
        marker.unlink(missing_ok=True)
    if is_parked(layout):
        with _alone(layout):
            _restart_each(layout)
    return left


def _restart_each(layout: Layout) -> None:
    manager = services.manager(layout)
    job: Job = Job(layout, "resume", {}, {}, {}, {})
    woken_file(layout).touch()
    layout.parked_file.unlink(missing_ok=True)
    manager.reconfigure()
    for name in manager.names():
        _start_at_boot(manager, name, True)
        try:
            manager.restart(job, name)
        except StepError:
            continue  # its own step mends it, or says why it cannot
