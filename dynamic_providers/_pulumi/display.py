"""Finds out how Pulumi shows a resource's row, which it tells no provider."""

import contextlib
import functools
import os
from pathlib import Path

_PROCESSES = Path("/proc")
_MOST_ANCESTORS = 4  # a script or a language host may stand between Pulumi and a provider


def _is_on_a_terminal(process: Path) -> bool:
    is_refused = b"--non-interactive" in (process / "cmdline").read_bytes().split(b"\0")
    streams = (os.readlink(process / "fd" / number) for number in "01")
    return not is_refused and all(s.startswith(("/dev/pts/", "/dev/tty")) for s in streams)


@functools.cache
def redraws_rows() -> bool:
    """Says whether a row is redrawn in place. Else each update of it is a line of its own.

    Only Linux shows another process's streams. Elsewhere, only CI is known to have no terminal.
    """
    if os.environ.get("CI", "") not in ("", "0", "false") or os.environ.get("TERM") == "dumb":
        return False
    process = _PROCESSES / str(os.getppid())
    with contextlib.suppress(OSError):
        for _ in range(_MOST_ANCESTORS):
            if (process / "comm").read_text().strip() == "pulumi":
                return _is_on_a_terminal(process)
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = _PROCESSES / parent.decode()
    return True
