"""Starts `gpunode.node.rpc.server` on a node, and carries many calls at once over one channel."""

import contextlib
import itertools
import json
import shlex
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from gpunode.common.errors import GpunodeError
from gpunode.common.protocol import Request, Response
from gpunode.node.rpc import loader
from gpunode.preflight.login_checks import sudo_fix
from gpunode.remote import bundle, sudo
from gpunode.remote.errors import NodeError, Refused, Unreachable
from gpunode.remote.ssh.link import BROKEN, Link

SILENCE_SECONDS = 20  # ten of the server's heartbeats
_START_SECONDS = 60
_ENTRY = "gpunode.node.rpc.entry"
_PROMPT = "gpunode-wants-the-password:"

_OnEvent = Callable[[Any], None]


class Session:
    """The server that runs on a node for one login. `gpunode.remote.client` makes its calls."""

    def __init__(
        self,
        link: Link,
        python: str,
        use_sudo: bool,
        password: str | None,
        environment: Mapping[str, str],
        bytecode_file: str,
    ) -> None:
        self._link = link
        self._ids = itertools.count()
        self._pending: dict[int, tuple[Future[object], _OnEvent | None]] = {}
        self._ended: GpunodeError | None = None
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        prefix = (["sudo", "-S", "-p", _PROMPT] if password else ["sudo", "-n"]) if use_sudo else []
        command = shlex.join([*prefix, python, *loader.OPTIONS])
        self._channel = link.start(command)
        try:
            with link.watched():
                failure = self._await_python(password)
                if use_sudo and sudo.wants_a_terminal(failure):
                    self.close()
                    self._channel = link.start(sudo.with_terminal(python, command))
                    failure = self._await_python(password)
                if failure:
                    fix = sudo_fix(failure, bool(password)) if use_sudo else "install it again"
                    raise Refused(f"Python did not start ({failure}); {fix}")
                self._channel.set_combine_stderr(False)
                self._channel.sendall(loader.payload(bundle.archive(), _ENTRY, bytecode_file))
                self._channel.sendall(json.dumps(dict(environment)).encode() + b"\n")
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._ended is None and self._link.is_alive

    def close(self) -> None:
        with contextlib.suppress(*BROKEN):
            self._channel.close()

    def request(self, op: str, args: object, on_event: _OnEvent | None) -> object:
        """Sends a request and waits for its result. `on_event` is called from another thread."""
        future: Future[object] = Future()
        with self._lock:
            if self._ended:
                raise self._ended
            number = next(self._ids)
            self._pending[number] = (future, on_event)
        request: Request = {"id": number, "op": op, "args": args}
        line = json.dumps(request).encode() + b"\n"
        with self._sending, self._link.watched():
            self._channel.sendall(line)
        return future.result()

    def _await_python(self, password: str | None) -> str | None:
        """Waits until Python is ready on the node, or returns why it did not start."""
        # The password is sent only when sudo asks: else Python would read it.
        self._channel.settimeout(_START_SECONDS)
        seen, asked = b"", False
        while f"{loader.READY}\n".encode() not in seen:
            if not (data := self._channel.recv(1 << 16)):
                if not self._link.is_alive:
                    raise EOFError("closed")
                return sudo.complaint(seen.decode(errors="replace").splitlines()) or "no output"
            seen += data
            if password and _PROMPT.encode() in seen:
                if asked:
                    raise Refused("sudo refuses the password; correct the secret of sudo_password")
                self._channel.sendall(password.encode() + b"\n")
                seen, asked = b"", True
        return None

    def _listen(self) -> None:
        error: GpunodeError = Unreachable(f"the connection to {self._link.hops[-1]} was lost")
        rest = bytearray()
        try:
            with self._link.watched():
                while data := self._channel.recv(1 << 20):
                    self._channel.settimeout(SILENCE_SECONDS)
                    rest += data
                    if b"\n" in data:
                        *lines, rest = rest.split(b"\n")
                        for line in lines:
                            self._dispatch(json.loads(line))
                if self._channel.recv_stderr_ready():
                    said = self._channel.recv_stderr(1 << 16).decode(errors="replace").splitlines()
                    error = NodeError("gpunode's helper on the node ended; try again", said[-15:])
        except Unreachable as lost:
            error = lost
        finally:
            with self._lock:
                self._ended, pending, self._pending = error, self._pending, {}
            for future, _ in pending.values():
                future.set_exception(error)

    def _dispatch(self, message: Response) -> None:
        if not (entry := self._pending.get(message.get("id", -1))):
            return
        future, on_event = entry
        try:
            if (failure := message.get("error")) is not None:
                raise NodeError(failure, message["log"])
            if (event := message.get("event")) is not None:
                if on_event:
                    on_event(event)
                return
            future.set_result(message["result"])
        except Exception as error:
            future.set_exception(error)
        with self._lock:
            del self._pending[message["id"]]
