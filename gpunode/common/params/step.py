"""What all steps have in common: the request, its context and secrets, and the node's record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from gpunode.common.host import Mirror
from gpunode.common.node_key import RouterKey
from gpunode.common.params.tools import ToolSettings


class Outline(TypedDict, total=False):
    """Identifies a user's step or agent whatever its name, so that a rename can be recognised."""

    work: str  # a fingerprint of all that it does
    program: str  # a fingerprint of an agent's program
    remove: str  # a fingerprint of a step's `remove` script
    places: list[str]  # the paths that it may write, or write beneath
    sudo: bool  # whether `~` in those paths is root's home


class Tools(TypedDict):
    uv: ToolSettings
    micromamba: ToolSettings


class Context(TypedDict, total=False):
    """Holds what a step needs in order to run. A change here is no reason to run it again.

    A kind of step that needs more declares a subclass.
    """

    # From the plan, for every step.
    timeout: float
    github: str
    github_api: str
    asks_github_api: bool  # for checksums, even where they are built in
    hub: str
    mirror: Mirror
    tools: Tools
    engines: list[str]  # the names of all that the stack file gives the node
    nvidia_smi: str
    start_at_boot: bool
    # From the plan, for the steps that need them.
    boot: float  # the seconds that a reboot may take
    confirm: float  # the seconds within which a fresh login must confirm a change
    commits: dict[str, str]  # of the models, by `source_id`, as far as they are pinned
    # From the components.
    group: str
    urn: str
    ssh: float | None  # the seconds that a login may take
    usd_per_hour: float
    bills: bool  # though its price is not known
    local_port: int  # of the tunnel to an engine
    # For one run.
    again: bool  # the step runs even if nothing has changed, as after `--replace`
    planned: dict[str, Outline]  # the user's steps and agents in the stack file, by step name
    confirmed: str  # the token that the operator brings back from a fresh login
    operator_micromamba: str | None  # the platform of the one that the operator can upload


class Secrets(TypedDict, total=False):
    """Holds what a node gets for one run and never stores. A kind may declare a subclass."""

    api_keys: dict[str, str]  # by client
    hf_token: str
    urls: dict[str, str]  # what each placeholder in a URL stands for
    cloud_keys: dict[str, RouterKey]  # a router's new ones, by node; they are never in the state


class Nothing(TypedDict):
    """The memory or the result of a step that has none."""


class StepRequest(TypedDict):
    """One step, as the operator sends it to a node."""

    name: str
    node: str
    kind: str
    revision: int
    params: Mapping[str, object]  # of its kind's type
    secrets: Secrets
    context: Context


class StepRecord(TypedDict, total=False):
    """What a node stores about a step. It is empty for a step that has never started."""

    format: int
    first_run: float
    node: str
    kind: str
    revision: int
    params: Mapping[str, object]
    context: Context
    # These three are there once a run has succeeded.
    fingerprint: str
    result: Mapping[str, object]
    memory: Mapping[str, object]


def renewable_removed(secrets: Secrets) -> Secrets:
    """Drops the token and the URLs' signatures. New ones lead to the same files as the old."""
    kept = secrets.copy()
    kept.pop("hf_token", None)
    kept.pop("urls", None)
    return kept
