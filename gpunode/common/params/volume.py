"""The `volume` step, which mounts the data volume where the models go."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common.params.step import Context


class VolumeParams(TypedDict, total=False):
    models_dir: str
    device: str  # late: a path in /dev, a pattern for one, or a folder that the cloud mounts
    size_gb: int | None  # late: set if the file system is to grow with the volume


class VolumeContext(Context, total=False):
    # If both are known. They decide whether the volume also gets the engines' installations.
    models_and_software_gb: list[float]


class VolumeMemory(TypedDict, total=False):
    line: str  # in /etc/fstab
