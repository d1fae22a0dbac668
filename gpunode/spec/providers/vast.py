"""The keys of a container on Vast.ai."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpunode.spec.base import match
from gpunode.spec.engines import Image
from gpunode.spec.providers.containers import ContainerMachine
from gpunode.spec.providers.rented import (
    Amount,
    Count,
    GpuNames,
    as_set,
)
from gpunode.spec.providers.traits import ApiKey, NodeKey
from gpunode.spec.values import Whole, Word, by_commas, listed, matching, one_of

API_KEY = ApiKey(
    "vast_api_key", "VAST_API_KEY", "Without either, the key file of the `vastai` command is read."
)

Country = Annotated[
    Word,
    matching(r"[A-Za-z]{2}", 'write a two-letter code, and Norway in quotes as "NO"'),
    AfterValidator(str.upper),
]


def _without_suffix(provider: Any) -> Any:
    return "vast" if match(provider, VastMachine.SPELLINGS) else provider


class VastMachine(ContainerMachine):
    """Containers on Vast.ai's marketplace."""

    TITLE = "Vast.ai"
    SPELLINGS = ("vastai",)
    CAN_PARK = True
    PRICES = "from_cloud"
    NODE_KEY = NodeKey("own", "Vast.ai's key for that one instance")
    API_KEY = API_KEY
    SHAPE: ClassVar = {"gpu", "gpu_count", "min_vram_gb", "image", "disk_gb", "spot", "user"}
    NAMING_KEYS: ClassVar = {"gpu"}
    NARROWING_KEYS: ClassVar = {"gpu", "min_vram_gb"}
    NEVER_BLANK: ClassVar = {"countries": "[DE, FR]"}

    provider: Annotated[Literal["vast"], one_of("vast"), BeforeValidator(_without_suffix)]
    gpu: GpuNames = []
    """One or more [GPU names](gpus.md#gpu-names), such as `RTX 4090` or `H100`. Without this or
    `min_vram_gb`, the cheapest that the models fit."""
    gpu_count: Count = 1
    """GPUs in each node. Where the models choose the GPU, by default as many as they need."""
    min_vram_gb: Amount = 0
    """The least memory of each GPU, as advertised. A card may report 7% less."""
    image: Image | None = None
    """`ubuntu:24.04` by default."""
    disk_gb: Annotated[Whole, Field(ge=8)] = 60
    """The size of the disk for the system, the engines and the models. It cannot grow."""
    min_download_mbps: Amount = 200
    """The host's lowest download speed, in Mbit/s."""
    min_upload_mbps: Amount = 0
    """The host's lowest upload speed, in Mbit/s."""
    min_reliability: Annotated[Amount, Field(le=1)] = 0.98
    """The lowest reliability score that Vast.ai may have given the host, from 0 to 1."""
    verified: bool = True
    """`false` also takes machines that Vast.ai has not verified."""
    countries: Annotated[list[Country], listed(Country, by_commas), AfterValidator(as_set)] = []
    """The allowed countries, as two-letter codes. By default anywhere but
    [China](renting.md#vastai)."""


MACHINE = VastMachine
