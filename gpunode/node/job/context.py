"""What a step's code works with: its parameters, its log, and a way to run programs."""

from __future__ import annotations

import contextlib
import os
import pwd
import selectors
import shutil
import signal
import subprocess
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, cast

from gpunode.common import urls
from gpunode.common.lines import Line, LineSplitter, Masker
from gpunode.common.params.step import Context, Secrets, StepRecord
from gpunode.common.step_errors import StepError, Stopped
from gpunode.node.layout import Layout
from gpunode.node.system import locks

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    P = TypeVar("P", covariant=True, default=object)
    C = TypeVar("C", covariant=True, bound=Context, default=Context)
    S = TypeVar("S", covariant=True, bound=Secrets, default=Secrets)
    M = TypeVar("M", covariant=True, default=object)
    R = TypeVar("R", covariant=True, default=object)
else:  # Python 3.9 has no defaults for type variables
    from typing import TypeVar

    P, C, S, M, R = map(TypeVar, "PCSMR")

TAIL_LINES = 15
_DRAIN_SECONDS = 2

Command = Sequence["str | Path"]
Sink = Callable[[str, str], None]  # takes the name of a stream, and a line for it


def discard(stream: str, text: str) -> None:
    """Serves as the sink of a job that has no log."""


class Finished(NamedTuple):
    status: int
    tail: list[str]


def switch_to(account: pwd.struct_passwd | None) -> dict[str, Any]:
    """Returns the arguments that make `subprocess` run a program as `account`."""
    if account is None or account.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}


def strict_shell() -> list[str]:
    """Returns the shell for users' scripts, which stops at the first command that fails."""
    return [bash, "-eo", "pipefail"] if (bash := shutil.which("bash")) else ["sh", "-e"]


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for inner in value.values():
            yield from _strings(inner)
    elif isinstance(value, str):
        yield value


class Job(Generic[P, C, S, M, R]):
    """One run of a step, typed by its parameters, context, secrets, memory and result.

    Code that serves any step takes a bare `Job`, which shows only what all steps share.
    """

    if not TYPE_CHECKING:  # so that the last types may be left out at run time too
        __class_getitem__ = classmethod(types.GenericAlias)

    def __init__(
        self,
        layout: Layout,
        name: str,
        params: Mapping[str, object],
        secrets: Secrets,
        context: Context,
        record: StepRecord,
        sink: Sink = discard,
    ) -> None:
        """`record` is that of the last run that succeeded, and empty if there was none."""
        self.layout, self.name, self.record, self.sink = layout, name, record, sink
        # The step's kind has chosen the code, and with it these types.
        self.params, self.secrets, self.context = (
            cast(P, params),
            cast(S, secrets),
            cast(C, context),
        )
        self.memory = cast(M, {})  # goes into the next record, and comes back as `remembered`
        self.mask = Masker(_strings(secrets))
        self.stopping = threading.Event()  # stands in for the signal, in a second thread
        urls.learn(dict(secrets))

    @property
    def remembered(self) -> M:
        """Returns a copy of the last good run's `memory`, which is empty if there was none."""
        return cast(M, dict(self.record.get("memory", {})))

    @property
    def previous_params(self) -> P | None:
        return cast("P | None", self.record.get("params"))

    @property
    def previous_result(self) -> R | None:
        return cast("R | None", self.record.get("result"))

    def note(self, text: str) -> None:
        self.sink("note", self.mask(text))

    def warn(self, text: str) -> None:
        self.sink("warning", self.mask(text))

    def progress(self, text: str) -> None:
        self.sink("progress", self.mask(text))

    def exclusively(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Holds the lock called `name`, which keeps the node's other steps away from that thing."""
        path = self.layout.state / "locks" / name
        return locks.holding(path, lambda: self.progress(f"waiting for {name}"))

    def run(self, command: Command, failure: str, **options: Any) -> list[str]:
        """Runs a program as `attempt` does, and fails the step if its exit status is not 0."""
        status, tail = self.attempt(command, **options)
        if status:
            raise StepError(f"{failure} (exit status {status})", tail)
        return tail

    def attempt(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        account: pwd.struct_passwd | None = None,
        cwd: str | Path = "/",
        timeout: float = float("inf"),
    ) -> Finished:
        """Runs a program with its output in the log. `env` adds to the current environment."""
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **(env or {})},
                cwd=cwd,
                start_new_session=True,
                **switch_to(account),
            )
        except OSError as error:
            return Finished(127, [f"{command[0]}: {error.strerror}"])
        tail: deque[str] = deque(maxlen=TAIL_LINES)
        with process:
            try:
                for stream, line in self._output(process, time.monotonic() + timeout):
                    self.sink("progress" if line.progress else stream, line.text)
                    if not line.progress:
                        tail.append(line.text)
            except BaseException:
                kill_group(process)
                raise
        return Finished(process.returncode, list(tail))

    def _output(self, process: subprocess.Popen[bytes], end: float) -> Iterator[tuple[str, Line]]:
        splitters = {"out": LineSplitter(self.mask), "err": LineSplitter(self.mask)}
        with selectors.DefaultSelector() as selector:
            for stream, pipe in (("out", process.stdout), ("err", process.stderr)):
                assert pipe
                selector.register(pipe, selectors.EVENT_READ, stream)
            # A program left running in the background may hold the pipes open for ever.
            drained = float("inf")
            while time.monotonic() < drained:
                ended = process.poll() is not None
                if ended:
                    drained = min(drained, time.monotonic() + _DRAIN_SECONDS)
                elif self.stopping.is_set():
                    raise Stopped("it was stopped on the node")
                elif time.monotonic() > end:
                    raise StepError("a command did not finish in time")
                events = selector.select(0 if ended else 0.1 if selector.get_map() else 0.005)
                if ended and not events:
                    break
                for key, _ in events:
                    if data := os.read(key.fd, 1 << 16):
                        yield from ((key.data, line) for line in splitters[key.data].feed(data))
                    else:
                        selector.unregister(key.fileobj)
        for stream, splitter in splitters.items():
            yield from ((stream, line) for line in splitter.finish())


# A job whose kind is known only at run time. The kind's name chooses both the code and its types.
AnyJob = Job[Any, Any, Any, Any, Any]


def output_of(*command: str | Path, timeout: float = 30) -> Finished:
    """Runs a program without logging it. The result's `tail` holds all that it printed."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finished(127, [str(error)])
    return Finished(done.returncode, done.stdout.decode(errors="replace").splitlines())
