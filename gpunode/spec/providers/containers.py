"""What the models of the clouds that rent containers by their GPUs share."""

from typing import TYPE_CHECKING

from gpunode.spec.providers.images import is_same_image
from gpunode.spec.providers.rented import CloudMachine, KeyValue


class ContainerMachine(CloudMachine):
    if TYPE_CHECKING:  # each cloud declares these, with its own bounds and descriptions
        gpu: list[str]
        gpu_count: int
        min_vram_gb: float
        disk_gb: int

    def still_suits(self, key: str, old: KeyValue | None, new: KeyValue | None) -> bool:
        return is_same_image(old, new) if key == "image" else super().still_suits(key, old, new)

    @property
    def leaves_the_gpu_open(self) -> bool:
        return not (self.gpu or self.min_vram_gb)

    @property
    def gpus_per_node(self) -> int:
        return self.gpu_count

    @property
    def disk_size_gb(self) -> int:
        return self.disk_gb
