"""Puts what the ssh program logs into our words, with the fix."""

import re
from collections.abc import Sequence

from gpunode.remote.errors import (
    NoForwarding,
    NoLogin,
    PortTaken,
    Refused,
    TooManyKeys,
    TurnedAway,
    Unreachable,
    WrongHostKey,
)
from gpunode.remote.ssh import penalties

_CHANNEL = re.compile(r"channel \d+: open failed: (.*)")
_BARRED = "open failed: administratively prohibited"
_NO_FORWARDING = "forbids forwarding to that port; run gpunode doctor, or ask for a new profile"
_CAUSES: tuple[tuple[str, type[NoLogin], str], ...] = (
    (
        "Host key verification failed",
        WrongHostKey,
        "shows a host key that is not the pinned one; if the machine was set up anew, "
        "run gpunode forget for the node and then pulumi up, or ask for a new profile",
    ),
    (
        "Too many authentication failures",
        TooManyKeys,
        "hangs up before the right key is offered; set key_file, or run ssh-add -d for other keys",
    ),
    (
        "Permission denied (",
        Refused,
        "refuses our keys; run ssh-add if yours has a passphrase, or ask for a new profile",
    ),
    (
        penalties.NOTICE.decode(),
        TurnedAway,
        "is up, but its sshd turns this address away for now, as after failed logins "
        "(PerSourcePenalties) or too many at once; that ends within 10 minutes",
    ),
    (
        "Unable to negotiate",
        Refused,
        "shares no algorithm with this machine's ssh; upgrade OpenSSH on the older one",
    ),
)


def port_taken(port: int, reason: str) -> PortTaken:
    return PortTaken(
        f"cannot listen on port {port} ({reason}); end the other tunnel, or set access.local_port"
    )


def of_exit(where: str, lines: Sequence[str], was_open: bool) -> NoLogin:
    """Says why ssh has ended, from its last lines."""
    said = [
        line for line in lines if line and not line.startswith(("debug1:", "Transferred", "Bytes"))
    ]
    if was_open:
        reason = said[-1][:200] if said else "ssh has ended"
        return Unreachable(f"the connection to {where} was lost ({reason})")
    text = "\n".join(lines)
    if taken := re.search(r"cannot listen to port: (\d+)", text):
        return port_taken(int(taken[1]), "it is in use")
    for mark, kind, words in _CAUSES:
        if mark in text:
            return kind(f"{where} {words}")
    if _BARRED in text:
        return NoForwarding(f"{where} {_NO_FORWARDING}")
    # The first line has the cause. Those after it tell how the other hops have noticed.
    reason = said[0].rpartition(": ")[2][:200] if said else "ssh has ended"
    return Unreachable(f"{where} does not answer ({reason})")


def of_channel(where: str, line: str) -> NoLogin | None:
    """Says why one connection was not forwarded, if that is what the line tells."""
    if not (found := _CHANNEL.match(line)):
        return None
    if _BARRED in line:
        return NoForwarding(f"{where} {_NO_FORWARDING}")
    return Unreachable(f"{where} has no connection to the port ({found[1].rpartition(': ')[2]})")
