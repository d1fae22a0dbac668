"""Networks, and SSH destinations: `user@address:port`, where the address may be an alias."""

import ipaddress
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from gpunode.spec.values import Word

SELF = "self"
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@\\-]*)@)?"
    r"(?:\[(?P<bracketed>[\w:.%-]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)


class Destination(NamedTuple):
    user: str | None
    host: str
    port: int | None


def parse_destination(text: str) -> Destination:
    user, at, rest = text.rpartition("@")
    if rest.count(":") > 1 and _is_ipv6(rest):
        text = f"{user}{at}[{rest}]"
    found = _DESTINATION.fullmatch(text)
    if not found or not 0 < int(found["port"] or 22) < 65536:
        raise ValueError("is no SSH destination; write user@address:port, or an ssh alias")
    port = int(found["port"]) if found["port"] else None
    return Destination(found["user"], found["host"] or found["bracketed"], port)


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def moved(destination: str, place: str | tuple[str, int]) -> str:
    """Returns the destination with the same user at another host and port, or `host:port`."""
    where = place if isinstance(place, str) else f"{in_url(place[0])}:{place[1]}"
    return f"{destination.rpartition('@')[0]}@{where}"


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _one(text: str) -> str:
    parse_destination(text)
    return text


def _chain(text: str) -> str:
    return ",".join(_one(part.strip()) for part in text.split(","))


def _network(text: str) -> str:
    if text.lower() == SELF:
        return SELF
    try:
        return str(ipaddress.ip_network(text))
    except ValueError:
        # Bits beyond the prefix are not dropped: that would open more than was written.
        raise ValueError(
            f"{text!r} is no network; write self, 203.0.113.7 or 203.0.113.0/24"
        ) from None


Source = Annotated[Word, AfterValidator(_network)]
Address = Annotated[Word, AfterValidator(_one)]
Jumps = Annotated[Word, AfterValidator(_chain)]
