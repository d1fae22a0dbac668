"""Reads an Output without depending on it, so that one failed resource spoils no other's values."""

from typing import Any

import pulumi

from gpunode.spec import properties


async def settled(value: pulumi.Input[Any]) -> Any:
    """The value, or None if it is unknown."""
    output = pulumi.Output.from_input(value)
    return properties.unpack(await output.future()) if await output.is_known() else None
