"""`gpunode cp` copies files to and from nodes, with paths written as for scp."""

import os
import re
from typing import Annotated

import typer

from gpunode.cli.options import Stack, read_present, read_state

_ON_A_NODE = re.compile(r"([A-Za-z0-9][\w.-]*):(.*)", re.DOTALL)


def command(
    source: Annotated[str, typer.Argument(help="A path, or NODE:PATH.")],
    target: Annotated[str, typer.Argument(help="A path, or NODE:PATH. Parents are made.")],
    sudo: Annotated[bool, typer.Option("--sudo", help="Read and write the node as root.")] = False,
    stack: Stack = None,
) -> None:
    """Copy a file or a folder to or from a node."""
    from gpunode.control.nodes.transfers import Place, transfer

    origin, destination = Place(*_parsed(source)), Place(*_parsed(target))
    names = [place.node for place in (origin, destination) if place.node]
    state = read_present(stack, names) if names else read_state(stack)
    for path, was_sent in transfer(state, origin, destination, sudo):
        print(f"{'copied' if was_sent else 'unchanged'} {path}", flush=True)


def _parsed(written: str) -> tuple[str | None, str]:
    """Returns the node and the path on it, or None and a full path on this machine."""
    if (found := _ON_A_NODE.fullmatch(written)) and not os.path.splitdrive(written)[0]:
        return found[1], found[2]
    path = os.path.abspath(os.path.expanduser(written))
    return None, f"{path}/" if written.endswith(("/", os.sep)) else path
