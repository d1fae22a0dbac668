"""The calls that the operator makes to a node, each with the types of its arguments and reply.

`gpunode.remote.client` makes them, and `gpunode.node.rpc.handlers` answers them. Both name a call
by its constant here, so mypy holds both sides to the same keys. The operator sends the node its
code at each login, so the two sides are always of one release.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypedDict, TypeVar, Union, cast

if TYPE_CHECKING:
    from gpunode.common.facts import Facts, Hardware, Server
    from gpunode.common.host import Discovery, LayoutRecord, Mirror, Owner
    from gpunode.common.node_key import Key
    from gpunode.common.params.goods import Good
    from gpunode.common.params.step import StepRequest
    from gpunode.common.scaling.pauses import Pause
    from gpunode.common.scaling.spending import Interval

Args = TypeVar("Args")
Event = TypeVar("Event")
Reply = TypeVar("Reply")


class Transport(Protocol):
    def request(self, op: str, args: object, on_event: Callable[[Any], None] | None) -> object:
        """Sends a request, passes its events on, and returns its result."""


class Call(Generic[Args, Reply]):
    """A call that the node answers once."""

    def __init__(self, op: str) -> None:
        self.op = op

    def send(self, transport: Transport, args: Args) -> Reply:
        return cast(Reply, transport.request(self.op, args, None))


class StreamingCall(Generic[Args, Event, Reply]):
    """A call to which the node sends any number of events before it answers."""

    def __init__(self, op: str) -> None:
        self.op = op

    def send(self, transport: Transport, args: Args, on_event: Callable[[Event], None]) -> Reply:
        return cast(Reply, transport.request(self.op, args, on_event))


# Each line on the wire is one of these two, as JSON.


class Request(TypedDict):
    id: int
    op: str
    args: object


class Response(TypedDict, total=False):
    """Carries an `event`, the `result`, or an `error` with its `log`. A heartbeat is empty."""

    id: int
    event: object
    result: object
    error: str
    log: list[str]


class NoArgs(TypedDict):
    pass


class LayoutArgs(TypedDict):
    layout: LayoutRecord


class TokenArgs(LayoutArgs):
    """For a call that only the host's owner may make."""

    token: str


class OwnedNode(TokenArgs):
    node: str


class DrainArgs(TypedDict):
    only: OwnedNode | None  # None is for a rented machine, on which everything is the caller's


class DrainEvent(TypedDict):
    stream: str
    text: str


# Looking at a host.


class WhereToLook(TypedDict):
    """The settings that say where a host's models, GPUs and private network are."""

    models_dir: str | None
    nvidia_smi: str
    discovery: Discovery


class HardwareArgs(LayoutArgs, WhereToLook):
    pass


class WantedSource(TypedDict):
    places: list[str]  # URLs, or names of registries
    goods: list[Good]


class WantedVersion(TypedDict):
    """An engine's written version, as `gpunode.state.host_requirements.Version` describes it."""

    title: str
    version: str
    url: str
    package: str
    may_be_an_image: bool


class FactsArgs(WhereToLook):
    layout: LayoutRecord | None  # that of an earlier run; without it the node chooses one
    privileged: bool
    ports: list[int]
    urls: list[str]  # tried in any case
    sources: dict[str, WantedSource]  # tried unless the node has all their goods
    registries: dict[str, str | None]  # each one's usual address, if the operator knows it
    programs: dict[str, list[str]]  # each with the arguments that make it print its version
    versions: list[WantedVersion]
    mirror: Mirror
    control_planes: list[Server]


class SshdArgs(TypedDict):
    users: list[str]
    ends: list[str]  # the words of `$SSH_CONNECTION`


SshdSettings = Mapping[str, list[str]]  # the words of each line of `sshd -T`, by its keyword

FACTS: Call[FactsArgs, Facts] = Call("facts")
HARDWARE: Call[HardwareArgs, Hardware] = Call("hardware")
SSHD_SETTINGS: Call[SshdArgs, list[SshdSettings]] = Call("sshd_settings")
BOOT_ID: Call[NoArgs, str] = Call("boot_id")
REBOOT: Call[NoArgs, None] = Call("reboot")


# Owning, parking and limiting a host.


class ClaimArgs(LayoutArgs):
    owner: Owner


class ReleaseArgs(TokenArgs):
    node: str


class ResumeArgs(LayoutArgs):
    planned: list[str]  # the names of the steps that are in the stack file


class DeliverKeyArgs(TokenArgs):
    key: Key


class HoldArgs(TokenArgs):
    is_held: bool


class IntervalsArgs(TokenArgs):
    intervals: list[Interval]


class PauseArgs(TokenArgs):
    pauses: list[Pause]


class LimitsReport(TypedDict, total=False):
    """What the watchdog last counted. It is empty on a node without limits."""

    left: dict[str, float]  # the seconds until each limit
    busy: str  # what keeps the node from being idle
    failure: str | None
    enforced_by: str
    then: str
    spent: str  # a clause, if a budget keeps the node from running; it says until when
    is_parked: bool  # an owned host's services are stopped


NodePhase = Literal["parked", "waking", "running"]

