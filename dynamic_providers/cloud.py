"""What the resources of rented machines share."""

import re

from dynamic_providers import runtime
from gpunode import clouds
from gpunode.clouds.base import Cloud
from gpunode.node import Json
from gpunode.plan.rental import Rental


def _configured(key: str) -> str | None:
    camel = re.sub(r"_(.)", lambda found: found[1].upper(), key)
    found = (runtime.configured(f"gpunode:{name}") for name in (key, camel, key.replace("_", "-")))
    return next(map(str, filter(None, found)), None)


def connect(provider: str) -> Cloud:
    return clouds.connect(provider, _configured)


def rental_of(props: Json) -> Rental:
    return Rental(**props["context"]["rental"])


class Report(runtime.Row):
    """A row whose warnings name their resource."""

    def __init__(self, props: Json) -> None:
        super().__init__(props)
        self._title = props["title"]

    def warn(self, text: str) -> None:
        super().warn(f"{self._title}: {text}")
