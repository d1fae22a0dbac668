"""`gpunode client` exports a profile, with which one person uses the endpoints."""

from pathlib import Path
from typing import Annotated

import typer

from gpunode.cli.options import Stack, read_present


def command(
    name: Annotated[str, typer.Argument(help="One of gpunode:clients.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder; by default under .gpunode.")
    ] = None,
    stack: Stack = None,
) -> None:
    """Export one person's keys and URLs, for use without the stack."""
    from gpunode.common import files
    from gpunode.control import clients

    folder = output and output.expanduser().absolute()
    state = read_present(stack)
    profile = clients.export(state, name, folder)
    print(f"{profile.folder} holds the secrets of {name}; hand it over in private.")
    print("".join(f"  {path.name}\n" for path in files.children(profile.folder)), end="")
    if profile.router:
        print(f"router: {profile.router.url}")
    for endpoint in profile.endpoints:
        print(f"{endpoint.node}/{endpoint.engine}: {endpoint.url}")
    for node in state.nodes.values():
        if node.phase.is_parked and any(one.node == node.name for one in profile.endpoints):
            again = ", and export again if its address changes" if node.claim else ""
            print(f"{node.parked_text}{again}.")
    for group in clients.unreached(state, profile):
        print(f"{group} is left out, since only the router serves it; set gpunode:router.runs_on.")
    print("They use it with: gpunode chat --profile FOLDER")
