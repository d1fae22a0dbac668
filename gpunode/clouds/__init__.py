"""Rents machines. `gpunode.spec.providers.registry` lists the clouds, and `connect` opens one."""

import importlib
import os
import threading
from collections.abc import Callable

from gpunode.clouds.base import Cloud, Configured
from gpunode.clouds.capabilities import SupportsParking, SupportsRouterKeys
from gpunode.common.node_key import RouterKey
from gpunode.spec.providers import registry
from gpunode.spec.providers.rented import Place

Connect = Callable[[str, Place], Cloud]  # takes a provider and a place

_clouds: dict[object, Cloud] = {}
_lock = threading.Lock()


def kind_of(provider: str) -> type[Cloud]:
    """Imports a cloud's client, and no other."""
    kind: type[Cloud] = importlib.import_module(registry.entry(provider).package).CLOUD
    return kind


def connect(provider: str, configured: Configured, place: Place | None = None) -> Cloud:
    """Returns a cloud's client. An account has one, so nodes share its lists and rate limit."""
    kind = kind_of(provider)
    access = kind.access(os.environ, configured, place or {})
    with _lock:
        if (provider, access) not in _clouds:
            _clouds[provider, access] = kind(*access)
        return _clouds[provider, access]


def connect_as_router(provider: str, key: RouterKey) -> SupportsParking:
    """Returns a client that works with a router's credential, and with nothing else."""
    kind, access = kind_of(provider), frozenset(key.items())
    assert issubclass(kind, SupportsRouterKeys)  # it has made the key
    with _lock:
        if (provider, access) not in _clouds:
            _clouds[provider, access] = kind.with_router_key(key)
        return SupportsParking.of(_clouds[provider, access])
