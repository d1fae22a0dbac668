"""Ingress rules, in the one form in which they are compared."""

import contextlib
import ipaddress
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_ALL_PORTS = (1, 65535)


class Rule(NamedTuple):
    protocol: str
    network: str
    first_port: int
    last_port: int

    def __str__(self) -> str:
        ports = "-".join(dict.fromkeys(map(str, (self.first_port, self.last_port))))
        return f"{self.protocol}/{ports} from {self.network}"


def rule(protocol: str, network: str, first: int | None = None, last: int | None = None) -> Rule:
    with contextlib.suppress(ValueError):
        network = str(ipaddress.ip_network(network.strip(), strict=False))
    ports = (first, last or first) if first else _ALL_PORTS
    return Rule(protocol.strip().lower(), network, *ports)


def ingress(allow_from: list[str], peers: bool, more: Iterable[Sequence[Any]]) -> list[Rule]:
    """All of a machine's rules."""
    return sorted({*ssh_rules(allow_from, peers), *(rule(*fields) for fields in more)})


def ssh_rules(allow_from: list[str], peers: bool = False) -> list[Rule]:
    """`peers` is for a cloud whose rules cannot name a group. Each node's guard narrows it."""
    private = [rule("tcp", "10.0.0.0/8")] if peers else []
    return sorted({*(rule("tcp", network, 22) for network in allow_from), *private})
