"""The base class of gpunode's resources, as a program declares them."""

import asyncio
import json
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar, overload

import pulumi
from pulumi import dynamic

from dynamic_providers._pulumi import config_copy, interruption, stack_traces, values
from dynamic_providers._pulumi.waiting import wait_in_linear_time
from dynamic_providers._shared import handover
from dynamic_providers._shared.lifecycle import In, Lifecycle
from dynamic_providers._shared.past import past
from dynamic_providers._shared.timeline import spans
from dynamic_providers.stored import Provider
from gpunode.state import properties

T = TypeVar("T")


@overload
def later(value: pulumi.Output[T]) -> T: ...
@overload
def later(value: Awaitable[T]) -> T: ...
@overload
def later(value: T) -> T: ...
def later(value: object) -> object:
    """Gives an input the type of its value, which is what the provider gets to see.

    So the program and the provider can share one TypedDict. It does nothing at run time.
    """
    return value


@overload
def secret(value: pulumi.Output[T]) -> T: ...
@overload
def secret(value: Awaitable[T]) -> T: ...
@overload
def secret(value: T) -> T: ...
def secret(value: object) -> object:
    """Does the same for an input that the state must hold encrypted."""
    return pulumi.Output.secret(properties.pack(value))


async def _is_incomplete(inputs: Mapping[str, object]) -> bool:
    """Finds an unknown input. In an `up`, Pulumi would drop it without a word to the provider."""
    outputs = [value for value in inputs.values() if isinstance(value, pulumi.Output)]
    return not all([await values.is_known(output) for output in outputs])


class StoredResource(dynamic.Resource):
    def __init__(
        self,
        lifecycle: Lifecycle[In, Any],
        name: str,
        inputs: In,
        opts: pulumi.ResourceOptions | None,
        node: str | None = None,
        plans: handover.Plans | None = None,
    ) -> None:
        """`node` names the node that fails with this resource, and that `plans` is about."""
        token = values.type_token(type(self))
        handed: handover.Handover = {
            "node": node,
            "is_in_state": (token, name) in past().resources,
            "plans": json.dumps(plans) if plans else None,
        }
        if not pulumi.runtime.is_dry_run():
            handed["is_incomplete"] = later(asyncio.ensure_future(_is_incomplete(inputs)))
            handed["times_file"] = spans.file()
        kind = type(lifecycle).__module__.rpartition(".")[2]
        props: dict[str, object] = {"lifecycle": kind, **inputs, handover.KEY: handed}
        if isinstance(context := props.get("context"), dict):  # it then reports on its own row
            urn = pulumi.create_urn(name, token, opts.parent if opts else None)
            # The Output itself would make the resource depend on its own parent.
            plain: pulumi.Output[str | None] = pulumi.Output.from_input(values.value_of(urn))
            props["context"] = context | {"urn": plain}
        if lifecycle.DECLARED:
            others = [key for key in props if key not in (*lifecycle.DECLARED, handover.KEY)]
            handed["inputs"] = {key: props.pop(key) for key in others}
        outputs = dict.fromkeys((*lifecycle.OUTPUTS, *lifecycle.SECRET_OUTPUTS))
        hidden = pulumi.ResourceOptions(additional_secret_outputs=[*lifecycle.secrets()])
        hidden.provider = config_copy.provider()
        options = pulumi.ResourceOptions.merge(opts, hidden)
        with stack_traces.left_out():
            super().__init__(Provider(), name, properties.pack(props) | outputs, options)
        wait_in_linear_time()
        interruption.hide_its_traceback()
