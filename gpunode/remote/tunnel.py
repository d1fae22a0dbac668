"""Forwards loopback ports to a node with OpenSSH's client, and starts it again when it has ended.

A router's node runs this too, so it imports nothing beyond pydantic.
"""

import collections
import contextlib
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from gpunode.common.errors import GpunodeError
from gpunode.remote.errors import NoLogin, PortTaken, Refused, TooManyKeys, Unreachable
from gpunode.remote.ssh import complaints, openssh, penalties
from gpunode.remote.ssh.child import Child
from gpunode.state.login import Login

# ssh gives up after 15 s in which nothing at all has arrived. A full uplink delays the answers to
# its probes, but any running answer counts as well, and so does sshd's receipt for each 100 kB.
_SETTINGS = ("ServerAliveInterval 3", "ServerAliveCountMax 4", "ConnectTimeout 15")
_OPTIONS = ("-N", "-o", "ExitOnForwardFailure=yes", "-o", "LogLevel=DEBUG1")
_AT_THE_NODE = "debug1: Authenticating to "
_IS_OPEN = "debug1: Entering interactive session"  # it follows the login and the listening
_LONGEST_PAUSE, _LONGEST_AFTER_REFUSAL = 3, 30

# When each address may be asked again. sshd adds up the refusals of all our tunnels.
_next_login: dict[str, float] = {}
_booking = threading.Lock()


def free_port(port: int = 0) -> int:
    """Returns `port`, or one that the system picks. It fails if another program listens there."""
    with socket.socket() as probe:
        if sys.platform != "win32":  # there it would hide that the port is taken
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise complaints.port_taken(port, error.strerror or str(error)) from None
        return int(probe.getsockname()[1])


def _place(login: Login) -> tuple[object, ...]:
    return login.address, login.host_key, login.jump, login.local_folder


def _pause(login: Login, error: GpunodeError, failures: int) -> float:
    doubled = 2.0 ** min(failures, 8)
    if isinstance(error, Unreachable | PortTaken):
        return min(doubled / 4, _LONGEST_PAUSE)
    pause = min(penalties.PAUSE_SECONDS * doubled, _LONGEST_AFTER_REFUSAL)
    with _booking:
        now = time.monotonic()
        turn = max(now + pause, _next_login.get(login.address, 0) + penalties.PAUSE_SECONDS)
        _next_login[login.address] = turn
    return turn - now


class Tunnel:
    """Forwards while its `with` block lasts. Entering it does not wait for the login.

    With `local_port` 0 it picks a port, and another if that gets taken, so read `local_port` after
    `is_open`. `more` has further ports of the node, by their local ones. `report` gets news of the
    connection, from another thread.
    """

    def __init__(
        self,
        login: Login,
        port: int,
        local_port: int,
        report: Callable[[str], None],
        more: Mapping[int, int] | None = None,
    ) -> None:
        openssh.expect_program()
        self._login, self._port, self._more = login, port, dict(more or {})
        self._report, self._reported = report, ""
        self._picks_port = not local_port
        self.local_port = free_port(local_port)
        for other in self._more:
            free_port(other)
        self._changed = threading.Condition()  # it guards the next five
        self._child: Child | None = None
        self._listens = self._is_closed = self._is_outdated = False
        self._error: GpunodeError | None = None
        self._named_only: set[bool] = set()
        self._thread = threading.Thread(target=self._keep_open, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._is_closed = True
            self._interrupt()
        self._thread.join()

    @property
    def is_open(self) -> bool:
        """Says whether our ssh holds the local port. At any other time a stranger may."""
        child = self._child
        return bool(self._listens and child and child.is_alive)

    @property
    def problem(self) -> str | None:
        """Says why it is not open. It is None while it is, and until the first try has ended."""
        error = self._error
        return error.message if error else None

    def wait(self, seconds: float, or_problem: bool = False) -> bool:
        """Waits until it is open, or with `or_problem` until a try fails. Returns `is_open`."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.is_open or self._is_closed or (or_problem and self._error), seconds
            )
        return self.is_open

    def follow(self, login: Login) -> None:
        """Uses this login from now on. A connection to the same machine and address stays."""
        with self._changed:
            former, self._login = self._login, login
            if _place(former) != _place(login) or (former != login and not self.is_open):
                self._error = None
                self._interrupt()

    def _interrupt(self) -> None:
        self._is_outdated, self._listens = True, False
        if self._child:
            self._child.end()
        self._changed.notify_all()

    def _tell(self, text: str) -> None:
        if text != self._reported:
            self._reported = text
            self._report(text)

    def _keep_open(self) -> None:
        failures = 0
        while True:
            with self._changed:
                if self._is_closed:
                    return
                login, self._is_outdated = self._login, False
            started, narrowed = time.monotonic(), len(self._named_only)
            try:
                error: GpunodeError = self._run(login)
            except GpunodeError as failure:
                error = failure
            except OSError as failure:
                error = Unreachable(f"ssh cannot be started ({failure})")
            with self._changed:
                if self._is_outdated or len(self._named_only) > narrowed:
                    failures = 0
                    continue
                self._error = error
                self._changed.notify_all()
            self._tell(error.message)
            if not isinstance(error, Refused) and time.monotonic() - started > 60:
                failures = 0
            pause, failures = _pause(login, error, failures), failures + 1
            with self._changed:
                if self._changed.wait_for(lambda: self._is_outdated, pause):
                    failures = 0

    def _forwards(self) -> list[str]:
        """Returns ssh's options for the ports, if those are free. A login would else be in vain."""
        try:
            free_port(self.local_port)
        except PortTaken:
            if not self._picks_port:
                raise
            self.local_port = free_port()
        ports = {self.local_port: self._port, **{free_port(n): p for n, p in self._more.items()}}
        return [f"-L127.0.0.1:{local}:127.0.0.1:{port}" for local, port in ports.items()]

    def _run(self, login: Login) -> NoLogin:
        """Runs one ssh to its end, and returns the reason for that."""
        # BatchMode would also keep ssh from the user's program that asks for passphrases.
        settings = [*_SETTINGS, f"BatchMode {'no' if openssh.askpass() else 'yes'}"]
        options = [*_OPTIONS, *self._forwards()]
        with contextlib.ExitStack() as key_files:
            line = key_files.enter_context(
                openssh.command(login, options, settings, self._named_only)
            )
            with self._changed:
                child = self._child = Child(line, openssh.folder_of(line))
                if self._is_outdated:
                    child.end()
            try:
                return self._watch(child, login, key_files.close)
            finally:
                self._listens = False
                child.close()

    def _watch(self, child: Child, login: Login, remove_files: Callable[[], None]) -> NoLogin:
        where = login.address + (f" (or its jump host {login.jump})" if login.jump else "")
        said = collections.deque[str](maxlen=200)
        was_open = reached_the_node = False
        for line in child.lines():
            if not was_open and line.startswith(_IS_OPEN):
                was_open = True
                said.clear()
                remove_files()  # so that no key lies on the disk for long
                with self._changed:
                    self._listens, self._error = not self._is_outdated, None
                    self._changed.notify_all()
                if self._reported:
                    self._tell("connected again")
            elif was_open and (refusal := complaints.of_channel(login.address, line)):
                self._tell(refusal.message)
            else:
                reached_the_node = reached_the_node or line.startswith(_AT_THE_NODE)
                said.append(line)
        error = complaints.of_exit(login.address if reached_the_node else where, said, was_open)
        if isinstance(error, TooManyKeys):
            self._named_only.add(reached_the_node)
        return error
