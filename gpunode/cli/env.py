"""`gpunode env` prints the variables with which OpenAI's, Anthropic's and Ollama's clients work."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpunode.cli.formats import Format, render
from gpunode.cli.options import ENDPOINT, AsJson, Client, Model, ProfilePath, Stack, read_profile
from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.control.endpoints import Endpoint
    from gpunode.control.profile import Profile

_TLS_VARIABLES = {
    "authority": "GPUNODE_CA_FILE",
    "certificate": "GPUNODE_CERT_FILE",
    "key": "GPUNODE_KEY_FILE",
}


def command(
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
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Lead to the gpunode router on this port."),
    ] = None,
    profile: ProfilePath = None,
    stack: Stack = None,
) -> None:
    """Print the URL, key and model of the router or an endpoint."""
    if endpoint and port:
        raise GpunodeError("the router on --port serves all endpoints; name a model with --model")
    own, form = read_profile(profile, stack, client), Format.JSON if as_json else form
    chosen = _through_the_router(own, port) if port else own.choose(endpoint, model)
    variables = _variables(chosen, own.api_key, model or next(iter(chosen.models), ""))
    print(render(variables | _tls_variables(own, chosen), form))
    if _needs_certificate(own, chosen) and (form is not Format.JSON or sys.stderr.isatty()):
        _hint(
            "This URL needs a client certificate, which few clients can show. For a plain one, "
            f"start gpunode router, and use gpunode env --port {own.router_port}."
        )
    elif chosen.access == "tunnel" and sys.stderr.isatty() and (chosen.login or not chosen.node):
        _hint(f"The URL answers while gpunode {'tunnel' if chosen.node else 'router'} runs.")


def _hint(text: str) -> None:
    print(f"# {text}", file=sys.stderr)


def _through_the_router(profile: "Profile", port: int) -> "Endpoint":
    """Describes the `gpunode router` on a port of this machine, which any stack can have."""
    from gpunode.plan.nodes import endpoint_url

    behind = [profile.router] if profile.router else profile.matching(None)
    together = {
        "node": "",
        "access": "tunnel",
        "url": endpoint_url(port),
        # Each endpoint's first model chats, if any of them does.
        "models": [model for one in behind for model in one.models[:1]],
        "routes": [route for one in behind for route in one.routes or ()],
    }
    return behind[0].model_copy(update=together)


def _variables(endpoint: "Endpoint", key: str, model: str) -> dict[str, str]:
    from gpunode.router.nodes.balance import allows

    found = {"OPENAI_BASE_URL": endpoint.url, "OPENAI_API_KEY": key, "OPENAI_MODEL": model}
    if allows(endpoint.routes or (), "POST", "/v1/messages"):
        found["ANTHROPIC_BASE_URL"] = endpoint.origin
        found |= {"ANTHROPIC_API_KEY": key, "ANTHROPIC_MODEL": model}
    if allows(endpoint.routes or (), "POST", "/api/chat"):
        found |= {"OLLAMA_HOST": endpoint.origin, "OLLAMA_API_KEY": key}
    return found


def _needs_certificate(profile: "Profile", endpoint: "Endpoint") -> bool:
    may = endpoint.access == "https" and endpoint.needs_certificate is not False
    return may and bool(profile.certificate)


def _tls_variables(profile: "Profile", endpoint: "Endpoint") -> dict[str, str]:
    """Writes the files that an HTTPS endpoint needs, and returns the variables that name them."""
    from gpunode.control.using import trust

    if endpoint.access != "https":
        return {}
    try:
        paths = profile.write_tls_files(profile.folder)
        if endpoint.has_public_certificate:
            paths.pop("authority", None)
        found = {_TLS_VARIABLES[field]: str(path) for field, path in paths.items()}
        if "authority" in paths:
            found |= trust.variables(profile.authority, profile.folder, os.environ)
    except OSError as error:
        raise GpunodeError(f"{profile.folder}: {error.strerror}; make it writable") from None
    return found
