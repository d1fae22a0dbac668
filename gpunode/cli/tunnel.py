"""`gpunode tunnel` makes the endpoints' loopback URLs answer on this machine."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import ENDPOINT, ProfilePath, Stack, follow
from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.control.endpoints import Forward
    from gpunode.control.profile import Profile

_LOGIN_SECONDS = 20  # for which the URLs wait, so that they answer once they are printed


def command(
    endpoint: Annotated[str | None, typer.Argument(help=f"{ENDPOINT} All by default.")] = None,
    profile: ProfilePath = None,
    stack: Stack = None,
) -> None:
    """Serve the outputs' URLs over SSH until Ctrl-C. It reconnects, and follows the stack."""
    from gpunode.control import clients
    from gpunode.control.using.tunnels import Tunnels

    follower = follow(profile, stack, clients.running_profile, lambda own: own)
    first = follower.current
    if endpoint or not (first.metrics or first.router_on_a_node):
        first.matching(endpoint)
    shown = _forwards(first, endpoint, {})
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Tunnels(_tell)) as tunnels:
        for node, error in tunnels.follow([*shown.values()]).items():
            raise GpunodeError(f"{node}: {error}")
        tunnels.wait(_LOGIN_SECONDS)
        print("\n".join(map(_line, shown.items())), flush=True)
        if first.router and not (endpoint or first.router_on_a_node):
            print("The router's URL answers while gpunode router runs.", flush=True)
        if not any(forward.login for forward in shown.values()):
            return
        told: set[str] = set()
        for own in follower.readings(_say):
            wanted = _forwards(own, endpoint, shown)
            failures = tunnels.follow([*wanted.values()])
            problems = {f"{node}: {error}" for node, error in failures.items()}
            for problem in problems - told:
                _say(problem)
            _print_changes(shown, wanted, own)
            shown, told = wanted, problems


def _forwards(
    profile: "Profile", name: str | None, before: "dict[str, Forward]"
) -> "dict[str, Forward]":
    """Returns what to forward, by title. During an `up`, a node may lack its group for a while."""
    router = profile.router_on_a_node
    found: dict[str, Forward] = {"router": router} if router and not name else {}
    found |= {} if name else {f"{forward.node}: metrics": forward for forward in profile.metrics}
    for one in profile.endpoints:
        title = f"{one.node}/{one.engine}"
        if not name or name in one.names or (title in before and not one.group):
            found[title] = one
    return found


def _line(entry: "tuple[str, Forward]") -> str:
    from gpunode.control.endpoints import Endpoint
    from gpunode.plan.nodes import endpoint_url

    title, one = entry
    if not isinstance(one, Endpoint):
        return f"{title} on 127.0.0.1:{one.local_port}"
    if one.login:
        return f"{title}: {endpoint_url(one.local_port)}"
    where = "on this machine" if one.access == "tunnel" else f"over {one.access}"
    return f"{title}: {one.url} ({where}; it needs no tunnel)"


def _print_changes(
    before: "dict[str, Forward]", now: "dict[str, Forward]", profile: "Profile"
) -> None:
    reasons = {f"{one.node}/{one.engine}": f": {why}" for one, why in profile.parked}
    known = set(map(_line, before.items()))
    news = [f"{t} is no longer served{reasons.get(t, '')}" for t in before if t not in now]
    for line in [*news, *(line for line in map(_line, now.items()) if line not in known)]:
        print(line, flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _tell(node: str, text: str) -> None:
    _say(f"{node}: {text}")
