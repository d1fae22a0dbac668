"""Runs a step on a node, and stays with it through lost connections."""

import contextlib
import functools
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gpunode.common import urls
from gpunode.common.errors import GpunodeError
from gpunode.common.params.router import archive_name
from gpunode.common.params.step import StepRequest
from gpunode.common.protocol import RunEvent
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import Uploads
from gpunode.remote import pool, router_code
from gpunode.remote.client import NodeClient
from gpunode.remote.errors import NodeError, NoLogin, Unreachable
from gpunode.remote.examine import operator_micromamba
from gpunode.remote.files import copy, uploads
from gpunode.remote.ssh.link import Link
from gpunode.state.login import Connection

_MOST_LOSSES = 20  # in a row, with no new line between them

_uploading: dict[object, threading.Lock] = {}  # several steps of a node may need one file

Report = Callable[[str, str], None]  # a stream's name, and a line


class _Run:
    """Our place in one run. Asking the node again with its id joins it, and starts nothing."""

    def __init__(self, report: Report) -> None:
        self.id = secrets.token_hex(8)
        self.next_record = 0
        self.losses = 0
        self._report = report

    def take(self, event: RunEvent) -> None:
        if event.get("run_id", self.id) != self.id:
            self.id, self.next_record = event["run_id"], 0
            self._report("note", "joining the run that is still under way")
        if waiting := event.get("waiting"):
            self._report("progress", waiting)
        for record in event.get("records", ()):
            self.next_record, self.losses = record["n"] + 1, 0
            self._report(record["stream"], record["text"])


def check(connection: Connection, step: StepRequest) -> list[str]:
    """Returns how the node differs from what the step left there."""
    return pool.client(connection, retry=False).check(step)


def run(
    connection: Connection, step: StepRequest, action: str, patience: float, report: Report
) -> Mapping[str, object]:
    """Runs a step to its end, and returns its result.

    `action` is `apply`, `remove`, or a cluster's phase. Where the step asks for a file, a reboot
    or a fresh login, this sees to it and runs the step again.
    """
    step = step | {"context": step["context"] | {"operator_micromamba": operator_micromamba()}}
    current = _Run(report)
    needed: list[str] = []
    unsent: set[str] = set()  # so that a lost connection does not start the sending over

    def progress(text: str) -> None:
        report("progress", text)

    while True:
        node = pool.retry_ssh(lambda: pool.client(connection), connection, patience, progress)
        try:
            _send(step, unsent, node, f"{connection.layout['root']}/state/inbox", progress)
            outcome = node.run(step, action, current.id, current.next_record, current.take)
        except Unreachable as error:
            current.losses += 1
            if current.losses > _MOST_LOSSES:
                raise
            report("note", f"{error}; connecting again")
            continue
        if (failure := outcome.get("error")) is not None:
            raise NodeError(failure, outcome["log"])
        if (result := outcome.get("result")) is not None:
            return result
        if outcome.get("reboot", False):
            _reboot(connection, step["context"]["boot"], report)
            current = _Run(report)
            continue
        if (token := outcome.get("login")) is not None:
            _log_in_anew(connection, step["context"]["confirm"], report)
            step["context"]["confirmed"], current = token, _Run(report)
            continue
        if outcome["needs"] == needed:
            raise NodeError(f"the node does not keep the upload {needed[0]}; check its disk")
        needed, unsent, current = outcome["needs"], set(outcome["needs"]), _Run(report)


def _send(
    step: StepRequest,
    unsent: set[str],
    node: NodeClient,
    inbox: str,
    progress: Callable[[str], None],
) -> None:
    """Puts files in the node's inbox, and takes each out of `unsent` once it is there."""
    if unsent and kinds.named(step["kind"]).uploads is Uploads.FILES:
        uploads.send(step, unsent, node.files, inbox, progress)
    for name in sorted(unsent):
        lock = _uploading.setdefault((node.session, inbox, name), threading.Lock())
        with lock, _upload(step, name) as path:
            copy.copy_file(copy.here, path, node.files, f"{inbox}/{name}", progress)
        unsent.remove(name)


def _log_in_anew(connection: Connection, seconds: float, report: Report) -> None:
    """Proves that SSH still works. The pooled login cannot: a firewall lets open ones go on."""

    def log_in() -> None:
        with contextlib.closing(Link(connection)) as link:
            link.run("true", "")

    report("note", "confirming the change with a fresh login")
    progress = functools.partial(report, "progress")
    try:
        pool.retry_ssh(log_in, connection, seconds / 2, progress, outwaits_penalty=False)
    except NoLogin as error:
        raise NodeError(
            f"no fresh login confirmed the change ({error.message.partition(';')[0]}), "
            f"so it undoes itself within {seconds:g} s; see what keeps SSH out"
        ) from None


def _reboot(connection: Connection, seconds: float, report: Report) -> None:
    report("note", "rebooting")
    before, started = pool.client(connection).boot_id(), time.monotonic()
    with contextlib.suppress(GpunodeError):  # it may go down before it answers
        pool.client(connection).reboot()
    while (waited := time.monotonic() - started) < seconds:
        time.sleep(2)
        with contextlib.suppress(GpunodeError):  # while it boots, it also refuses logins
            if pool.client(connection).boot_id() != before:
                return
        report("progress", f"waiting for the reboot ({waited:.0f} s)")
    raise Unreachable(
        "the node is not back from its reboot; see its console, or raise timeouts.boot"
    )


def _agents_program(step: StepRequest, machine: str) -> str:
    from gpunode.remote import binaries  # late, since it imports httpx

    binary = urls.revealed(kinds.AGENT.params_of(step)["binary"], step["secrets"].get("urls", {}))
    return str(binaries.program(binary, kinds.AGENT.context_of(step), machine))


@contextlib.contextmanager
def _upload(step: StepRequest, name: str) -> Iterator[str]:
    """Yields the path of the file that the node asks for. The router's code is packed for it."""
    if not (kinds.ROUTER.matches(step) and name == archive_name(router_code.fingerprint())):
        yield _local_file(step, name)
        return
    with tempfile.TemporaryDirectory(prefix="gpunode-") as folder:
        (path := Path(folder, name)).write_bytes(router_code.archive())
        yield str(path)


def _local_file(step: StepRequest, name: str) -> str:
    """Finds the file that the node asks for. It gets only what this step was going to send."""
    if name == "micromamba" and (program := shutil.which(name)):
        return program
    if kinds.named(step["kind"]).uploads is Uploads.PROGRAM:
        return _agents_program(step, machine=name.split("-")[-1])
    raise NodeError(f"the node asks for {name}, which is no file of this step; run pulumi up again")
