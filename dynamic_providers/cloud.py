"""What the resources of rented machines share."""

from pydantic.alias_generators import to_camel

from dynamic_providers import runtime
from dynamic_providers.lifecycle import Lifecycle
from gpunode import clouds
from gpunode.clouds.base import Cloud
from gpunode.clouds.errors import CloudError
from gpunode.node import Json
from gpunode.plan.rental import Rental


def _configured(key: str) -> str | None:
    """Pulumi lets a provider ask for a key, and not list them."""
    if ":" in key:
        return str(runtime.configured(key) or "") or None
    spellings = (key, to_camel(key), key.replace("_", "-"))
    found = (runtime.configured(f"gpunode:{name}") for name in spellings)
    return next(map(str, filter(None, found)), None)


def connect(provider: str, place: Json | None = None) -> Cloud:
    return clouds.connect(provider, _configured, place)


def of(props: Json) -> Cloud:
    return connect(props["provider"], props["place"])


def rental_of(props: Json) -> Rental:
    return Rental(**props["context"]["rental"])


class RentingLifecycle(Lifecycle):
    def check(self, olds: Json, news: Json) -> None:
        """A replacement deletes first, so it must not begin if its second half cannot work."""
        is_replaced = olds and any(olds.get(key) != news.get(key) for key in self.REPLACED_BY)
        obstacle = news["context"]["obstacle"]
        if is_replaced and obstacle and isinstance(obstacle, str):
            raise CloudError(f"the old machine is kept, since no new one can be had: {obstacle}")
