"""Mounts the data volume where the models go. It is formatted only when blank, and grown.

A volume that its cloud mounts itself comes as a folder in place of a device.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

from gpunode.common import files
from gpunode.common.params.step import Context, Nothing, Secrets
from gpunode.common.params.volume import VolumeMemory, VolumeParams
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Job, output_of
from gpunode.node.limits.ledger import Ledger
from gpunode.node.system import packages, processes

VolumeJob = Job[VolumeParams, Context, Secrets, VolumeMemory]

_FSTAB = Path("/etc/fstab")
_OPTIONS = "defaults,nofail,x-gpunode"  # the last one marks our line
_NOTHING_FOUND = 2
_APPEAR_SECONDS = 120
_UNUSED_END = 1 << 28  # ext4 leaves out a last block group that is too small


def _folder(job: VolumeJob) -> Path:
    return job.layout.models(job.params.get("models_dir"))


def _device(job: VolumeJob) -> str:
    """Returns the disk that the `device` pattern matches, or an empty string if it is not there."""
    found = [path for path in sorted(glob.glob(job.params["device"])) if "-part" not in path]
    return found[0] if found else ""


def _size(device: str) -> int:
    # A SCSI disk learns of its new size only when told to look.
    rescan = Path("/sys/class/block", Path(device).resolve().name, "device/rescan")
    with contextlib.suppress(OSError):
        rescan.write_text("1")
    with open(device, "rb") as disk:
        return disk.seek(0, os.SEEK_END)


def _ext_size(device: str) -> int:
    with open(device, "rb") as disk:
        head = disk.read(2048)[1024:]
    low, shift, high = (struct.unpack_from("<I", head, at)[0] for at in (0x4, 0x18, 0x150))
    return int((high << 32 | low) << (10 + shift))


def _grow_ext(job: VolumeJob, device: str, folder: Path) -> None:
    if _size(device) - _ext_size(device) < _UNUSED_END:
        return
    job.note(f"growing the file system on {device}")
    is_mounted = _is_mounted(device, folder)
    if is_mounted and job.attempt(["resize2fs", device]).status == 0:
        return
    with _unmounted(job, device, folder) if is_mounted else contextlib.nullcontext():
        if job.attempt(["e2fsck", "-fp", device]).status > 1:
            raise StepError(f"the file system on {device} is damaged; run e2fsck on it by hand")
        job.run(["resize2fs", device], f"could not grow the file system on {device}")


@contextlib.contextmanager
def _unmounted(job: VolumeJob, device: str, folder: Path) -> Iterator[None]:
    job.warn("this system does not grow a mounted file system, so the engines are restarted")
    manager = services.manager(job.layout)
    with contextlib.ExitStack() as undo:
        for name in filter(manager.pid, manager.names()):  # each holds a copy of the mount
            manager.pause(name)
            undo.callback(manager.restart, job, name)
        job.run(["umount", folder], f"could not unmount {folder}; end what uses it")
        undo.callback(job.run, ["mount", device, folder], f"could not mount {device}")
        yield


def _grow_xfs(job: VolumeJob, folder: Path) -> None:
    if not shutil.which("xfs_growfs"):
        packages.install(job, ["xfsprogs"])
    job.run(["xfs_growfs", folder], f"could not grow the file system at {folder}")


def _is_mounted(device: str, folder: Path) -> bool:
    paths_exist = os.path.exists(device) and folder.is_dir()
    return paths_exist and folder.stat().st_dev == os.stat(device).st_rdev


def _probe(device: str) -> dict[str, str] | None:
    """Returns what blkid finds on the disk, or None if it has no signature.

    lsblk will not do: without udev it shows no signature on any disk.
    """
    status, lines = output_of("blkid", "-p", "-o", "export", device)
    if status == _NOTHING_FOUND and not lines:
        return None
    if status:
        raise StepError(f"blkid cannot tell what {device} holds; look at it by hand", lines)
    return dict(line.split("=", 1) for line in lines if "=" in line)


def _file_system(job: VolumeJob, device: str) -> dict[str, str]:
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
    others = [kept for kept in _FSTAB.read_bytes().splitlines() if _OPTIONS.encode() not in kept]
    ours = [line.encode()] if line else []
    files.edit(_FSTAB, b"".join(text + b"\n" for text in (*others, *ours)))


def _escaped(path: str | Path) -> str:
    return re.sub(r"[\s\\#]", lambda char: f"\\{ord(char[0]):03o}", str(path), flags=re.ASCII)


def _comes_mounted(job: VolumeJob) -> bool:
    return not job.params["device"].startswith("/dev/")


def _lies_inside(job: VolumeJob) -> bool:
    """Says whether the models go to a folder of a volume that came mounted."""
    return _comes_mounted(job) and _folder(job).is_relative_to(job.params["device"])


def _is_in_place(job: VolumeJob) -> bool:
    if not _comes_mounted(job):
        return _is_mounted(_device(job), _folder(job))
    source, folder = job.params["device"], _folder(job)
    is_bound = folder.is_dir() and os.path.isdir(source) and folder.samefile(source)
    return os.path.ismount(source) and (is_bound or _lies_inside(job))


def _mount(job: VolumeJob, *source: str) -> None:
    if _is_in_place(job):
        return
    if files.children(folder := _folder(job)):
        raise StepError(f"the volume would hide what is in {folder}; move that, or set models_dir")
    folder.mkdir(parents=True, exist_ok=True)
    job.run(["mount", *source, folder], f"could not mount {source[-1]}")


def _bind(job: VolumeJob) -> None:
    source = job.params["device"]
    job.progress(f"waiting for {source}")
    # Until then it is a folder of the machine's own disk.
    if not processes.wait_until(lambda: os.path.ismount(source), _APPEAR_SECONDS):
        raise StepError(f"{source} was not mounted; check the volume in the cloud's console")
    if _lies_inside(job):
        return
    _mount(job, "--bind", source)
    options = f"bind,_netdev,x-systemd.requires-mounts-for={_escaped(source)},{_OPTIONS}"
    job.memory["line"] = f"{_escaped(source)} {_escaped(_folder(job))} none {options} 0 0"
    _set_line(job.memory["line"])


def check(job: VolumeJob) -> list[str]:
    if not _is_in_place(job):
        return [f"the volume is not mounted at {_folder(job)}"]
    line = job.remembered.get("line")
    if line and line.encode() not in _FSTAB.read_bytes().splitlines():
        return [f"the volume is not in {_FSTAB}"]
    return []


def apply(job: VolumeJob) -> Nothing:
    if _comes_mounted(job):
        _bind(job)
        return {}
    pattern, folder, size_gb = job.params["device"], _folder(job), job.params.get("size_gb") or 0
    job.progress(f"waiting for {pattern}")
    if not processes.wait_until(lambda: _device(job), _APPEAR_SECONDS):
        raise StepError(f"{pattern} did not appear; check the volume in the cloud's console")
    device = _device(job)
    if not processes.wait_until(lambda: _size(device) >= size_gb << 30, _APPEAR_SECONDS):
        raise StepError(f"{device} does not show its {size_gb} GB; reboot the node")
    found = _file_system(job, device)
    if size_gb and found["TYPE"].startswith("ext"):
        _grow_ext(job, device, folder)
    _mount(job, device)
    if size_gb and found["TYPE"] == "xfs":
        _grow_xfs(job, folder)
    job.memory["line"] = f"UUID={found['UUID']} {_escaped(folder)} {found['TYPE']} {_OPTIONS} 0 2"
    _set_line(job.memory["line"])
    return {}


def remove(job: VolumeJob) -> None:
    if _lies_inside(job):
        return
    _set_line(None)
    if _is_in_place(job):
        job.run(["umount", "--lazy", _folder(job)], "could not unmount the volume")


def _fetch_intervals(job: VolumeJob) -> None:
    """Lets the watchdog know at once what the node has spent on its former machines."""
    Ledger(job.layout).copy_soon().join()


CODE = StepCode(check, apply, remove, after_saving=_fetch_intervals)
