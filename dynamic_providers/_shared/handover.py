"""What the program tells the provider beside a resource's inputs.

It travels as one more input, which the provider's `check` takes out. Pulumi stores the inputs that
`check` returns, so none of this enters the state, and a change in it updates nothing.
"""

from typing import TypedDict

from gpunode.common.params.step import Outline

KEY = "handover"


class Plans(TypedDict):
    """What a resource has to know of the plan beyond its own part."""

    outlines: dict[str, Outline]  # of the user's steps and agents on its node, by step name
    former_name: str | None  # under which the state has its node
    stored_steps: list[str]  # the names of the node's steps that the state has
    engines: dict[str, list[str]]  # of each node of the stack


class Handover(TypedDict, total=False):
    node: str | None  # that the resource belongs to
    is_in_state: bool
    is_incomplete: bool  # an input comes from a resource that `--target` has skipped
    inputs: dict[str, object]  # those that the lifecycle does not declare to Pulumi
    times_file: str  # where the provider tells the program how long its operations took
    plans: str | None  # `Plans` as JSON, since Pulumi's SDK is slow to send many small values
