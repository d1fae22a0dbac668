"""What the start script runs from our code on the mount.

A machine keeps its script for life, so these names must stay.
"""

from __future__ import annotations

import contextlib
import secrets
import sys
import threading
import time
from pathlib import Path

from gpunode.common import files
from gpunode.common.step_errors import StepError
from gpunode.node.job import runs, spawner
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import keeping, mount
from gpunode.node.layout import Layout
from gpunode.node.rpc import own_code, phase
from gpunode.node.steps import custom

_PAUSE = 5
_REST = 10  # it rests so many times as long as a save took


def _restore(found: mount.Mount, layout: Layout) -> None:
    for text in keeping.restore(found, layout):
        print(f"gpunode: {text}", flush=True)


def _keep_saving(part: keeping.Part, layout: Layout) -> None:
    while True:
        began = time.monotonic()
        with contextlib.suppress(StepError):  # `gpunode status` shows it
            keeping.note_accounts(layout)
            keeping.save_part(part)
        time.sleep(min(_PAUSE + _REST * (time.monotonic() - began), 60))


def _keep(found: mount.Mount, layout: Layout) -> None:
    """Saves what changes between steps, until an `up` brings other code."""
    code, parts = files.stamp(mount.CODE), [keeping.system_part(found, layout)]
    threads = [
        threading.Thread(target=_keep_saving, args=(part, layout), daemon=True)
        for part in (*parts, *keeping.home_parts(found))
    ]
    for thread in threads:
        thread.start()
    while files.stamp(mount.CODE) == code and all(thread.is_alive() for thread in threads):
        time.sleep(_PAUSE)


def _save(found: mount.Mount, layout: Layout) -> None:
    keeping.save(layout)


def _repeat_steps(found: mount.Mount, layout: Layout) -> None:
    """Runs the user's scripts again whose work was wiped. Only an `up` has secrets and uploads."""
    own_code.archive = Path(sys.path[0]).read_bytes()
    spawner.split_off()
    for stored in StepFiles.all(layout):
        if stored.last_success().get("kind") != "custom":
            continue
        job: custom.CustomJob = stored.job(request := stored.recorded_request())
        if custom.can_repeat_alone(job):
            while job.context["follows_an_engine"] and phase.is_loading(layout):
                time.sleep(1)
            folder = runs.start_or_join(stored, request, "apply", secrets.token_hex(8), _ignore)
            runs.follow(stored, folder, 0, _ignore)


def _ignore(event: object) -> None:
    return


def main() -> None:
    commands = {"restore": _restore, "keep": _keep, "save": _save, "repeat-steps": _repeat_steps}
    found = mount.find()
    assert found
    commands[sys.argv[1]](found, Layout.choose(privileged=True))
