"""The credentials that a cloud's client hands to a node: its watchdog's, and a router's."""

from __future__ import annotations

from typing import TypedDict

from gpunode.common import Json

# What a router on a node starts and parks one machine with. Its `scope` is `own` or `account`, and
# one that can be revoked has a `name`. Only the cloud's client reads the rest.
RouterKey = dict[str, str]


class _Request(TypedDict):
    method: str
    url: str


class Call(_Request, total=False):
    body: Json  # in the cloud's own format
    otherwise: Call  # another way to the same end, which is tried if this one fails


class Key(TypedDict, total=False):
    """A node's credential, with the two calls that it is for. An empty one is no key."""

    title: str  # of the cloud
    name: str  # by which the cloud can revoke it
    probe: Call  # changes nothing, and shows whether the key works
    act: Call  # parks or destroys the machine
    # One of these three authorizes the calls.
    headers: dict[str, str]
    login: Call  # its reply has a token in X-Subject-Token
    variable: str  # in which the container has got its own key
    # These say how to check the cloud's certificates, if not by the system's authorities.
    authority: str
    insecure: bool
