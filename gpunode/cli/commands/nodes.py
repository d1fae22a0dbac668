"""Commands that look after nodes."""

from typing import Annotated

import typer

from gpunode.cli.commands.options import AsJson, Nodes, Stack, state_of

app = typer.Typer()


@app.command()
def status(nodes: Nodes = None, as_json: AsJson = False, stack: Stack = None) -> None:
    """Show each node's stage, readiness and last failure.

    The exit status is 1 unless all are ready.
    """
    from gpunode.cli import status

    raise typer.Exit(0 if status.show(state_of(stack), nodes or [], as_json) else 1)


@app.command()
def doctor(nodes: Nodes = None, as_json: AsJson = False, stack: Stack = None) -> None:
    """Run the preflight on the stack file's nodes. It changes nothing.

    The exit status is 1 if a check fails.
    """
    from gpunode.cli import doctor

    raise typer.Exit(0 if doctor.show(state_of(stack), nodes or [], as_json) else 1)


@app.command()
def ssh(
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
    from gpunode.cli import ssh

    raise typer.Exit(ssh.run(state_of(stack), node, command or [], tty))


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A path, or NODE:PATH.")],
    target: Annotated[str, typer.Argument(help="A path, or NODE:PATH. Parents are made.")],
    sudo: Annotated[bool, typer.Option("--sudo", help="Read and write the node as root.")] = False,
    stack: Stack = None,
) -> None:
    """Copy a file or a folder to or from a node."""
    from gpunode.cli import cp

    cp.run(state_of(stack), source, target, sudo)


@app.command()
def logs(
    node: Annotated[str | None, typer.Argument(help="A node or a group; all by default.")] = None,
    sources: Annotated[
        list[str] | None, typer.Argument(help="Steps or engines, or `service` for all programs.")
    ] = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="Of each source.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    stack: Stack = None,
) -> None:
    """Show the output of steps, engines and proxies."""
    from gpunode.cli import logs

    logs.show(state_of(stack), node, sources or [], lines, follow)


@app.command()
def forget(
    node: Annotated[str, typer.Argument(help="The node whose host is gone.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if the host answers.")] = False,
    stack: Stack = None,
) -> None:
    """Drop a dead host from the state, without touching it."""
    from gpunode.cli import forget

    forget.run(state_of(stack), node, yes, force)