CLAIM: Call[ClaimArgs, None] = Call("claim")
RELEASE: Call[ReleaseArgs, list[str]] = Call("release")
IS_PARKED: Call[LayoutArgs, bool] = Call("is_parked")
PHASE: Call[LayoutArgs, NodePhase] = Call("phase")
DRAIN: StreamingCall[DrainArgs, DrainEvent, None] = StreamingCall("drain")
PARK: Call[TokenArgs, None] = Call("park")
RESUME: Call[ResumeArgs, list[StepRequest]] = Call("resume")
EXPECT_PARKING: Call[LayoutArgs, None] = Call("expect_parking")
DELIVER_KEY: Call[DeliverKeyArgs, None] = Call("deliver_key")
HOLD: Call[HoldArgs, None] = Call("hold")
WAKE: Call[TokenArgs, None] = Call("wake")
INTERVALS: Call[IntervalsArgs, list[Interval]] = Call("intervals")
PAUSE: Call[PauseArgs, None] = Call("pause")
LIMITS: Call[LayoutArgs, LimitsReport] = Call("limits")


# Steps.


class CheckArgs(LayoutArgs):
    step: StepRequest


class RunArgs(CheckArgs):
    owner: Owner
    action: str  # `apply`, `remove`, `restart`, or a cluster's phase
    run_id: str  # asking again with the same id joins the run
    start: int  # the number of the first record to send


class _Text(TypedDict):
    text: str


class JournalRecord(_Text):
    """One line of a run's output."""

    n: int
    time: float
    stream: str  # out, err, note, warning, progress or result


class RunEvent(TypedDict, total=False):
    run_id: str  # of the run that does the work, which may be an earlier one
    waiting: str  # why it has not started yet
    records: list[JournalRecord]


class RunOutcome(TypedDict, total=False):
    """How a run ended: with a `result`, with an `error`, or with a request to the operator."""

    result: Mapping[str, object]  # of the type that the step's kind declares
    error: str
    log: list[str]
    reboot: bool
    login: str  # a token to bring back after a fresh login
    needs: list[str]  # the names of files to put in the node's inbox


class StepState(TypedDict):
    running: bool
    failure: str | None  # of its last run
    started: float | None
    drift: list[str]
    warnings: list[str]  # of faults that an `up` would not mend


class StepArgs(LayoutArgs):
    name: str


CHECK: Call[CheckArgs, list[str]] = Call("check")
RUN: StreamingCall[RunArgs, RunEvent, RunOutcome] = StreamingCall("run")
STEP_STATES: Call[LayoutArgs, dict[str, StepState]] = Call("step_states")
# A cluster's head waits for this in the middle of a restart, once it has noted `HEAD_IS_STOPPED`.
START_HEAD: Call[StepArgs, None] = Call("start_head")

RESTART, RESUMED = "restart", "resumed"  # the actions of a `serve` step that change no setting
HEAD_IS_STOPPED = "waiting for the other nodes of the cluster to restart"


# Logs and health.


class LogsArgs(LayoutArgs):
    wanted: list[str]  # names of steps and services, or none for all
    count: int
    follow: bool
    positions: dict[str, str]  # those of an earlier call, to go on where that stopped


class LogLine(_Text):
    source: str
    time: float
    is_exact: bool  # else it was written at that time or earlier


class LogEvent(TypedDict):
    """The first event of a call tells only the time, and the second has the lines so far."""

    now: float  # by the node's clock
    records: list[LogLine]  # in the order of time
    positions: dict[str, str]  # where each of the wanted sources now ends


class EngineHealth(TypedDict):
    type: str
    version: str | None
    restarts: int  # by its service manager, since gpunode or a boot last started it
    hangs: int  # how many of those the liveness monitor caused


class DiskHealth(TypedDict):
    path: str
    free_bytes: int
    total_bytes: int


class GpuHealth(TypedDict):
    index: int
    free_mib: int | None  # not known of a GPU that shares the machine's memory
    total_mib: int | None


class Health(TypedDict):
    engines: dict[str, EngineHealth]
    disks: list[DiskHealth]  # that of the models comes first
    gpus: list[GpuHealth]


LOGS: StreamingCall[LogsArgs, LogEvent, None] = StreamingCall("logs")
HEALTH: Call[LayoutArgs, Health] = Call("health")


# Copying files.


class PathArgs(TypedDict):
    path: str


class FileDescription(TypedDict):
    type: Literal["file"]
    size: int
    mode: int
    sha256: str


class FolderDescription(TypedDict):
    type: Literal["folder"]
    files: list[str]  # all that lie below it, by their relative paths


class NoFile(TypedDict):
    type: None


class ReadChunkArgs(PathArgs):
    offset: int


class WriteChunkArgs(ReadChunkArgs):
    sha256: str  # of the whole file
    data: str  # in base64


class CommitArgs(PathArgs):
    sha256: str
    mode: int


class PutFilesArgs(PathArgs):
    contents: dict[str, str]  # in base64, by the files' names in that folder


Description = Union[FileDescription, FolderDescription, NoFile]

DESCRIBE: Call[PathArgs, Description] = Call("describe")
IS_FOLDER: Call[PathArgs, bool] = Call("is_folder")
READ_CHUNK: Call[ReadChunkArgs, str] = Call("read_chunk")
WRITE_CHUNK: Call[WriteChunkArgs, None] = Call("write_chunk")
COMMIT: Call[CommitArgs, None] = Call("commit")
PUT_FILES: Call[PutFilesArgs, None] = Call("put_files")
