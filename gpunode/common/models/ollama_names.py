"""Reads Ollama's names for models: `[[scheme://]host/][namespace/]model[:tag]`."""

from __future__ import annotations

import re
from typing import NamedTuple

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
REGISTRY = f"https://{_HOST}"
_PART = r"\w[\w.-]{0,79}"
_NAME = rf"(?:(?:https?://)?\w[\w.:-]*/(?=.*/))?(?:\w[\w-]*/)?{_PART}(?::{_PART})?"


class FullName(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str


def is_valid(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name))


def without_scheme(name: str) -> str:
    return name.rpartition("://")[2]


def full_name(name: str) -> FullName:
    """Splits a valid name into its parts, with Ollama's defaults for those that it leaves out."""
    *prefix, last = without_scheme(name).split("/")
    host, namespace = (*(_HOST, _NAMESPACE)[: 2 - len(prefix)], *prefix)
    model, _, tag = last.partition(":")
    return FullName(host, namespace, model, tag or _TAG)


def same_name(one: str, other: str) -> bool:
    """Says whether Ollama takes two names for the same model. It ignores case."""
    return full_name(one.lower()) == full_name(other.lower())


def plain_name(model: str) -> str:
    """Reduces any engine's name for a model to what its spellings share, as Ollama does."""
    name = without_scheme(model.lower()).removeprefix(f"{_HOST}/")
    return name.removeprefix(f"{_NAMESPACE}/").removesuffix(f":{_TAG}")


def is_insecure(name: str) -> bool:
    """Says whether the name asks for a registry without TLS."""
    return name.startswith("http://")


def registry_of(name: str, mirror: str | None) -> str:
    """Returns the address of the model's registry. A mirror stands in only for Ollama's own."""
    host = full_name(name).host
    if mirror and host == _HOST:
        return mirror
    return f"{'http' if is_insecure(name) else 'https'}://{host}"


def in_a_mirror(name: str, mirror: str | None) -> str:
    """Returns the name by which to pull the model. A mirror stands in only for Ollama's own."""
    host, namespace, model, tag = full_name(name)
    return f"{mirror}/{namespace}/{model}:{tag}" if mirror and host == _HOST else name
