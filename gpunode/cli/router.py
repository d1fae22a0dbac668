"""`gpunode router` serves the whole stack at one loopback URL."""

import logging
from typing import Annotated

import typer

from gpunode.cli.options import ProfilePath, Stack, follow
from gpunode.common.errors import GpunodeError


def command(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default that of the stack's router.")
    ] = None,
    profile: ProfilePath = None,
    stack: Stack = None,
) -> None:
    """Serve all models at one URL until Ctrl-C, or forward to the router on its node."""
    from gpunode.plan.nodes import endpoint_url
    from gpunode.router import forwarder, server, sources

    follower = follow(profile, stack, sources.of_state, sources.of_profile)
    first = follower.current
    if first.awaited:
        raise GpunodeError(first.awaited)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    (log := logging.getLogger("gpunode.router")).setLevel(logging.INFO)
    port, remote = port or first.profile.router_port, first.profile.router_on_a_node

    def announce(port: int) -> None:
        to = f" (forwarded to {remote.node})" if remote else ""
        print(f"router: {endpoint_url(port)}{to}", flush=True)

    if not remote:
        server.run(sources.Source(follower), port, first.folder, announce)
    elif not remote.login and remote.url == endpoint_url(port):
        print(f"router: {remote.url} (on this machine; it runs already)")
    else:
        later = (reading.profile for reading in follower.readings(log.warning))
        forwarder.run(first.profile, later, port, announce)
