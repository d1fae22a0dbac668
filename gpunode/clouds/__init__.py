"""Renting machines. Each provider is a module of its name here, with a class `CLOUD`."""

import importlib
import os
import threading
from collections.abc import Callable

from gpunode.clouds.base import Cloud

BILLING_PROVIDERS = ("hyperstack", "vast")

Configured = Callable[[str], str | None]  # looks up a `gpunode:` key, given without that prefix
Connect = Callable[[str], Cloud]

_clouds: dict[object, Cloud] = {}
_lock = threading.Lock()


def connect(provider: str, configured: Configured) -> Cloud:
    """One object an account, so that all nodes share its lists and its rate limit."""
    kind: type[Cloud] = importlib.import_module(f"{__name__}.{provider}").CLOUD
    access = kind.access(os.environ, configured)
    with _lock:
        if (provider, access) not in _clouds:
            _clouds[provider, access] = kind(*access)
        return _clouds[provider, access]
