"""What the properties of all resources have in common."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NotRequired, TypedDict, TypeVar, cast

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")

DYNAMIC = "pulumi-python:dynamic/gpunode:"  # the type token of our resources, up to their kind
NODE = "gpunode:index:GpuNode"


class Dump(dict[str, Any], Generic[Model]):
    """The fields of a pydantic model as they are stored. `load` checks them and gives the model."""


def dump(model: Model, **options: Any) -> Dump[Model]:
    """Takes the options of pydantic's `model_dump`."""
    return cast("Dump[Model]", model.model_dump(**options))


def load(kind: type[Model], stored: Dump[Model]) -> Model:
    return kind(**stored)


class Context(TypedDict, total=False):
    """What a provider needs for its work, and whose change is no reason for an update."""

    urn: str  # the resource's own, for its row in Pulumi's display


class BillingContext(Context, total=False):
    """With these, an error can say what goes on billing."""

    usd_per_hour: float
    bills: bool  # at a price that is not known


class Inputs(TypedDict):
    title: str  # names the resource in messages, and is its id
    lifecycle: NotRequired[str]  # its module in `dynamic_providers`, added as it is declared


def only(props: Mapping[str, object], *keys: str) -> dict[str, object]:
    """Returns those of the named properties that are neither missing nor empty."""
    return {key: props[key] for key in keys if props.get(key)}


def context_of(props: Inputs) -> BillingContext:
    """Returns what the context of any kind of resource may hold. Some kinds have none."""
    return cast(Mapping[str, BillingContext], props).get("context", {})
