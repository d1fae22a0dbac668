"""Mounts the data volume where the models go. It is formatted only when it is blank."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpunode.node import Json, files, processes
from gpunode.node.errors import StepError
from gpunode.node.job import Job, output_of

INTERRUPTIBLE = False
_FSTAB = Path("/etc/fstab")
_OPTIONS = "defaults,nofail,x-gpunode"  # the last one marks our line
_NOTHING_FOUND = 2
_APPEAR_SECONDS = 120


def _folder(job: Job) -> Path:
    return job.layout.models(job.params.get("models_dir"))


def _is_mounted(device: str, folder: Path) -> bool:
    paths_exist = os.path.exists(device) and folder.is_dir()
    return paths_exist and folder.stat().st_dev == os.stat(device).st_rdev


def _probe(device: str) -> dict[str, str] | None:
    """None if the disk has no signature. lsblk would say the same of any disk without udev."""
    status, lines = output_of("blkid", "-p", "-o", "export", device)
    if status == _NOTHING_FOUND and not lines:
        return None
    if status:
        raise StepError(f"blkid cannot tell what {device} holds; look at it by hand", lines)
    return dict(line.split("=", 1) for line in lines if "=" in line)


def _file_system(job: Job, device: str) -> dict[str, str]:
    if _probe(device) is None:
        with open(device, "rb") as disk:
            is_blank = not any(disk.read(files.BLOCK))
        if is_blank:
            job.note(f"formatting {device}")
            job.run(["mkfs.ext4", "-q", "-m", "0", device], f"could not format {device}")
    found = _probe(device) or {}
    if found.get("USAGE") != "filesystem" or "UUID" not in found:
        raise StepError(
            f"{device} holds data but no file system, so it is left as it is; "
            "give the volume another name"
        )
    return found


def _set_line(line: str | None) -> None:
    others = [kept for kept in _FSTAB.read_text().splitlines() if _OPTIONS not in kept]
    files.write(_FSTAB, "".join(f"{text}\n" for text in (*others, *filter(None, [line]))))


def check(job: Job) -> list[str]:
    if not _is_mounted(job.params["device"], _folder(job)):
        return [f"the volume is not mounted at {_folder(job)}"]
    if job.remembered["line"] not in _FSTAB.read_text().splitlines():
        return [f"the volume is not in {_FSTAB}"]
    return []


def apply(job: Job) -> Json:
    device, folder = job.params["device"], _folder(job)
    job.progress(f"waiting for {device}")
    if not processes.wait_until(lambda: os.path.exists(device), _APPEAR_SECONDS):
        raise StepError(f"{device} did not appear; check the volume in the cloud's console")
    found = _file_system(job, device)
    if not _is_mounted(device, folder):
        if files.children(folder):
            raise StepError(
                f"the volume would hide what is in {folder}; move that, or set models_dir"
            )
        folder.mkdir(parents=True, exist_ok=True)
        job.run(["mount", device, folder], f"could not mount {device}")
    place = re.sub(r"[\s\\#]", lambda char: f"\\{ord(char[0]):03o}", str(folder), flags=re.ASCII)
    job.memory["line"] = f"UUID={found['UUID']} {place} {found['TYPE']} {_OPTIONS} 0 2"
    _set_line(job.memory["line"])
    return {}


def remove(job: Job) -> None:
    _set_line(None)
    if _is_mounted(job.params["device"], _folder(job)):
        job.run(["umount", "--lazy", _folder(job)], "could not unmount the volume")
