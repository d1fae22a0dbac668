"""Says how far a change in the parameters of a `serve` step reaches."""

from __future__ import annotations

from collections.abc import Mapping

# A change in these leaves what is served as it is. It needs no new inference test, no turn in a
# rollout, and no switch of a whole cluster.
BOOKKEEPING = frozenset({"clients", "cors", "counts_use"})
# A change in these concerns only the proxy, so the engine goes on running.
OF_THE_PROXY = BOOKKEEPING | {"caddy", "port", "routes"}


def affecting_service(params: Mapping[str, object]) -> dict[str, object]:
    """Returns the parameters whose change alters what is served."""
    return {key: value for key, value in params.items() if key not in BOOKKEEPING}


def affecting_engine(params: Mapping[str, object]) -> dict[str, object]:
    """Returns the parameters whose change reaches beyond the proxy."""
    return {key: value for key, value in params.items() if key not in OF_THE_PROXY}
