"""Estimates whether a node's models fit its GPUs. Only a sure lower bound is reason to refuse."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from gpunode.node import Json, model_config
from gpunode.node.errors import StepError

Level = Literal["ok", "warn", "fail"]

GIB = 2**30
_VALUE_BYTES = 2
# For each GPU: CUDA's context, activations and captured graphs.
_OVERHEAD = {True: 3 * GIB, False: GIB}


class Layers(NamedTuple):
    full: int
    windowed: int


class Cache(BaseModel):
    values: int  # for each token and layer
    window: int
    likely: Layers
    least: Layers


class Shape(BaseModel):
    """It is stored in the state."""

    weights: int
    least_weights: int
    heads: tuple[int, int] = (0, 0)  # of attention, and of the cache
    context_limit: int = 0
    cache: Cache | None = None

    def cache_bytes(self, context: int, tensor: int = 1, least: bool = False) -> int:
        """Over all GPUs. With more of them than heads, each holds a copy of one."""
        if not self.cache:
            return 0
        full, windowed = self.cache.least if least else self.cache.likely
        tokens = full * context + windowed * min(context, self.cache.window or context)
        copies = max(tensor // (self.heads[1] or tensor), 1)
        return _VALUE_BYTES * self.cache.values * tokens * copies


class Demand(BaseModel):
    """What one engine asks of a node's GPUs."""

    engine: str
    pins: dict[str, str]  # each model's name, and the key of its query
    shapes: dict[str, Shape] = {}  # of those that are known; an engine loads one at a time
    context: int
    context_may_shrink: bool = False
    share: float | None = None  # of each GPU, for an engine that takes a fixed one
    gpu_ids: list[str] = []
    tensor: int | None = None
    pipeline: int | None = None
    nodes: int = 1
    is_sure: bool = True  # not when its arguments change what it needs

    def tokens(self, shape: Shape) -> int:
        limit = shape.context_limit if self.context_may_shrink else 0
        return min(self.context, limit or self.context)

    def need(self, shape: Shape, gpus: int = 1, tensor: int = 1) -> int:
        overhead = gpus * _OVERHEAD[self.share is not None]
        return shape.weights + shape.cache_bytes(self.tokens(shape), tensor) + overhead


class Verdict(NamedTuple):
    level: Level
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.text, self.fix)))


def gib(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB"


def estimate(demand: Demand, name: str, gpus: int = 1, tensor: int = 1) -> str:
    shape = demand.shapes[name]
    tokens = demand.tokens(shape)
    cache = gib(shape.cache_bytes(tokens, tensor)) if shape.cache else "an unknown amount"
    return (
        f"{demand.engine}: {name} needs about {gib(demand.need(shape, gpus, tensor))} "
        f"({gib(shape.weights)} of weights, {cache} for {tokens:,} tokens, and overhead)"
    )


def total_need(demands: Sequence[Demand]) -> float:
    """The least memory, over one node's GPUs, that is worth asking for."""
    needs = [(max(map(d.need, d.shapes.values()), default=0) / d.nodes, d.share) for d in demands]
    apart = [need / (share or 1) for need, share in needs]
    return max(sum(need for need, _ in needs), *apart) if needs else 0


def _its_gpus(demand: Demand, gpus: Sequence[Json]) -> list[Json]:
    def is_named(gpu: Json, name: str) -> bool:
        return name == str(gpu["index"]) or gpu.get("uuid", "").startswith(name)

    return [g for g in gpus if not demand.gpu_ids or any(is_named(g, n) for n in demand.gpu_ids)]


def _left_by_others(
    demand: Demand, demands: Sequence[Demand], gpus: Sequence[Json], gpu: Json
) -> float:
    """What other engines leave of the GPU, at the most."""
    room: float = gpu["memory_mib"] * 2**20
    for other in demands:
        if other is not demand and gpu in (theirs := _its_gpus(other, gpus)):
            if other.share:
                room -= other.share * gpu["memory_mib"] * 2**20
            elif len(theirs) == 1 and other.is_sure:
                room -= min((shape.least_weights for shape in other.shapes.values()), default=0)
    return room


def _what_fits(demand: Demand, shape: Shape, room: float, gpus: int, tensor: int) -> str:
    fixes, context = [], 1 << demand.tokens(shape).bit_length()
    while (context := context // 2) >= 1024:
        if demand.model_copy(update={"context": context}).need(shape, gpus, tensor) <= room:
            fixes.append(f"context: {context}")
            break
    each = room / gpus - _OVERHEAD[demand.share is not None]
    if each > 0:
        count = 1 << math.ceil(math.log2(max(demand.need(shape, 0, tensor) / each, 1)))
        fixes.append(f"{count} such GPUs")
    one = demand.need(shape) / (demand.share or 1)
    return f"it would fit with {', '.join(fixes)}{', or ' * bool(fixes)}one GPU of {gib(one)}"


def _judge(demand: Demand, name: str, demands: Sequence[Demand], gpus: Sequence[Json]) -> Verdict:
    shape, its = demand.shapes[name], _its_gpus(demand, gpus)
    rooms = [_left_by_others(demand, demands, gpus, gpu) for gpu in its]
    count, tensor, room = len(its), 1, sum(rooms)
    if demand.share:
        try:
            tensor, stages = model_config.parallelism(
                count, demand.nodes, shape.heads, demand.tensor, demand.pipeline
            )
        except StepError as error:
            text, _, fix = str(error).partition("; ")
            return Verdict("fail", f"{demand.engine}: {name}: {text}", fix)
        count = tensor * stages
        shares = (demand.share * gpu["memory_mib"] * 2**20 for gpu in its)
        room = count * min(*shares, *rooms)
    text = f"{estimate(demand, name, count, tensor)}, and has {gib(max(room, 0))}"
    text += f" of {count} x {its[0]['name']}"
    if demand.need(shape, count, tensor) <= room:
        return Verdict("ok", text)
    least = shape.least_weights + shape.cache_bytes(demand.tokens(shape), tensor, least=True)
    level: Level = "fail" if least > room and demand.is_sure else "warn"
    return Verdict(level, text, _what_fits(demand, shape, room, count, tensor))


def judge(demands: Sequence[Demand], gpus: Sequence[Json]) -> Iterator[Verdict]:
    """`gpus` each have `index`, `name` and `memory_mib`."""
    for demand in (demand for demand in demands if demand.shapes):
        its = _its_gpus(demand, gpus)
        if not its or not all(gpu.get("memory_mib") for gpu in its):
            text = f"{demand.engine}: the memory of its GPUs is not known"
            yield Verdict("warn", text, "whether its models fit shows when it starts")
        else:
            yield from (_judge(demand, name, demands, gpus) for name in demand.shapes)


def judge_disk(needed: float, size: float, what: str, fix: str) -> Iterator[Verdict]:
    if needed > size:
        yield Verdict(
            "fail", f"{needed / 1e9:.1f} GB do not fit {what} of {size / 1e9:.1f} GB", fix
        )
