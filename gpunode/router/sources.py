"""Builds the table of a router on the operator's or a client's machine."""

import logging
from pathlib import Path
from typing import NamedTuple

from gpunode.common.params.router import (
    ROUTER_CLIENT,
    TABLE_FORMAT,
    ClientLimits,
    Replica,
    Table,
    TableClient,
    Tls,
)
from gpunode.control import clients, endpoints
from gpunode.control.endpoints import Endpoint
from gpunode.control.following import Follower
from gpunode.control.profile import Profile
from gpunode.control.state import State
from gpunode.router.clients import key_digest
from gpunode.spec.router import Router
from gpunode.state.login import Login

# The rest of a login may change while the way to the node stays, which must not be opened anew.
_WAY_IN = Login.model_fields.keys() - {"is_new", "sudo", "sudo_password"}

_log = logging.getLogger("gpunode.router")


class Reading(NamedTuple):
    """Holds what `gpunode router` needs of a state or a profile."""

    table: Table
    profile: Profile
    folder: Path  # of the usage
    awaited: str = ""  # why the stack's router on a node cannot be used, if it has one


def _tls(profile: Profile, endpoint: Endpoint) -> Tls:
    texts: Tls = {} if endpoint.has_public_certificate else {"authority": profile.authority}
    if profile.certificate:
        texts["certificate"], texts["key"] = profile.certificate, profile.key
    return texts


def _replica(profile: Profile, endpoint: Endpoint, is_parked: bool = False) -> Replica:
    replica: Replica = {"node": endpoint.node, "engine": endpoint.engine, "models": endpoint.models}
    if endpoint.routes is not None:
        replica["routes"] = endpoint.routes
    if is_parked:
        replica["parked"] = True
    elif endpoint.login:
        replica["login"] = endpoint.login.model_dump(include=_WAY_IN, exclude_defaults=True)
        replica["port"] = endpoint.port
    else:
        replica["url"] = endpoint.origin
        if endpoint.access == "https":
            replica["tls"] = _tls(profile, endpoint)
    return replica


def _client(key: str, limits: ClientLimits | None = None) -> TableClient:
    return {"key_sha256": key_digest(key), "limits": limits or {}}


def _passing_keys_on(profile: Profile, served: list[Endpoint]) -> Table:
    """Returns the table of a router that has no key of its own, and so enforces no limits."""
    return {
        "format": TABLE_FORMAT,
        "replicas": [_replica(profile, endpoint) for endpoint in profile.endpoints],
        "clients": {profile.client: _client(profile.api_key)},
        "node_key": profile.api_key,
        "passes_keys_on": True,
        "cors": sorted({origin for endpoint in served for origin in endpoint.cors or ()}),
        "hold": Router.model_validate({}).hold,
    }


def of_profile(profile: Profile) -> Reading:
    return Reading(_passing_keys_on(profile, profile.endpoints), profile, profile.folder)


def of_state(state: State) -> Reading:
    profile, served = clients.running_profile(state), endpoints.table(state).endpoints
    table = _passing_keys_on(profile, served)
    parked = [endpoint for endpoint in served if state.nodes[endpoint.node].phase.is_parked]
    table["replicas"] += [_replica(profile, endpoint, is_parked=True) for endpoint in parked]
    table["clients"] = {
        name: _client(k, state.limits_of(name)) for name, k in state.api_keys.items()
    }
    if router := state.router:
        table["clients"][ROUTER_CLIENT] = _client(state.router_key)
        table["node_key"], table["passes_keys_on"] = state.router_key, False
        table["cors"], table["hold"] = router["cors"], router["hold"]
    return Reading(table, profile, state.usage_folder(), clients.why_no_router(state))


class Source:
    """Gives a running router its tables."""

    def __init__(self, follower: Follower[Reading]) -> None:
        self._follower = follower
        self._given: Table | None = None

    def read(self) -> Table | None:
        if self._given:
            self._follower.refresh()
        reading = self._follower.current
        if reading.table == self._given:
            return None
        if reading.profile.router_on_a_node:
            _log.warning("the stack's router now runs on a node; start gpunode router again")
        self._given = reading.table
        return reading.table
