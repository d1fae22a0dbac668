"""The keys of a container on this machine's Docker."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator

from gpunode.spec.engines import GpuId, Image
from gpunode.spec.providers.images import is_same_image
from gpunode.spec.providers.rented import KeyValue, RentedMachine, as_set
from gpunode.spec.values import by_commas, listed, one_of


class DockerMachine(RentedMachine):
    """Containers in this machine's Docker. Their models are deleted with them."""

    TITLE = "Docker"
    IS_ON_LOOPBACK = True
    BILLS = False
    CAN_PARK = True
    SHAPE: ClassVar = {"image", "gpu_ids"}

    provider: Annotated[Literal["docker"], one_of("docker")]
    image: Image | None = None
    """`ubuntu:24.04` by default. It needs sshd, or apt or dnf to install it."""
    gpu_ids: Annotated[list[GpuId], listed(GpuId, by_commas), AfterValidator(as_set)] = []
    """The GPUs to pass through. By default all if an engine uses one, else none."""

    def still_suits(self, key: str, old: KeyValue | None, new: KeyValue | None) -> bool:
        return is_same_image(old, new) if key == "image" else super().still_suits(key, old, new)


MACHINE = DockerMachine
