"""Runs ssh so that it ends with this process, however that ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpunode.remote.ssh.windows_job import Job

# A second process waits for the end of a pipe that we alone hold. It then removes the key's folder
# and ends its process group, which has ssh and those for the jump hosts. Each stream takes
# one of ssh's open files, of which macOS starts with 256.
_GUARDED = """\
{ [ "$(ulimit -n)" -ge 10240 ] || ulimit -S -n 10240 || ulimit -S -n "$(ulimit -Hn)"; } 2>/dev/null
exec 3<&0 </dev/null
(trap '' HUP INT TERM; read -r _ <&3; rm -rf -- "$0"; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


class Child:
    """Holds a running ssh. `folder` is removed if this process dies, where the system allows."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        is_posix = sys.platform != "win32"
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, str(folder), *command] if is_posix else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            # ssh reaches a jump host through the user's shell, which may be nologin.
            env={**os.environ, "SHELL": "/bin/sh"} if is_posix else None,
            start_new_session=is_posix,
        )
        if sys.platform == "win32":
            self._job = Job(self._process.pid)
        threading.Thread(target=self._end_the_rest, daemon=True).start()

    def _end_the_rest(self) -> None:
        """Ends a ProxyCommand that outlives ssh, since it would keep the log open."""
        while self.is_alive:
            time.sleep(1)
        self.end()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def lines(self) -> Iterator[str]:
        """Yields what it logs, until it ends."""
        assert self._process.stderr
        for line in self._process.stderr:
            yield line.decode(errors="replace").strip()

    def end(self) -> None:
        """Ends it. Any thread may call this."""
        if sys.platform == "win32":
            self._job.end()
            self._process.kill()
        elif self.is_alive:  # later, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        """Ends it and waits for that. The thread that reads `lines` calls this."""
        self.end()
        with self._process:
            pass
        if sys.platform == "win32":
            self._job.close()
