"""`gpunode ssh` hands the terminal to OpenSSH, with the stack's login to a node."""

import shlex
import subprocess
from typing import Annotated

import typer

from gpunode.cli.options import Stack, read_present


def command(
    node: Annotated[
        str | None, typer.Argument(help="Not needed for the only node's shell.")
    ] = None,
    command: Annotated[
        list[str] | None,
        typer.Argument(help="One word is a line for the shell; several are passed as they are."),
    ] = None,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")] = False,
    stack: Stack = None,
) -> None:
    """Open a shell on a node or run a command, with the pinned host key.

    Put -- before a command that has flags.
    """
    from gpunode.remote.ssh import openssh

    connection, words = (
        read_present(stack, [node] if node else []).node(node).connection,
        command or [],
    )
    line = words[0] if len(words) == 1 else shlex.join(words)
    with openssh.command(connection, ["-t"] if tty else []) as ssh:
        done = subprocess.run([*ssh, *(["--", line] if line else [])])
    raise typer.Exit(done.returncode)
