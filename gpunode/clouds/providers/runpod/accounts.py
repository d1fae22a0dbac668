"""Tells RunPod's accounts apart. Only GraphQL knows their ids, and RunPod is retiring that."""

import os
from collections.abc import Callable, Container
from typing import NamedTuple

from gpunode.clouds.errors import BadKey
from gpunode.common import files

MARK = "GPUNODE_ACCOUNT"  # in a pod's `env`: its node's account, as the state has it
_VARIABLE = "GPUNODE_RUNPOD_SAME_ACCOUNT"


class Identity(NamedTuple):
    """What the state holds of an account. It is stored as `USER/KEY`."""

    user: str  # empty if GraphQL does not tell it
    key: str  # a fingerprint

    def __str__(self) -> str:
        return f"{self.user}/{self.key}"


def identity(user: str, key: str) -> Identity:
    return Identity(user, files.fingerprint(["runpod", key])[:12])


def expect_same(stored: str, found: str, marks: Callable[[], Container[str]]) -> None:
    """Refuses another account's key. Without ids, a new key must see a pod with the stored mark."""
    before, now = (Identity(*text.rpartition("/")[::2]) for text in (stored, found))
    if before.user and now.user:
        if before.user != now.user:
            raise BadKey(
                f"this is RunPod's account {now.user}, and the node is in {before.user}; "
                "use that account's key"
            )
    elif before.key != now.key and not (os.environ.get(_VARIABLE) or stored in marks()):
        raise BadKey(
            "the node was rented with another of RunPod's keys, and this one sees none of that "
            f"key's pods; use that account's key, or set {_VARIABLE}=1 if this is one"
        )
