"""`gpunode env`."""

import sys

from gpunode.cli import endpoints, formats
from gpunode.cli.state import State


def show(
    state: State, name: str | None, model: str | None, client: str | None, form: formats.Format
) -> None:
    endpoint = endpoints.choose(state, name, model)
    variables = {
        "OPENAI_BASE_URL": endpoint.url,
        "OPENAI_API_KEY": state.api_key(client),
        "OPENAI_MODEL": model or next(iter(endpoint.models), ""),
    }
    print(formats.render(variables, form))
    if endpoint.needs_tunnel and sys.stderr.isatty():
        print("# The URL answers while gpunode tunnel runs.", file=sys.stderr)
