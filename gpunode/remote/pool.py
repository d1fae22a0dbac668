"""Keeps one connection to each node for all threads of a process, and waits for a login."""

import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import tenacity

from gpunode.common import files, host
from gpunode.remote.client import NodeClient
from gpunode.remote.errors import NoLogin, Refused, TurnedAway, Unreachable, WrongHostKey
from gpunode.remote.session import Session
from gpunode.remote.ssh import penalties, route
from gpunode.remote.ssh.key_wait import KeyWait
from gpunode.remote.ssh.link import Link
from gpunode.state.login import Connection, Login

_FAILURE_SECONDS = 15
# What a login on this machine would otherwise lose: the way to programs and to downloads.
_LOCAL_ENVIRONMENT = re.compile(
    r"PATH|LD_LIBRARY_PATH|CONDARC|(SSL_CERT|PIP|UV)_\w+|\w+_CA_BUNDLE|\w+_proxy", re.IGNORECASE
)

T = TypeVar("T")
Progress = Callable[[str], None]


@dataclass
class _Entry:
    lock: threading.RLock = field(default_factory=threading.RLock)
    link: Link | None = None
    sessions: dict[object, Session] = field(default_factory=dict)
    failures: dict[object, tuple[float, NoLogin]] = field(default_factory=dict)

    def attempt(self, key: object, make: Callable[[], T], retry: bool) -> T:
        """Calls `make`, or raises its recent failure again.

        A node's resources all ask at once, and need not each wait for the same failure.
        """
        when, error = self.failures.get(key, (0.0, None))
        # sshd counts these against us, so they are not repeated soon, whoever asks.
        pause = penalties.PAUSE_SECONDS if isinstance(error, Refused | WrongHostKey) else 0
        if error and time.monotonic() - when < (pause if retry else _FAILURE_SECONDS):
            raise error
        try:
            return make()
        except NoLogin as failure:
            self.failures[key] = (time.monotonic(), failure)
            raise


_entries: dict[str, _Entry] = {}


def _entry(login: Login) -> _Entry:
    way = {"address", "key_file", "private_key", "jump", "ssh_config", "local_folder"}
    return _entries.setdefault(files.fingerprint(login.model_dump(include=way)), _Entry())


def link(login: Login, retry: bool = True) -> Link:
    """Returns the open connection to the node, or logs in if it is lost or breaks a pin."""
    entry = _entry(login)
    with entry.lock:
        if current := entry.link:
            pairs = zip(route.pins(current.hops, login), current.host_keys, strict=True)
            if current.is_alive and all(pin in (None, seen) for pin, seen in pairs):
                return current
        entry.link = entry.attempt(login.host_key, lambda: Link(login), retry)
        entry.sessions.clear()
        return entry.link


def session(
    login: Login, python: str, use_sudo: bool, retry: bool = True, bytecode_file: str = ""
) -> Session:
    """Returns the server that this Python runs on the node, and starts it if need be."""
    entry = _entry(login)
    key = (python, use_sudo, login.sudo_password)
    with entry.lock:
        current = link(login, retry)
        if key not in entry.sessions or not entry.sessions[key].is_alive:
            environment = _local_environment() if login.local_folder else {}
            entry.sessions[key] = entry.attempt(
                key, lambda: Session(current, *key, environment, bytecode_file), retry
            )
        return entry.sessions[key]


def client(connection: Connection, retry: bool = True) -> NodeClient:
    """Returns a client of the node, and logs in if need be.

    Without `retry`, a login that failed a moment ago fails again at once.
    """
    saved = host.bytecode_file(connection.layout)
    started = session(connection, connection.python, connection.use_sudo, retry, saved)
    return NodeClient(started, connection.layout, connection.owner)


def _local_environment() -> dict[str, str]:
    settings = Path.home() / ".condarc"
    passed = {
        name: value for name, value in os.environ.items() if _LOCAL_ENVIRONMENT.fullmatch(name)
    }
    return {**({"CONDARC": str(settings)} if settings.exists() else {}), **passed}


def retry_ssh(
    attempt: Callable[[], T],
    login: Login,
    seconds: float,
    progress: Progress,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
    outwaits_penalty: bool = True,
) -> T:
    """Calls `attempt` until it gets a login, and returns its result.

    It waits `seconds` for the port, and longer for a new machine's key or a penalty's end.
    """
    started, key_wait = clock(), KeyWait(clock)
    for_penalty = penalties.LONGEST_SECONDS if seconds and outwaits_penalty else 0
    growing = tenacity.wait_exponential(multiplier=0.25, max=3)

    def may_pass(error: BaseException) -> bool:
        if isinstance(error, Refused) and login.is_new:
            return key_wait.goes_on_after_refusal()
        limit = seconds + (for_penalty if isinstance(error, TurnedAway) else 0)
        return isinstance(error, Unreachable) and clock() - started < limit

    def pause(state: tenacity.RetryCallState) -> float:
        was_refused = state.outcome and isinstance(state.outcome.exception(), Refused)
        return key_wait.pause if was_refused else growing(state)

    def report(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        progress(f"waiting for SSH ({clock() - started:.0f} s): {state.outcome.exception()}")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=pause,
        before_sleep=report,
        sleep=sleep,
    )
    try:
        return retrying(attempt)
    except TurnedAway as error:
        raise TurnedAway(
            f"{error.message.partition('; ')[0]}, still after {clock() - started:.0f} s; "
            "stop what else fails to log in from this address, and try again"
        ) from None
    except Unreachable as error:
        fix = "check that it is on, or retire it with gpunode forget"
        if login.is_rented:
            fix = "check gpunode:allow_from, and the machine in its cloud's console"
        raise Unreachable(f"{error}, after {clock() - started:.0f} s; {fix}") from None
