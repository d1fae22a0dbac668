"""The keys of a machine on Lambda."""

from typing import Annotated, ClassVar, Literal

from gpunode.spec.providers.rented import CloudMachine
from gpunode.spec.providers.traits import ApiKey
from gpunode.spec.values import one_of

API_KEY = ApiKey("lambda_api_key", "LAMBDA_API_KEY")


class LambdaMachine(CloudMachine):
    """Machines on Lambda."""

    TITLE = "Lambda"
    PRICES = "from_cloud"
    API_KEY = API_KEY
    SHAPE: ClassVar = set()

    provider: Annotated[Literal["lambda"], one_of("lambda")]


MACHINE = LambdaMachine
