"""Keeps Python's call stack out of the state.

Pulumi stores with each resource the whole stack at which it was declared. That is a third of a
node's state, and the engine writes the whole state around every operation.
"""

import contextlib
from collections.abc import Iterator

from pulumi.runtime import resource
from pulumi.runtime.proto import source_pb2


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Applies to the resources that are declared in the block, and so to none of the user's."""
    original = resource._get_stack_trace
    resource._get_stack_trace = source_pb2.StackTrace
    try:
        yield
    finally:
        resource._get_stack_trace = original
