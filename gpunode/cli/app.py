"""Puts the commands together."""

import typer

from gpunode.cli.commands import billing, clients, nodes, project

app = typer.Typer(
    help="Use the nodes of a gpunode stack. Run it in the project, logged in as for pulumi.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # those would print local variables, and keys with them
    rich_markup_mode=None,
)

for commands in (project, clients, nodes, billing):
    app.add_typer(commands.app)
