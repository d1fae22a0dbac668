"""The `serve` step, which runs an engine behind its proxy and tests it."""

from __future__ import annotations

from typing import Literal, TypedDict

from gpunode.common.params.engine import EngineParams
from gpunode.common.params.models import ModelsParams
from gpunode.common.params.step import Context

Device = Literal["gpu", "cpu"]


class ClusterRank(TypedDict):
    """Gives one node's place in an engine that spans several. Rank 0 is the head."""

    rank: int
    size: int
    head: str  # the head's private address
    port: int  # on which the head waits for the others
    address: str  # this node's private address
    interface: str


class Tuning(TypedDict, total=False):
    """Holds the settings that a user may write for vLLM and SGLang."""

    tensor_parallel: int
    pipeline_parallel: int
    tool_parser: str
    reasoning_parser: str


class Placement(TypedDict, total=False):
    """Holds what follows from the engine's surroundings: its node, its neighbours and its group."""

    # The first five are for vLLM and SGLang.
    memory_share: float  # of each GPU; without it SGLang sizes itself
    context_may_shrink: bool  # to the model's own limit, since the user wrote no `context`
    adapters: list[str]  # for RDMA
    same_commit: bool
    cluster: ClusterRank  # late
    agents_call_it: bool  # directly, so it must not demand a key or hide behind a socket
    counts_use: bool  # for the watchdog's `idle` limit; the node decides it anew at each run


class Browsers(TypedDict, total=False):
    cors: list[str]  # the origins of the web pages that may call the proxy; `*` is any


class ServeParams(EngineParams, ModelsParams, Tuning, Placement, Browsers):
    context: int  # in tokens
    device: Device
    gpu_ids: list[str]
    partial_offload: bool
    args: list[str]
    env: dict[str, str]
    port: int  # the proxy's
    engine_port: int
    routes: list[str]
    clients: list[str]


def is_worker(params: ServeParams) -> bool:
    """Says whether the node is in a cluster and not its head. A worker has no proxy."""
    cluster: ClusterRank | None = params.get("cluster")
    return cluster is not None and cluster["rank"] != 0


class ServeContext(Context, total=False):
    rollout: Literal["one_at_a_time", "all_at_once"]
    drain: float  # the seconds that running answers get to finish
    restores_later: bool  # for one run: the operator's side rolls all ranks back together


class ServeMemory(TypedDict, total=False):
    files: dict[str, str]  # the checksum of each file that it wrote, by path
    proxy_revision: str


class Figures(TypedDict, total=False):
    """Holds what the inference test measured for one model. Its task decides which are set."""

    first_token_seconds: float
    tokens_per_second: float | None
    completes: bool  # it was tested with a prompt, since it does not chat
    calls_tools: bool
    dimensions: int  # of an embedding
    documents: int  # how many it ranked


class ServeResult(TypedDict):
    tests: dict[str, Figures]  # by model
    time: float
    replaced: dict[str, float]  # each engine that this one took over from, and when


class PauseResult(TypedDict):
    cause: str | None  # why the engine has failed since it joined its cluster, if it has


class RestoreResult(TypedDict):
    outcome: str  # sentences for the user
