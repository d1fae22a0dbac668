"""The keys of a pod on RunPod."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gpunode.spec.engines import Image
from gpunode.spec.providers.containers import ContainerMachine
from gpunode.spec.providers.rented import Amount, Count, GpuNames, as_set
from gpunode.spec.providers.traits import ApiKey, NodeKey
from gpunode.spec.values import Whole, Word, by_commas, listed, matching, one_of

API_KEY = ApiKey(
    "runpod_api_key", "RUNPOD_API_KEY", "Without either, the key in ~/.runpod/config.toml is read."
)
SMALLEST_MOUNT_GB, LARGEST_MOUNT_GB = 10, 4096

DataCenter = Annotated[
    Word,
    matching(r"[A-Za-z][A-Za-z0-9-]{1,30}", "write a data center such as EU-RO-1"),
    AfterValidator(str.upper),
]


class RunPodMachine(ContainerMachine):
    """Pods in RunPod's Secure Cloud. They take neither `spot` nor `user`."""

    TITLE = "RunPod"
    CAN_PARK = HAS_VOLUMES = True
    PRICES = "from_cloud"
    NODE_KEY = NodeKey("own", "RunPod's key for that one pod", can_start=False)
    API_KEY = API_KEY
    LASTING_FOLDER = "/workspace"
    # The region is no `PLACE`, since one list has an account's pods in all data centers.
    SHAPE: ClassVar = {
        "gpu",
        "gpu_count",
        "min_vram_gb",
        "region",
        "image",
        "disk_gb",
        "container_disk_gb",
    }
    NAMING_KEYS: ClassVar = {"gpu", "region"}
    NEVER_BLANK: ClassVar = {"region": "[EU-RO-1]"}  # or the node could land in any country
    NARROWING_KEYS: ClassVar = {"gpu", "min_vram_gb", "region"}

    provider: Annotated[Literal["runpod"], one_of("runpod")]
    gpu: GpuNames = []
    """Cards such as `RTX 4090`, or families such as `H100`. Without this or `min_vram_gb`, the
    cheapest that the models fit."""
    gpu_count: Count = 1
    """GPUs in each node. Where the models choose the GPU, by default as many as they need."""
    min_vram_gb: Amount = 0
    """The least memory of each GPU, as advertised."""
    region: Annotated[list[DataCenter], listed(DataCenter, by_commas), AfterValidator(as_set)] = []
    """The allowed data centers, such as `EU-RO-1`. By default any."""
    image: Image | None = None
    """An image of Debian or Ubuntu, `ubuntu:24.04` by default."""
    disk_gb: Annotated[Whole, Field(ge=SMALLEST_MOUNT_GB, le=LARGEST_MOUNT_GB)] = 60
    """The size of [the disk that outlasts a stop](runpod.md#storage), for the engines, the models
    and the home folder. A written `volume` takes its place."""
    container_disk_gb: Annotated[Whole, Field(ge=10, le=LARGEST_MOUNT_GB)] = 30
    """The size of the container's own disk, which each stop wipes."""

    @model_validator(mode="after")
    def _asks_for_what_there_is(self) -> Self:
        if self.spot:
            raise ValueError("has spot, but RunPod has no spot pods; remove it")
        if self.user not in (None, "root"):
            raise ValueError("has a user, but a pod has only root; remove it")
        return self


MACHINE = RunPodMachine
