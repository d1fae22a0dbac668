"""Commands that use the endpoints."""

import sys
from typing import Annotated

import typer

from gpunode.cli.commands.options import ENDPOINT, AsJson, Client, Model, Stack, state_of
from gpunode.cli.formats import Format

app = typer.Typer()


@app.command()
def env(
    endpoint: Annotated[str | None, typer.Argument(help=ENDPOINT)] = None,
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

    env.show(state_of(stack), endpoint, model, client, Format.JSON if as_json else form)


@app.command()
def chat(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Else it is read from the input, or asked for.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option("--endpoint", "-e", help=ENDPOINT)] = None,
    model: Model = None,
    client: Client = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is repeatable.")] = None,
    stack: Stack = None,
) -> None:
    """Ask a model. It needs no running tunnel."""
    from gpunode.cli import chat

    options = {"max_tokens": max_tokens, "temperature": temperature}
    chat.talk(state_of(stack), endpoint, model, client, " ".join(prompt or []), options)


@app.command()
def tunnel(
    endpoint: Annotated[str | None, typer.Argument(help=f"{ENDPOINT} All by default.")] = None,
    stack: Stack = None,
) -> None:
    """Serve the outputs' URLs over SSH until Ctrl-C. It reconnects."""
    from gpunode.cli import tunnel

    tunnel.serve(state_of(stack), endpoint)
