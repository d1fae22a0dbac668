"""The properties of the resources that keep a stack's books, and the outputs of a GpuNode."""

from typing import NotRequired, TypedDict

from gpunode.models.query import ModelFacts, Query
from gpunode.state.parking import Policy
from gpunode.state.rental import VolumePlan
from gpunode.state.resources.base import Context, Dump, Inputs

_VOLUME = "the volume"


class NodeOutputs(TypedDict, total=False):
    """They are all missing after an `up` that ended before the node was declared in full."""

    group: str
    first_name: str | None  # if that is another
    provider: str
    parking: Dump[Policy]
    steps: list[str]
    local_ports: dict[str, int]  # by engine
    metrics_port: int | None


class StoredDisk(TypedDict):
    node: str
    title: str
    keep: bool


def stored_disk(node: str, volume: VolumePlan | None) -> StoredDisk:
    """Describes a volume of the node, or without one the machine's own disk."""
    title = f"{_VOLUME} {volume.name}" if volume else "the machine's own disk"
    return {"node": node, "title": title, "keep": bool(volume and volume.keep)}


def is_volume(disk: StoredDisk) -> bool:
    return disk["title"].startswith(_VOLUME)


class DisksContext(Context):
    machines: list[str | None]  # only so that the resource comes after them
    staying: list[str]  # the first names of the rented nodes
    gone: NotRequired[list[str]]  # those of them whose own disk is gone already


class DisksInputs(Inputs):
    disks: dict[str, StoredDisk]
    context: DisksContext


class PriceContext(Context):
    unknown: list[str]  # the nodes without a price
    at_min: NotRequired[dict[str, float] | None]  # what each pool bills at its `min`
    # What groups bill now, if that is not what the last `up` left.
    present: NotRequired[dict[str, float] | None]
    # Only in a preview: what it says of each `machine` list, and what the dearest case adds.
    choices: NotRequired[dict[str, list[str]]]
    surcharge: NotRequired[float]


class PriceInputs(Inputs):
    usd_per_hour: dict[str, float]  # by group
    context: PriceContext


class RenamesInputs(Inputs):
    nonce: str  # empty unless this run renames something


class RenamesProperties(RenamesInputs):
    echo: str


class PinSecrets(TypedDict):
    hf_token: NotRequired[str | None]
    urls: NotRequired[dict[str, str] | None]  # see `gpunode.common.urls.concealed`


class PinContext(Context):
    query: Dump[Query]


class PinInputs(Inputs):
    wants_shape: bool
    secrets: PinSecrets
    context: PinContext


class PinProperties(PinInputs):
    facts: Dump[ModelFacts]
