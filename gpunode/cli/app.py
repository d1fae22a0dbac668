"""The commands and their flags. Each imports its code when it runs, so that `--help` is quick."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.formats import Format

if TYPE_CHECKING:
    from gpunode.cli.state import State

app = typer.Typer(
    help="Use the nodes of a gpunode stack. Run it in the project, logged in as for pulumi.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # those would print local variables, and keys with them
    rich_markup_mode=None,
)

_ENDPOINT = "A group, node or engine, or GROUP/ENGINE or NODE/ENGINE."

Stack = Annotated[
    str | None, typer.Option("--stack", "-s", help="The stack; by default the selected one.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Nodes = Annotated[list[str] | None, typer.Argument(help="Nodes or groups; all by default.")]
Client = Annotated[str | None, typer.Option(help="Whose API key to use.")]
Model = Annotated[str | None, typer.Option("--model", "-m", help="By default the first one.")]


def _state(stack: str | None) -> "State":
    from gpunode.cli.project import Project
    from gpunode.cli.state import State

    return State(Project(stack))


@app.command()
def status(nodes: Nodes = None, as_json: AsJson = False, stack: Stack = None) -> None:
    """Show each node's stage, readiness and last failure.

    The exit status is 1 unless all are ready.
    """
    from gpunode.cli import status

    raise typer.Exit(0 if status.show(_state(stack), nodes or [], as_json) else 1)


@app.command()
def doctor(nodes: Nodes = None, as_json: AsJson = False, stack: Stack = None) -> None:
    """Run the preflight on the stack file's nodes. It changes nothing.

    The exit status is 1 if a check fails.
    """
    from gpunode.cli import doctor

    raise typer.Exit(0 if doctor.show(_state(stack), nodes or [], as_json) else 1)


@app.command()
def env(
    endpoint: Annotated[str | None, typer.Argument(help=_ENDPOINT)] = None,
    model: Model = None,
    client: Client = None,
    form: Annotated[
        Format,
        typer.Option(
            "--format", case_sensitive=False, help="For a shell, or text to paste in an editor."
        ),
    ] = Format.POWERSHELL if sys.platform == "win32" else Format.SH,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """Print an endpoint's URL, key and model."""
    from gpunode.cli import env

    env.show(_state(stack), endpoint, model, client, Format.JSON if as_json else form)


@app.command()
def chat(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Else it is read from the input, or asked for.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option("--endpoint", "-e", help=_ENDPOINT)] = None,
    model: Model = None,
    client: Client = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is repeatable.")] = None,
    stack: Stack = None,
) -> None:
    """Ask a model. It needs no running tunnel."""
    from gpunode.cli import chat

    options = {"max_tokens": max_tokens, "temperature": temperature}
    chat.talk(_state(stack), endpoint, model, client, " ".join(prompt or []), options)


@app.command()
def tunnel(
    endpoint: Annotated[str | None, typer.Argument(help=f"{_ENDPOINT} All by default.")] = None,
    stack: Stack = None,
) -> None:
    """Serve the outputs' URLs over SSH until Ctrl-C. It reconnects."""
    from gpunode.cli import tunnel

    tunnel.serve(_state(stack), endpoint)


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

    raise typer.Exit(ssh.run(_state(stack), node, command or [], tty))


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A path, or NODE:PATH.")],
    target: Annotated[str, typer.Argument(help="A path, or NODE:PATH. Parents are made.")],
    sudo: Annotated[bool, typer.Option("--sudo", help="Read and write the node as root.")] = False,
    stack: Stack = None,
) -> None:
    """Copy a file or a folder to or from a node."""
    from gpunode.cli import cp

    cp.run(_state(stack), source, target, sudo)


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

    logs.show(_state(stack), node, sources or [], lines, follow)


@app.command()
def forget(
    node: Annotated[str, typer.Argument(help="The node whose host is gone.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if the host answers.")] = False,
    stack: Stack = None,
) -> None:
    """Drop a dead host from the state, without touching it."""
    from gpunode.cli import forget

    forget.run(_state(stack), node, yes, force)


@app.command()
def offers(
    groups: Annotated[list[str] | None, typer.Argument(help="All rented ones by default.")] = None,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """Show what the stack file's groups could rent now, the best first."""
    from gpunode.cli import offers
    from gpunode.cli.project import Project

    offers.show(Project(stack), groups or [], as_json)


@app.command()
def audit(
    cloud: Annotated[
        list[str] | None, typer.Option(help="An entry of OpenStack's clouds.yaml to ask as well.")
    ] = None,
    delete: Annotated[
        list[str] | None, typer.Option(help="The id of a line that no state knows.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
    stack: Stack = None,
) -> None:
    """List all that bills under gpunode's labels, on every cloud that there is a key for.

    It needs no state and no project. The exit status is 1 if a cloud could not be asked.
    """
    from gpunode.cli import audit

    audit.run(stack, cloud or [], delete or [], yes, as_json)
