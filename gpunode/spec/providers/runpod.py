"""The keys of a machine on RunPod."""

from typing import Annotated, ClassVar, Literal

from gpunode.spec.providers.rented import CloudMachine
from gpunode.spec.providers.traits import ApiKey
from gpunode.spec.values import one_of

API_KEY = ApiKey("runpod_api_key", "RUNPOD_API_KEY")


class RunPodMachine(CloudMachine):
    """Machines on RunPod."""

    TITLE = "RunPod"
    PRICES = "from_cloud"
    API_KEY = API_KEY
    SHAPE: ClassVar = set()

    provider: Annotated[Literal["runpod"], one_of("runpod")]


MACHINE = RunPodMachine
