"""The settings and records that belong to a whole host, and to none of its steps."""

from __future__ import annotations

from typing import Literal, TypedDict

ENGINE_USER = "gpunode"  # the `base` step adds it wherever we are root

# A host with root and systemd, one with root alone, and one on which we are a plain user.
LayoutKind = Literal["systemd", "container", "user"]


class LayoutRecord(TypedDict):
    """Where gpunode's files lie on a host. `gpunode.node.layout` derives all paths from it."""

    kind: LayoutKind
    root: str
    models: str


class Owner(TypedDict):
    """The node and stack that a host belongs to. The token decides; the names are for messages."""

    token: str
    project: str
    stack: str
    node: str


class Mirror(TypedDict, total=False):
    """The keys of `gpunode:mirror` that are written in the stack file."""

    hf: str
    ollama: str
    downloads: str
    proxy: str
    no_proxy: list[str]


class Discovery(TypedDict, total=False):
    """The written keys of `discovery` that say where a node's private network is."""

    address: str
    interface: str
    infiniband_root: str


def bytecode_file(layout: LayoutRecord) -> str:
    """Returns where a node keeps our compiled modules. Only the account that runs them gets in."""
    return f"{layout['root']}/state/bytecode"
