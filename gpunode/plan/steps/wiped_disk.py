"""Refuses what a stop would wipe, on machines of which only one folder lasts."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from gpunode.plan.drafts import Draft
from gpunode.spec.loading.problems import KeyPath, Problems
from gpunode.spec.providers.rented import RentedMachine
from gpunode.spec.stack import Group
from gpunode.spec.steps import Step
from gpunode.state.parking import Parking

_HOME = "/root"  # gpunode keeps it, like its own folder


class _Write(NamedTuple):
    key: KeyPath
    what: str
    fix: str
    needs_up: bool  # whether only an `up` can do it again


def _is_within(path: str, folder: str) -> bool:
    return f"{posixpath.normpath(f'/./{path}')}/".startswith(f"{folder}/")


def _lasts(written: str, folder: str) -> bool:
    """Takes a path that is absolute, or relative to the home folder."""
    path = posixpath.join(_HOME, written.removeprefix("~/").removeprefix("~"))
    return _is_within(path, _HOME) or _is_within(path, folder)


def is_wiped(step: Step, group: Group) -> bool:
    """Says whether a stop undoes the step's work."""
    if not (isinstance(group.machine, RentedMachine) and (folder := group.machine.LASTING_FOLDER)):
        return False
    return step.sudo or bool(step.upload and not _lasts(step.upload.to, folder))


def _writes(group: Group, folder: str) -> Iterator[_Write]:
    for name, step in group.steps.items():
        if step.upload and not _lasts(step.upload.to, folder):
            fix = f"write a path in the home folder or in {folder}"
            yield _Write(["steps", name, "upload", "to"], f"is outside {folder}", fix, True)
        elif step.sudo:
            fix = f"remove it and write only to the home folder or {folder}"
            what = "is for changing the system"
            yield _Write(["steps", name, "sudo"], what, fix, bool(step.secrets))
    for name, agent in group.agents.items():
        if agent.sudo:
            yield _Write(["agents", name, "sudo"], "is for changing the system", "remove it", False)
        for path in agent.files:
            if path.startswith("/") and not _lasts(path, folder):
                fix = "write a path relative to the agent's folder"
                yield _Write(["agents", name, "files", path], f"is outside {folder}", fix, True)


def checked(draft: Draft, parking: Parking, problems: Problems) -> Parking:
    """Returns the parking with its loss, for which `park` asks and `resume` runs an `up`."""
    group, machine = draft.group, draft.group.machine
    if not (isinstance(machine, RentedMachine) and (folder := machine.LASTING_FOLDER)):
        return parking
    wipe = f"a stop on {machine.TITLE} wipes the machine's own disk"
    is_refused = parking.is_planned and not machine.disposable
    for write in (writes := list(_writes(group, folder))):
        key = [*draft.path, *write.key]
        if is_refused:
            leave = "or set disposable: true in machine, which does it again after each stop"
            problems.add(key, f"{write.what}, and {wipe}; {write.fix}, {leave}")
        elif write.needs_up and group.scale:
            text = f"{wipe}, so a node that a request wakes lacks this until the next pulumi up"
            problems.warn(key, f"{text}; {write.fix}")
    is_outside = group.models_dir and not _is_within(group.models_dir, folder)
    # A request must find the models there, and a volume cannot be mounted anywhere else.
    if is_outside and (is_refused or group.scale or group.volume):
        text = f"is outside {folder}, and {wipe}; remove it, or write a folder in {folder}"
        problems.add([*draft.path, "models_dir"], text)
    # The node itself runs the other steps again, but may thereby lose what they have gathered.
    lost = [write.key[1] for write in writes if write.needs_up or not machine.disposable]
    names = ["the models"] * bool(is_outside) + [f"the work of {name}" for name in lost]
    loss = f"parking wipes {', '.join(dict.fromkeys(names))}" if names else parking.loss
    return parking.model_copy(update={"loss": loss})
