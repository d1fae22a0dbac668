"""Answers each call of `gpunode.common.protocol`.

The handlers that few logins need import their code when called, since each import costs
time at every login.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpunode.common import files, protocol
from gpunode.common.host import Owner
from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import Args, Call, Event, Reply, StreamingCall
from gpunode.common.step_errors import StepError
from gpunode.node import steps
from gpunode.node.job import runs
from gpunode.node.job.records import StepFiles
from gpunode.node.lasting import keeping
from gpunode.node.layout import Layout
from gpunode.node.limits import parking, use
from gpunode.node.limits.folder import Folder
from gpunode.node.rpc import own_code, transfer

if TYPE_CHECKING:
    from gpunode.common.facts import Facts, Hardware
    from gpunode.common.scaling.spending import Interval

# By the call's name. Each takes the arguments as they came over the wire, and a sender of events.
HANDLERS: dict[str, Callable[[Any, Callable[[object], None]], object]] = {}


def _answers(call: Call[Args, Reply]) -> Callable[[Callable[[Args], Reply]], None]:
    """Registers a handler. mypy checks that it takes and returns what the call declares."""

    def register(handler: Callable[[Args], Reply]) -> None:
        HANDLERS[call.op] = lambda args, emit: handler(args)

    return register


def _streams(
    call: StreamingCall[Args, Event, Reply],
) -> Callable[[Callable[[Args, Callable[[Event], None]], Reply]], None]:
    """Registers a handler that also sends events."""

    def register(handler: Callable[[Args, Callable[[Event], None]], Reply]) -> None:
        HANDLERS[call.op] = handler

    return register


def _layout(args: protocol.LayoutArgs) -> Layout:
    return Layout.from_json(args["layout"])


def _is_ours(layout: Layout, token: str) -> bool:
    """Says whether the host is free, or belongs to the stack that has this token."""
    return bool(files.read_json(layout.owner_file).get("token", token) == token)


def _expect_ours(layout: Layout, token: str) -> Layout:
    if not _is_ours(layout, token):
        raise StepError("another stack has taken this host over; use gpunode forget")
    return layout


def _take(layout: Layout, owner: Owner) -> None:
    """Marks the host as this owner's, and as in use, so that `idle` does not park it now."""
    layout.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    files.write_json(layout.owner_file, owner)
    use.hold(layout)
    keeping.keep_code(own_code.archive)


@_answers(protocol.FACTS)
def _facts(args: protocol.FactsArgs) -> Facts:
    from gpunode.node.rpc import facts

    return facts.gather(args)


@_answers(protocol.HARDWARE)
def _hardware(args: protocol.HardwareArgs) -> Hardware:
    from gpunode.node.rpc import facts

    return facts.hardware(_layout(args), args)


@_answers(protocol.SSHD_SETTINGS)
def _sshd_settings(args: protocol.SshdArgs) -> list[protocol.SshdSettings]:
    from gpunode.node.access import tunnel_keys

    return [tunnel_keys.sshd_settings(user, args["ends"]) for user in args["users"]]


@_answers(protocol.BOOT_ID)
def _boot_id(args: protocol.NoArgs) -> str:
    from gpunode.node.system import machine

    return machine.boot_id()


@_answers(protocol.REBOOT)
def _reboot(args: protocol.NoArgs) -> None:
    subprocess.run(["systemctl", "--no-block", "reboot"], capture_output=True, check=False)


@_answers(protocol.CLAIM)
def _claim(args: protocol.ClaimArgs) -> None:
    _take(_layout(args), args["owner"])


@_answers(protocol.RELEASE)
def _release(args: protocol.ReleaseArgs) -> list[str]:
    layout = _layout(args)
    return steps.release(layout, args["node"]) if _is_ours(layout, args["token"]) else []


@_answers(protocol.IS_PARKED)
def _is_parked(args: protocol.LayoutArgs) -> bool:
    return parking.is_parked(_layout(args))


@_answers(protocol.PHASE)
def _phase(args: protocol.LayoutArgs) -> protocol.NodePhase:
    from gpunode.node.rpc import phase

    return phase.of(_layout(args))


@_streams(protocol.DRAIN)
def _drain(args: protocol.DrainArgs, emit: Callable[[protocol.DrainEvent], None]) -> None:
    from gpunode.node.serving import drain

    def sink(stream: str, text: str) -> None:
        emit({"stream": stream, "text": text})

    if not (only := args["only"]):
        drain.whole_node(Layout.choose(os.geteuid() == 0), None, sink)
    elif _is_ours(_layout(only), only["token"]):
        drain.whole_node(_layout(only), only["node"], sink)


@_answers(protocol.PARK)
def _park(args: protocol.TokenArgs) -> None:
    parking.park(_expect_ours(_layout(args), args["token"]))


