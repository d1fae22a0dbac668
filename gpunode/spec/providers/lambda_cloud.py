"""The keys of a virtual machine on Lambda."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from gpunode.spec.providers.rented import CloudMachine, Count, GpuNames
from gpunode.spec.providers.traits import ApiKey, NodeKey
from gpunode.spec.values import Word, matching, one_of

API_KEY = ApiKey("lambda_api_key", "LAMBDA_API_KEY")

# Lambda's images serve a shell through an outbound tunnel, which no firewall stops. Unlike a mask,
# a false condition also holds for a unit whose file is written later.
_WITHOUT_JUPYTER = """\
set -e
units='lambda-jupyter.service cloudflared.service'
for unit in $units; do
  mkdir -p "/etc/systemd/system/$unit.d"
  printf '[Unit]\\nConditionPathExists=!/\\n' >"/etc/systemd/system/$unit.d/gpunode.conf"
done
systemctl daemon-reload
for unit in $units; do
  [ "$(systemctl show -p LoadState --value "$unit")" = not-found ] || systemctl stop "$unit"
done
"""


def _name(example: str) -> AfterValidator:
    return matching(r"[A-Za-z0-9][\w.-]*", f"write a name such as {example}")


_LOWER = AfterValidator(str.lower)


class LambdaMachine(CloudMachine):
    """Virtual machines on [Lambda](lambda.md). They cannot be parked, and none is `spot`."""

    TITLE = "Lambda"
    HAS_OWN_KERNEL = HAS_FIREWALL = HAS_VOLUMES = True
    PRICES = "from_cloud"
    NODE_KEY = NodeKey("account", "the key to your whole Lambda account")
    API_KEY = API_KEY
    FIRST_LOGIN_SCRIPT: ClassVar[str] = _WITHOUT_JUPYTER
    # One list has the machines of all regions, so the region is no place.
    SHAPE: ClassVar = {"region", "instance_type", "gpu", "gpu_count", "image", "user"}
    NAMING_KEYS: ClassVar = {"region", "instance_type", "gpu", "image"}
    NEVER_BLANK: ClassVar = {"region": "us-east-1"}  # or the node could land in any country
    NARROWING_KEYS: ClassVar = {"region", "instance_type", "gpu", "image"}

    provider: Annotated[Literal["lambda"], one_of("lambda")]
    gpu: GpuNames = []
    """Cards such as `A10`, `H100` or `H100 SXM`, of which any will do. Without this or
    `instance_type`, the cheapest that the models fit."""
    gpu_count: Count = 1
    """GPUs in each node. Where the models choose the GPU, by default as many as they need."""
    instance_type: Annotated[Word, _name("gpu_1x_a10"), _LOWER] | None = None
    """Lambda's name for a machine, such as `gpu_1x_a10`, in place of `gpu` and `gpu_count`."""
    region: Annotated[Word, _name("us-east-1"), _LOWER] | None = None
    """The region, such as `us-east-1`. By default that of the node's volume, or else any that has
    the machine in stock. A cluster needs one."""
    image: Annotated[Word, _name("gpu-base-24-04"), _LOWER] | None = None
    """An image family. By default `gpu-base-24-04`, or [the next best](lambda.md#images) that the
    region has."""

    @model_validator(mode="after")
    def _names_one_machine(self) -> Self:
        if self.instance_type and self.gpu:
            raise ValueError("needs either instance_type or gpu; write one of them")
        if self.instance_type and "gpu_count" in self.model_fields_set:
            raise ValueError("has an instance_type, which sets the GPUs; remove gpu_count")
        if self.spot:
            raise ValueError("has spot, and Lambda has no spot machines; remove it")
        if self.if_taken:
            raise ValueError("has if_taken, and a machine on Lambda is never parked; remove it")
        return self

    @property
    def leaves_the_gpu_open(self) -> bool:
        return not (self.instance_type or self.gpu)

    @property
    def gpus_per_node(self) -> int:
        named = re.match(r"gpu_(\d{1,2})x", self.instance_type or "")
        return int(named[1]) if named else self.gpu_count


MACHINE = LambdaMachine
