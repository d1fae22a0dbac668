"""Starts supervisord at boot: from a container's start script, and from cron where there is one."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from pathlib import Path

from gpunode.node import files
from gpunode.node.job import Job
from gpunode.node.layout import Layout

ONSTART = Path("/root/onstart.sh")
_SHEBANG = "#!/bin/sh"
_TAG = "# gpunode"


def _command(script: Path) -> str:
    return f"/bin/sh {shlex.quote(str(script))} >/dev/null 2>&1 {_TAG}"


def _cron_line(script: Path) -> str:
    return "@reboot " + _command(script).replace("%", r"\%")


def _crontab() -> list[str] | None:
    """The user's entries, or None where cron is absent or its table cannot be read."""
    if not shutil.which("crontab"):
        return None
    done = subprocess.run(["crontab", "-l"], capture_output=True, text=True, check=False)
    # Any other failure must not pass for an empty table, which we would then overwrite.
    return done.stdout.splitlines() if not done.returncode or "no crontab" in done.stderr else None


def _set_crontab(job: Job, lines: list[str]) -> None:
    command = ["crontab", "-" if lines else "-r"]
    text = "".join(f"{line}\n" for line in lines)
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        job.warn(f"the crontab could not be changed: {done.stderr.strip()}")


def _onstart() -> list[str]:
    return ONSTART.read_text().splitlines() if ONSTART.exists() else []


def _set_onstart(lines: list[str]) -> None:
    mode = ONSTART.stat().st_mode & 0o777 if ONSTART.exists() else 0o755
    files.write(ONSTART, "".join(f"{line}\n" for line in lines), mode)


def add(job: Job, script: Path) -> None:
    if not job.context["start_at_boot"]:
        return
    if is_missing(job.layout, script):
        # At the top: the owner's own commands may never return.
        lines = _onstart() or [_SHEBANG]
        lines.insert(1 if lines[0].startswith("#!") else 0, _command(script))
        _set_onstart(lines)
    entries = _crontab()
    if entries is not None and _cron_line(script) not in entries:
        _set_crontab(job, [*entries, _cron_line(script)])


def is_missing(layout: Layout, script: Path) -> bool:
    return layout.kind == "container" and _command(script) not in _onstart()


def remove(job: Job, script: Path) -> None:
    if job.layout.kind == "container" and _command(script) in _onstart():
        others = [line for line in _onstart() if line != _command(script)]
        if others == [_SHEBANG]:
            ONSTART.unlink()
        else:
            _set_onstart(others)
    entries = _crontab() or []
    if _cron_line(script) in entries:
        _set_crontab(job, [line for line in entries if line != _cron_line(script)])
