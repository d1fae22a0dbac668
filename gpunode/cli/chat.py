"""`gpunode chat` sends one prompt to a model, or holds a conversation on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Annotated

import typer

from gpunode.cli.options import ENDPOINT, Client, Model, ProfilePath, Stack, read_profile
from gpunode.common.errors import GpunodeError

_PATIENCE = 3  # seconds, after which the user is told what the wait may be for


def command(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Else it is read from the input, or asked for.")
    ] = None,
    endpoint: Annotated[str | None, typer.Option("--endpoint", "-e", help=ENDPOINT)] = None,
    model: Model = None,
    client: Client = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is repeatable.")] = None,
    profile: ProfilePath = None,
    stack: Stack = None,
) -> None:
    """Ask a model. It needs no running tunnel."""
    from gpunode.control.using import chat
    from gpunode.remote.errors import Unreachable

    own, sampling = read_profile(profile, stack, client), chat.Sampling(max_tokens, temperature)
    with chat.conversation(own, endpoint, model, sampling) as conversation:
        for text in _prompts(" ".join(prompt or [])):
            try:
                _print(conversation.ask(text), conversation.may_wake)
            except Unreachable:
                if not profile:  # this fails with the better reason if the node has parked
                    read_profile(None, stack, client, asks_all=True).choices(endpoint, model)
                raise


def _print(parts: Iterator[str], may_wake: bool) -> None:
    text = "Waiting for the router, which may have to wake a node first."
    hint = threading.Timer(_PATIENCE, lambda: print(text, file=sys.stderr, flush=True))
    if may_wake and sys.stderr.isatty():
        hint.start()
    try:
        for part in parts:
            hint.cancel()
            print(part, end="", flush=True)
    finally:
        hint.cancel()
    print()


def _prompts(given: str) -> Iterator[str]:
    """Yields the given prompt, or else all of a pipe as one, or else each line that is typed."""
    if given or not sys.stdin.isatty():
        if not (prompt := given or sys.stdin.read().strip()):
            raise GpunodeError('there is no prompt; write one, as in gpunode chat "Hello"')
        yield prompt
        return
    with contextlib.suppress(EOFError):
        while True:
            if prompt := input("> ").strip():
                yield prompt
