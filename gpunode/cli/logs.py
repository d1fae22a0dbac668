"""`gpunode logs` prints the nodes' logs as one timeline, each line behind its node and source."""

import os
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.options import Stack, read_state

if TYPE_CHECKING:
    from gpunode.control.nodes.logs import Line


def command(
    node: Annotated[str | None, typer.Argument(help="A node or a group; all by default.")] = None,
    sources: Annotated[
        list[str] | None,
        typer.Argument(help="More nodes, steps or engines, or `service` for all programs."),
    ] = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="Of each source.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    stack: Stack = None,
) -> None:
    """Show the output of steps, engines and proxies, in the order of time.

    Times are in your own zone. A ~ means that the line may be older than its time.
    """
    from gpunode.control.nodes import logs

    state = read_state(stack)
    nodes, wanted = logs.split(state, [node, *(sources or [])] if node else [])
    logs.read(state, nodes, logs.Request(wanted, lines, follow), _print, _tell)


def _shown(line: "Line") -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line.time))
    return f"{when}{' ' if line.is_exact else '~'} {line.node} {line.source} | {line.text}\n"


def _print(lines: list["Line"]) -> None:
    try:
        print("".join(map(_shown, lines)), end="", flush=True)
    except BrokenPipeError:  # as after `| head`
        os._exit(0)


def _tell(news: str) -> None:
    print(news, file=sys.stderr, flush=True)
