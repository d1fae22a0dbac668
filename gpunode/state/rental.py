"""What to rent for one node, and the label that marks it. Both are stored data."""

import re
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from gpunode.common import Json, files
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import KeyValue, Place, RentedMachine
from gpunode.state.host_requirements import Load
from gpunode.state.parking import Parking
from gpunode.state.requirements import Requirements

PREFIX = "gpunode"
_STACK_DIGITS = 6
_LABEL = re.compile(rf"{PREFIX}[-/]\S*[-/]([0-9a-f]{{12}})-([0-9a-f]{{4}})(?: .*)?", re.IGNORECASE)

M = TypeVar("M", bound=RentedMachine)


def slug(text: str, longest: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:longest].strip("-")


def lasting_name(*parts: str) -> str:
    """Names what outlives a `destroy`, and so cannot carry a token. Clouds allow 50 characters."""
    return f"{PREFIX}-{slug('-'.join(parts), 35)}-{files.fingerprint(parts)[:6]}"


def node_token(stack_token: str, node: str) -> str:
    """Derives the token in a node's labels. The stack's is random, so no other stack has it."""
    return stack_token[:_STACK_DIGITS] + files.fingerprint([stack_token, node])[:6]


def same_stack(token: str, other: str) -> bool:
    return token[:_STACK_DIGITS] == other[:_STACK_DIGITS]


class Mark(NamedTuple):
    """What a label says: whose machine it is, and which keys it was rented for."""

    token: str
    shape: str


def read_label(text: str | None) -> Mark | None:
    found = _LABEL.fullmatch((text or "").strip())
    return Mark(found[1].lower(), found[2].lower()) if found else None


class VolumePlan(BaseModel):
    name: str
    size_gb: int
    keep: bool


def _opened(stored: Any) -> RentedMachine:
    """Rebuilds a machine's model from its stored keys, without validating them.

    They were valid when the machine was rented, and a stricter release must still be able to
    delete it. A key that has been added since gets its default.
    """
    if isinstance(stored, RentedMachine):
        return stored
    return registry.spec_of(stored["provider"]).model_construct(**stored)


def _stored(machine: RentedMachine) -> dict[str, KeyValue]:
    return {key: value for key, value in machine if value is not None}


class Rental(BaseModel):
    """All that the plan says of one node's machine. Its resources store it."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    project: str  # like `stack`, as it was called before any rename
    stack: str
    group: str
    node: str
    made_as: str | None = None  # the node's first name, if that is another
    provider: str
    place: Place
    shape: dict[str, KeyValue]  # only what was written, so that a new default replaces no machine
    machine: Annotated[RentedMachine, PlainValidator(_opened), PlainSerializer(_stored, Any)]
    kept_shape_id: str | None = None  # of a machine that satisfies an edited `place` or `shape`
    is_disposable: bool = False  # as written, or because its own disk holds no data yet
    # The machines, by id, on which its limits have run, and on which any other step has.
    guarded: list[str] = []
    used: list[str] = []
    volume: VolumePlan | None = None
    boot_volume: VolumePlan | None = None
    needs_gpu: bool = False
    requirements: Requirements = Requirements()
    installs_driver: bool = False
    is_mirrored: bool = False  # so that it needs no way to Hugging Face
    load: Load = Load()
    parking: Parking = Parking()
    download_gb: float = 0
    leaves_gpu_open: bool = False
    leaves_count_open: bool = False
    in_cluster: bool = False
    has_models_dir: bool = False  # which may be on another disk
    count: int = 1
    bills: bool = True
    has_price: bool = True
    has_firewall: bool = False
    opened: list[tuple[str, str, int, int]] = []  # its rules besides those for SSH
    stack_cap: float | None = None
    pool_prices: dict[str, float] = {}  # what each machine of a pool bills when it runs, by its id
    billing_providers: list[str] = []  # all of the stack's
    billing_places: dict[str, list[Place]] = {}  # of each of those
    spare_places: dict[str, list[Place]] = {}  # of the entries of lists, which need not answer
    choice_round: int = 0  # the last in which a Choice has acted for the node
    boot_seconds: float
    ssh_seconds: float

    @property
    def first_name(self) -> str:
        return self.made_as or self.node

    def machine_as(self, kind: type[M]) -> M:
        """Returns the machine's keys as the model of its own cloud, for that cloud's client."""
        assert isinstance(self.machine, kind)
        return self.machine

    def token_in(self, stack_token: str) -> str:
        return node_token(stack_token, self.first_name)

    @property
    def replaces_if_taken(self) -> bool:
        """Whether a resume that finds the GPU taken gives the machine up."""
        is_usual = self.machine.is_spot and self.is_disposable and not self.boot_volume
        return (self.machine.when_taken or ("replace" if is_usual else "fail")) == "replace"

    @property
    def cap(self) -> float:
        return float(self.machine.price_cap or "inf")

    @property
    def is_sized_by_models(self) -> bool:
        return self.leaves_gpu_open and any(demand.shapes for demand in self.load.demands)

    @property
    def gpu_counts(self) -> list[int]:
        is_open = self.is_sized_by_models and self.leaves_count_open
        return [1, 2, 4, 8] if is_open else [self.machine.gpus_per_node]

    @property
    def shape_id(self) -> str:
        written = [self.place, self.shape, self.volume and self.volume.name]
        return self.kept_shape_id or files.fingerprint(written)[:4]


class Order(Rental):
    """A rental together with what only the state knows, which is all that a client needs."""

    token: str
    account: str = ""
    allow_from: list[str] = []
    private_key: str = Field(repr=False)
    # Where other resources make a machine's parts.
    attached: dict[str, str] = {}  # their ids, by role
    settings: dict[str, KeyValue] = {}
    cloud_config: Json = Field({}, repr=False)

    @property
    def short_label(self) -> str:
        names = f"{slug(self.stack, 9)}-{slug(self.node, 63)[-14:].strip('-')}"
        return f"{PREFIX}-{names}-{self.token}-{self.shape_id}"

    @property
    def label(self) -> str:
        names = "/".join(name[:40] for name in (self.project, self.stack, self.node))
        return f"{PREFIX}/{names}/{self.token}-{self.shape_id}"


def dollars(amount: float) -> str:
    """Formats an amount with two decimals, or with up to four where two would round it."""
    return "$" + re.sub(r"0{1,2}$", "", f"{amount:.4f}")
