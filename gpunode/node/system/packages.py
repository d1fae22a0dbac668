"""Installs and removes system packages, with apt or dnf."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import ssl
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpunode.common import files
from gpunode.common.software import dpkg
from gpunode.common.step_errors import StepError
from gpunode.node.job.context import Job
from gpunode.node.system import locks

_APT_LOCKS = ("/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock", "/var/lib/apt/lists/lock")
_DNF_NAMES = {
    "libgomp1": "libgomp",
    "g++": "gcc-c++",
    "python3-dev": "python3-devel",
    "openssh-client": "openssh-clients",
}
_APT = ["apt-get", "-q", "-y", "-o", "DPkg::Lock::Timeout=600"]
_APT_ENV = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_MODE": "l"}


def manager() -> str | None:
    return next((name for name in ("apt-get", "dnf") if shutil.which(name)), None)


def can_install(job: Job) -> bool:
    return job.layout.privileged and manager() is not None


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def wait_for_apt(job: Job) -> None:
    """Waits for apt's locks. A new machine often spends its first minutes in upgrades."""
    while held := [path for path in _APT_LOCKS if _is_locked(path)]:
        job.progress(f"waiting for apt to release {held[0]}")
        time.sleep(0.5)


def _unfinished_mark(job: Job) -> Path:
    """Returns the file that exists until a change of ours has succeeded. It is locked meanwhile."""
    return job.layout.state / "locks" / "packages-unfinished"


def _finish_interrupted(job: Job) -> None:
    wait_for_apt(job)
    job.attempt(["sh", "-c", dpkg.FINISH_INTERRUPTED], env=_APT_ENV)


@contextlib.contextmanager
def _changing_with_apt(job: Job) -> Iterator[None]:
    _finish_interrupted(job)
    mark = _unfinished_mark(job)
    with locks.holding(mark, lambda: None):
        yield
        mark.unlink()


def finish_ours(job: Job) -> None:
    """Finishes an installation of ours that was cut off.

    Otherwise a step would take a package for installed when only its program is unpacked.
    """
    mark = _unfinished_mark(job)
    if mark.exists() and not locks.is_held(mark):
        with job.exclusively("packages"):
            _finish_interrupted(job)
            files.remove(mark)


def install(job: Job, names: Sequence[str]) -> None:
    """Installs packages, given by their Debian names."""
    if not can_install(job):
        raise StepError(
            f"this host lacks {', '.join(names)}; ask its administrator to install that"
        )
    job.note(f"installing {', '.join(names)}")
    failure = f"could not install {', '.join(names)}"
    with job.exclusively("packages"):
        if manager() == "dnf":
            job.run(["dnf", "install", "-y", *(_DNF_NAMES.get(n, n) for n in names)], failure)
            return
        # That timeout does not cover the lists' lock. Old lists may do if a source is broken.
        for _ in range(3):
            wait_for_apt(job)
            if job.attempt([*_APT, "update"], env=_APT_ENV).status == 0:
                break
        with _changing_with_apt(job):
            job.run([*_APT, "install", "--no-install-recommends", *names], failure, env=_APT_ENV)


def purge(job: Job, names: Sequence[str]) -> None:
    """Removes packages with apt, even those that are on hold."""
    job.note(f"removing {', '.join(names)}")
    with job.exclusively("packages"), _changing_with_apt(job):
        job.run(["apt-mark", "unhold", *names], "could not release the packages")
        job.run([*_APT, "purge", *names], "could not remove the packages", env=_APT_ENV)


def ensure_authorities(job: Job) -> None:
    """Installs the certificate authorities if there are none, as in a bare container."""
    trusted = ssl.get_default_verify_paths()
    if not trusted.cafile and not (trusted.capath and os.listdir(trusted.capath)):
        install(job, ["ca-certificates"])
