"""Looks into Pulumi's values, which its public API only lets a program pass on."""

from collections.abc import Coroutine
from typing import Any, TypeVar

import pulumi
from pulumi import dynamic
from pulumi.output import Unknown
from pulumi.runtime import rpc
from pulumi.runtime.sync_await import _sync_await

T = TypeVar("T")


def is_unknown(value: object) -> bool:
    """Says whether a property that a provider was given is not known until a later step."""
    return isinstance(value, Unknown)


def unknown(source: pulumi.Resource) -> pulumi.Output[Any]:
    """Returns an output like those of a resource that has failed or been skipped."""

    async def given(value: T) -> T:
        return value

    return pulumi.Output({source}, given(None), given(False))


def as_secret(value: object) -> object:
    """Marks a property that a provider returns as a secret."""
    return {rpc._special_sig_key: rpc._special_secret_sig, "value": value}


async def is_known(output: pulumi.Output[T]) -> bool:
    return await output.is_known()


async def value_of(output: pulumi.Output[T]) -> T | None:
    """Returns the value, or None if it is unknown. Nothing comes to depend on the output."""
    return await output.future() if await output.is_known() else None


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs the program's event loop until the work is done, as Pulumi's blocking invokes do."""
    result: T = _sync_await(work)
    return result


def type_token(kind: type[dynamic.Resource]) -> str:
    """Returns the type under which the state has the resources of this class."""
    return f"pulumi-python:{kind._resource_type_name}"
