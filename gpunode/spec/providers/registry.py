"""The list of clouds. Everything else learns from it which clouds there are.

An entry only names a cloud's two modules, so reading the list imports neither of them.
"""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.spec.providers.rented import RentedMachine
    from gpunode.spec.providers.traits import Plugin


class Entry(NamedTuple):
    spec: str  # a module whose `MACHINE` is the model of the cloud's keys
    package: str  # a package whose `CLOUD` is the client, with the `stack.yaml` of `gpunode init`


CLOUDS: dict[str, Entry] = {}


def register(name: str, spec: str = "", package: str = "") -> None:
    """Adds a cloud under the name that stack files write as `provider`."""
    CLOUDS[name] = Entry(
        spec or f"gpunode.spec.providers.{name}", package or f"gpunode.clouds.providers.{name}"
    )


register("docker")
register("openstack")
register("hyperstack")
register("vast")
register("runpod")
register("lambda", "gpunode.spec.providers.lambda_cloud", "gpunode.clouds.providers.lambda_cloud")


def entry(provider: str) -> Entry:
    if provider not in CLOUDS:  # only a state can name one, since a stack file is checked
        raise GpunodeError(f"this gpunode does not know the cloud {provider}; upgrade it")
    return CLOUDS[provider]


def spec_of(provider: str) -> "type[RentedMachine]":
    spec: type[RentedMachine] = importlib.import_module(entry(provider).spec).MACHINE
    return spec


def specs() -> "dict[str, type[RentedMachine]]":
    return {provider: spec_of(provider) for provider in CLOUDS}


def billing_providers() -> list[str]:
    return [provider for provider, spec in specs().items() if spec.BILLS]


def plugins() -> "list[Plugin]":
    return [spec.PLUGIN for spec in specs().values() if spec.PLUGIN]


def provider_names() -> list[str]:
    """Returns all values of `provider`: the two kinds that are not rented, and the clouds."""
    return ["local", "ssh", *CLOUDS]


def either(names: Sequence[str]) -> str:
    """Joins names for a message, as in `a, b or c`."""
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
