"""Declares the flags that several commands share, and opens what those flags name."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from gpunode.common.errors import GpunodeError

if TYPE_CHECKING:
    from gpunode.control.following import Follower
    from gpunode.control.profile import Profile
    from gpunode.control.project import Project
    from gpunode.control.state import State

T = TypeVar("T")

ENDPOINT = "A group, node or engine, or GROUP/ENGINE or NODE/ENGINE."

Stack = Annotated[
    str | None, typer.Option("--stack", "-s", help="The stack; by default the selected one.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Nodes = Annotated[list[str] | None, typer.Argument(help="Nodes or groups; all by default.")]
Client = Annotated[str | None, typer.Option(help="Whose API key to use.")]
Model = Annotated[str | None, typer.Option("--model", "-m", help="By default the first one.")]
ProfilePath = Annotated[
    Path | None,
    typer.Option(
        "--profile", envvar="GPUNODE_PROFILE", help="What gpunode client made, in place of a stack."
    ),
]


def open_project(stack: str | None) -> "Project":
    """Finds the project and enters its folder, so resolve the user's own paths before.

    gpunode's code does not depend on the working folder. But an ssh config's relative paths start
    there, and OpenStack's SDK looks there for a clouds.yaml. Both must find what they find under
    Pulumi, which runs in the project's folder.
    """
    from gpunode.control.project import Project

    project = Project(stack)
    os.chdir(project.folder)
    return project


def read_state(stack: str | None) -> "State":
    from gpunode.control.state import State

    return State(open_project(stack))


def read_present(stack: str | None, names: Sequence[str] = ()) -> "State":
    """Reads the state, and asks how the nodes of these names or groups are now, or all of them."""
    from gpunode.control import present

    state = read_state(stack)
    return present.look(state, state.select(names))


def _expect_one_source(path: Path | None, *others: str | None) -> None:
    if path and any(others):
        raise GpunodeError("a profile is of one stack and client; leave out --stack and --client")


def read_profile(
    path: Path | None, stack: str | None, client: str | None, asks_all: bool = False
) -> "Profile":
    """Reads the profile at `path`, or else makes the operator's, of the nodes as they are now."""
    _expect_one_source(path, stack, client)
    if path:
        from gpunode.control.profile import Profile

        return Profile.read(path)
    from gpunode.control import clients, present

    state = read_state(stack)
    direct = [node for node in state.nodes.values() if clients.is_reached_directly(node)]
    return clients.operators_profile(present.look(state, direct, asks_all), client)


def follow(
    path: Path | None,
    stack: str | None,
    of_state: "Callable[[State], T]",
    of_profile: "Callable[[Profile], T]",
) -> "Follower[T]":
    """Follows the profile at `path`, or else the stack's state."""
    from gpunode.control import following

    _expect_one_source(path, stack)
    if path:
        return following.of_profile(path, of_profile)
    return following.of_state(open_project(stack), of_state)