@_answers(protocol.RESUME)
def _resume(args: protocol.ResumeArgs) -> list[StepRequest]:
    return parking.resume(_layout(args), args["planned"])


@_answers(protocol.EXPECT_PARKING)
def _expect_parking(args: protocol.LayoutArgs) -> None:
    Folder(_layout(args)).expect_parking()


@_answers(protocol.DELIVER_KEY)
def _deliver_key(args: protocol.DeliverKeyArgs) -> None:
    Folder(_expect_ours(_layout(args), args["token"])).deliver(own_code.archive, args["key"])


@_answers(protocol.HOLD)
def _hold(args: protocol.HoldArgs) -> None:
    parking.set_held(_expect_ours(_layout(args), args["token"]), args["is_held"])


@_answers(protocol.WAKE)
def _wake(args: protocol.TokenArgs) -> None:
    parking.wake(_expect_ours(_layout(args), args["token"]))


@_answers(protocol.INTERVALS)
def _intervals(args: protocol.IntervalsArgs) -> list[Interval]:
    return Folder(_expect_ours(_layout(args), args["token"])).intervals(args["intervals"])


@_answers(protocol.PAUSE)
def _pause(args: protocol.PauseArgs) -> None:
    from gpunode.node.router import pausing

    pausing.put(_expect_ours(_layout(args), args["token"]), args["pauses"])


@_answers(protocol.LIMITS)
def _limits(args: protocol.LayoutArgs) -> protocol.LimitsReport:
    return Folder(_layout(args)).report()


@_answers(protocol.CHECK)
def _check(args: protocol.CheckArgs) -> list[str]:
    return runs.check(StepFiles(_layout(args), args["step"]["name"]), args["step"])


@_streams(protocol.RUN)
def _run(args: protocol.RunArgs, emit: Callable[[protocol.RunEvent], None]) -> protocol.RunOutcome:
    layout, step, action = _layout(args), args["step"], args["action"]
    token = args["owner"]["token"]
    stored = StepFiles(layout, step["name"])
    # A renamed node has taken the step over by the time its old name is deleted.
    if action == "remove" and not (
        _is_ours(layout, token) and stored.read().get("node") == step["node"]
    ):
        return {"result": {}}
    if parking.is_parked(_expect_ours(layout, token)) and action != "remove":
        raise StepError("the node is parked; run pulumi up with a refresh")
    _take(layout, args["owner"])
    folder = runs.start_or_join(stored, step, action, args["run_id"], emit)
    joined = folder.name.split("-")[1]
    emit({"run_id": joined})
    start = args["start"] if joined == args["run_id"] else 0
    outcome = runs.follow(stored, folder, start, emit)
    if action == "remove" and outcome.get("result") is not None:
        files.remove(stored.folder)
    if outcome.get("result") is not None:  # a step is done only once a stop cannot undo it
        try:
            keeping.save(layout)
        except StepError:
            if step["kind"] != "limits":  # or the node would be parked before anyone can make room
                raise
    return outcome


@_answers(protocol.STEP_STATES)
def _step_states(args: protocol.LayoutArgs) -> dict[str, protocol.StepState]:
    from gpunode.node.rpc import reports

    return reports.step_states(_layout(args))


@_answers(protocol.START_HEAD)
def _start_head(args: protocol.StepArgs) -> None:
    from gpunode.node.serving import restart

    restart.start_head(_layout(args), args["name"])


@_streams(protocol.LOGS)
def _logs(args: protocol.LogsArgs, emit: Callable[[protocol.LogEvent], None]) -> None:
    from gpunode.node.logs import timeline

    timeline.stream(_layout(args), args, emit)


@_answers(protocol.HEALTH)
def _health(args: protocol.LayoutArgs) -> protocol.Health:
    from gpunode.node.rpc import health

    return health.report(_layout(args))


@_answers(protocol.DESCRIBE)
def _describe(args: protocol.PathArgs) -> protocol.Description:
    return transfer.describe(args["path"])


@_answers(protocol.IS_FOLDER)
def _is_folder(args: protocol.PathArgs) -> bool:
    return transfer.is_folder(args["path"])


@_answers(protocol.READ_CHUNK)
def _read_chunk(args: protocol.ReadChunkArgs) -> str:
    return transfer.read_chunk(args["path"], args["offset"])


@_answers(protocol.WRITE_CHUNK)
def _write_chunk(args: protocol.WriteChunkArgs) -> None:
    transfer.write_chunk(args["path"], args["sha256"], args["offset"], args["data"])


@_answers(protocol.COMMIT)
def _commit(args: protocol.CommitArgs) -> None:
    transfer.commit(args["path"], args["sha256"], args["mode"])


@_answers(protocol.PUT_FILES)
def _put_files(args: protocol.PutFilesArgs) -> None:
    transfer.put_files(args["path"], args["contents"])
