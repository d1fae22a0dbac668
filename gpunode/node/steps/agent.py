"""Installs one of the user's agents, checks it, runs it as a service, and waits for it to join."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from gpunode.common import files
from gpunode.common.agent_files import JOIN_TOKEN
from gpunode.common.params.agent import AgentResult
from gpunode.common.step_errors import NeedsFiles, StepError, Stopped
from gpunode.node import services
from gpunode.node.agents import agent_data, joining
from gpunode.node.agents.agent_job import AgentJob, place_of
from gpunode.node.agents.agent_output import Output, log_files
from gpunode.node.job.code import StepCode
from gpunode.node.job.context import Finished, Job, strict_shell
from gpunode.node.lasting import mount
from gpunode.node.system import accounts, placed_files

_SETTLING_SECONDS = 3  # a program that ends within them has not started
_SCRIPT_SECONDS = 120


class _Late(StepError):
    """The agent has not joined in time. It is left running, since it may yet do so."""


def _user(job: AgentJob) -> str:
    return "root" if job.params.get("sudo") else accounts.AGENT


def _environment(job: AgentJob) -> dict[str, str]:
    return {"HOME": str(place_of(job).data), **job.params["env"], **job.secrets["env"]}


def _wanted_files(job: AgentJob) -> dict[Path, tuple[str, int]]:
    place, params = place_of(job), job.params
    wanted = {
        Path(place.folder, name): (
            job.secrets["files"].get(name) or file.get("text", ""),
            int(file["mode"], 8),
        )
        for name, file in params["files"].items()
    }
    if certificate := params.get("certificate"):
        wanted[Path(place.certificate)] = (certificate, 0o644)
        wanted[Path(place.key)] = (job.secrets["key"], 0o600)
    if authority := params.get("authority"):
        wanted[Path(place.authority)] = (authority, 0o644)
    return wanted


def _service_problems(job: AgentJob) -> list[str]:
    return services.manager(job.layout).problems(job.name)


def check(job: AgentJob) -> list[str]:
    drift = files.differing(job.remembered["files"])
    for path, (_, mode) in _wanted_files(job).items():
        if path.exists() and path.stat().st_mode & 0o7777 != mode:
            drift.append(f"{path} has another mode")
    return drift + _service_problems(job)


def _upload(job: AgentJob) -> Path | None:
    """Returns the program that the operator has sent, or None if the one in place is right."""
    binary, program = job.params["binary"], Path(place_of(job).program)
    before = job.previous_params
    is_same = before is not None and before["binary"] == binary
    known = job.remembered.get("files", {}).get(str(program))
    if binary.get("path") or (is_same and known and files.checksum_if_present(program) == known):
        return None
    upload = job.layout.inbox / f"{job.name}-{files.fingerprint(binary)}-{platform.machine()}"
    if not upload.exists():
        raise NeedsFiles([upload.name])
    return upload


def _program(job: AgentJob) -> str:
    if not (path := job.params["binary"].get("path")):
        return str(place_of(job).program)
    if not (found := shutil.which(Path(path).expanduser())):
        raise StepError(f"{path} is no program on the node; correct binary.path")
    return os.path.abspath(found)


@contextlib.contextmanager
def _undone_on_failure(paths: list[Path]) -> Iterator[None]:
    """Puts these files back if the block fails.

    Otherwise the agent that runs would find, at its next start, settings that failed their checks.
    """
    copies = {path: path.with_name(f".gpunode-before-{path.name}") for path in paths}
    for path, copy in copies.items():
        copy.unlink(missing_ok=True)
        if os.path.lexists(path):
            os.link(path, copy, follow_symlinks=False)
    try:
        yield
    except BaseException:
        for path, copy in copies.items():
            if os.path.lexists(copy):
                os.replace(copy, path)
            else:
                path.unlink(missing_ok=True)
        raise
    finally:
        for copy in copies.values():
            copy.unlink(missing_ok=True)


def _script(job: AgentJob, text: str, logged: bool) -> Finished:
    # In a variable, since a command line is public.
    env = {**_environment(job), "GPUNODE_SCRIPT": text, "GPUNODE_BINARY": _program(job)}
    account = accounts.find(_user(job)) if job.layout.privileged else None
    runner: Job = job if logged else Job(job.layout, job.name, {}, job.secrets, {}, {})
    # An answer is put on one line, and without the script's complaints.
    start = 'eval "$GPUNODE_SCRIPT"' + ("" if logged else " 2>/dev/null | tr '\\r\\n' '  '")
    try:
        return runner.attempt(
            [*strict_shell(), "-c", start],
            env=env,
            account=account,
            cwd=Path(place_of(job).data),
            timeout=_SCRIPT_SECONDS,
        )
    except Stopped:
        raise
    except StepError as error:
        return Finished(124, [str(error)])


def _verify(job: AgentJob) -> None:
    for number, text in enumerate(job.params.get("verify", ()), 1):
        status, tail = _script(job, text, logged=True)
        if status:
            shown = text.strip().partition("\n")[0][:80]
            raise StepError(
                f"its check {number} ({shown}) failed with status {status}, so it was not "
                f"{'restarted' if job.record else 'started'}; mend its files or verify",
                tail,
            )


def _put_in_place(job: AgentJob, upload: Path | None) -> bool:
    """Writes the program and the files, and verifies them. Returns whether anything changed."""
    wanted, program = _wanted_files(job), Path(place_of(job).program)
    for path in wanted:
        mount.expect_private(path)
    owner = accounts.owner(job.layout, _user(job))
    sums = {path: hashlib.sha256(text.encode()).hexdigest() for path, (text, _) in wanted.items()}
    changing = [*wanted, *([program] if upload else [])]
    with placed_files.writing(job, sums), _undone_on_failure(changing):
        if upload:
            program.parent.mkdir(parents=True, exist_ok=True)
            upload.chmod(0o755)
            os.replace(upload, program)
        changed = [files.write(path, text, mode, owner) for path, (text, mode) in wanted.items()]
        _verify(job)
    placed_files.release(job, kept=wanted, spares_edits=False)
    return bool(upload) or any(changed)


def _member(job: AgentJob) -> joining.Member:
    join, reasons = job.params["join"], []
    if script := join.get("run"):
        status, tail = _script(job, script, logged=False)
        if status:
            raise joining.NotJoined(f"join.run ends with status {status}")
        return joining.read_answer("\n".join(tail), join)
    for url in job.params["join_urls"]:
        try:
            token = job.secrets["env"].get(JOIN_TOKEN)
            return joining.read_answer(joining.ask(url, place_of(job), job.params, token), join)
        except joining.NotJoined as reason:
            reasons.append(str(reason))
    raise joining.NotJoined("; ".join(reasons))


def _await_joining(job: AgentJob, manager: services.Manager, output: Output) -> str | None:
    pid, started, node = manager.pid(job.name), time.monotonic(), job.params["node"]
    while True:
        time.sleep(0.5)
        member, why, waited = None, "", time.monotonic() - started
        try:
            member = _member(job) if job.params.get("join") else None
        except joining.NotJoined as reason:
            why = str(reason)
        if manager.has_died(job.name, pid):
            raise StepError("it ended after its start; mend its command or files", output.pass_on())
        if member and member.name != node:
            raise StepError(
                f"it joined as {member.name[:100]!r}, and this node is {node}, so it is stopped; "
                "give it {{ node }} as its name, and remove the other from the control plane",
                output.pass_on(),
            )
        tail = output.pass_on()
        if not why and waited >= _SETTLING_SECONDS:
            return member.id if member else None
        if why and waited > job.context["join"]:
            raise _Late(
                f"it runs, and has not joined after {waited:.0f} s ({why}); "
                "check its token and the control plane, or raise timeouts.join",
                tail,
            )
        job.progress(f"waiting for it to join ({waited:.0f} s){f': {why}' if why else ''}")


def apply(job: AgentJob) -> AgentResult:
    upload = _upload(job)
    accounts.ensure(job, _user(job))
    with agent_data.inherited(job, stays_after=(_Late, Stopped)):
        return _start(job, upload)


def _start(job: AgentJob, upload: Path | None) -> AgentResult:
    place, manager, user = place_of(job), services.manager(job.layout), _user(job)
    data = accounts.private_folder(job.layout, Path(place.data), user)
    Path(place.folder).mkdir(exist_ok=True)
    has_changed = _put_in_place(job, upload)
    command = [_program(job), *job.params["arguments"]]
    # A change in this file restarts it, also after a run that was cut off.
    read = {
        manager.folder(job.name) / "files": files.fingerprint(sorted(_wanted_files(job).values()))
    }
    service = services.Service(job.name, command, _environment(job), data, read, True, user=user)
    output = Output(job)
    if not manager.converge(job, service) and has_changed:
        manager.restart(job, job.name)
    try:
        joined = _await_joining(job, manager, output)
    except (_Late, Stopped):
        raise
    except StepError:
        manager.unregister(job, job.name)
        raise
    watched = [*_wanted_files(job), manager.script(job.name), manager.definition(job.name)]
    watched += [] if job.params["binary"].get("path") else [Path(place.program)]
    job.memory["files"] = files.checksums(watched)
    if joined:
        job.sink("result", job.mask(f"{job.params['name']} has joined, with the id {joined}"))
    return {"id": joined and job.mask(joined)}


def remove(job: AgentJob) -> None:
    services.manager(job.layout).remove(job, job.name)
    placed_files.release(job, spares_edits=False)
    agent_data.remove(job)


CODE = StepCode(
    check, apply, remove, is_interruptible=True, status=_service_problems, log_files=log_files
)
