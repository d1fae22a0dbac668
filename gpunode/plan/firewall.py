"""Works out the ingress rules of a machine."""

from collections.abc import Iterable

from gpunode.state.firewall import Rule, rule


def ingress(
    allow_from: list[str], peers: bool, more: Iterable[tuple[str, str, int, int]]
) -> list[Rule]:
    """Returns all of a machine's rules: those for SSH, and `more`."""
    return sorted({*ssh_rules(allow_from, peers), *(rule(*fields) for fields in more)})


def for_router(networks: Iterable[str]) -> list[Rule]:
    """Returns the rules by which a router on another node logs in."""
    return [rule("tcp", network, 22) for network in networks]


def ssh_rules(allow_from: list[str], peers: bool = False) -> list[Rule]:
    """Returns the rules that admit SSH.

    `peers` admits the private network too, for a cloud whose rules cannot name a group of
    machines. Each node's own firewall narrows that.
    """
    private = [rule("tcp", "10.0.0.0/8")] if peers else []
    return sorted({*(rule("tcp", network, 22) for network in allow_from), *private})
