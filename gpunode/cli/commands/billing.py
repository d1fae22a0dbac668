"""Commands about what bills."""

from typing import Annotated

import typer

from gpunode.cli.commands.options import AsJson, Stack

app = typer.Typer()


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
