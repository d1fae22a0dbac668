"""What the `router` step and the operator tell each other of the router's cloud credentials."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

from gpunode.common.params.pools import Member
from gpunode.common.params.router import RouterParams

TRIAL = "gpunode.clouds.lifecycle.key_trial"  # the module, in the router's code, that tries them


class RouterResult(TypedDict, total=False):
    """Both go by a member's first name. The first release stored neither."""

    keys: dict[str, str]  # the name of each credential in use that has one
    lacking: dict[str, str]  # why a member has none that works


class Verdict(TypedDict):
    """Says why a credential did not show its machine."""

    is_refused: bool  # otherwise the cloud did not answer, or the machine is gone
    reason: str


def rented_members(params: RouterParams) -> Iterator[Member]:
    """Yields the members that the router starts and parks through their cloud."""
    return (m for pool in params.get("pools", ()) for m in pool["members"] if m.get("machine"))
