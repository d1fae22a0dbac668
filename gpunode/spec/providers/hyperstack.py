"""The keys of a virtual machine on Hyperstack."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from gpunode.spec.addresses import Jumps
from gpunode.spec.providers.rented import (
    CloudMachine,
    Count,
    KeyValue,
)
from gpunode.spec.providers.traits import ApiKey, NodeKey
from gpunode.spec.values import Line, one_of

API_KEY = ApiKey("hyperstack_api_key", "HYPERSTACK_API_KEY")


class HyperstackMachine(CloudMachine):
    """Virtual machines on Hyperstack."""

    TITLE = "Hyperstack"
    HAS_OWN_KERNEL = CAN_PARK = HAS_FIREWALL = HAS_VOLUMES = True
    PRICES = "from_cloud"
    NODE_KEY = NodeKey("account", "the key to your whole Hyperstack account")
    API_KEY = API_KEY
    WIPED_BY_PARKING = "/ephemeral"
    PLACE: ClassVar = {"region", "environment"}
    SHAPE: ClassVar = {"flavor", "gpu", "gpu_count", "image", "public_ip", "spot", "user"}
    NAMING_KEYS: ClassVar = {"flavor", "gpu", "image"}
    NEVER_BLANK: ClassVar = {"public_ip": "false"}

    provider: Annotated[Literal["hyperstack"], one_of("hyperstack")]
    region: Annotated[Line, AfterValidator(str.upper)]
    """The region, such as `CANADA-1`."""
    flavor: Line | None = None
    """The flavor, such as `n3-L40x1`. Without this or `gpu`, the cheapest flavor that the models
    fit is chosen."""
    gpu: Line | None = None
    """A [GPU name](gpus.md#gpu-names), such as `L40` or `H100`. The cheapest flavor in stock that
    has it is chosen."""
    gpu_count: Count = 1
    """The number of GPUs in each node. It cannot be combined with `flavor`. Without `gpu`, the
    default is as many as the models need."""
    image: Line | None = None
    """By default the Ubuntu 24.04 with the newest NVIDIA driver that the flavor may start from."""
    environment: Line | None = None
    """An existing environment, which is never deleted. By default the stack makes its own."""
    public_ip: bool = True
    """`false` reaches the machine at its private address, from its network or through `jump`."""
    jump: Jumps | None = None
    """A jump host, or several with commas between them."""

    @model_validator(mode="after")
    def _names_one_machine(self) -> Self:
        if self.flavor and self.gpu:
            raise ValueError("needs either flavor or gpu; write one of them")
        if self.flavor and "gpu_count" in self.model_fields_set:
            raise ValueError("has a flavor, which sets the number of GPUs; remove gpu_count")
        return self

    def still_suits(self, key: str, old: KeyValue | None, new: KeyValue | None) -> bool:
        return (key == "gpu" and self.leaves_the_gpu_open) or super().still_suits(key, old, new)

    @property
    def sees_public_addresses(self) -> bool:
        return self.public_ip and not self.jump

    @property
    def leaves_the_gpu_open(self) -> bool:
        return not (self.flavor or self.gpu)

    @property
    def gpus_per_node(self) -> int:
        return self.gpu_count

    @property
    def jump_hosts(self) -> str | None:
        return self.jump


MACHINE = HyperstackMachine
