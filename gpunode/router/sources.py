"""Builds the table of a router on the operator's or a client's machine."""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

from gpunode.common.params.router import (
    ROUTER_CLIENT,
    STATUS_CLIENT,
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
from gpunode.control.project import Project, config_values
from gpunode.control.state import Node, State
from gpunode.router import state_pools
from gpunode.router.clients import key_digest
from gpunode.spec.loading.load import look_up
from gpunode.spec.router import Router

_KEYS_SECONDS = 300  # after which the clouds' keys are read again, since they may be replaced

_log = logging.getLogger("gpunode.router")


class Reading(NamedTuple):
    """Holds what `gpunode router` needs of a state or a profile."""

    table: Table
    profile: Profile
    folder: Path  # of the usage
    awaited: str = ""  # why the stack's router on a node cannot be used, if it has one
    project: Project | None = None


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
        replica["login"] = state_pools.way_in(endpoint.login)
        replica["port"] = endpoint.port
    else:
        replica["url"] = endpoint.origin
        if endpoint.access == "https":
            replica["tls"] = _tls(profile, endpoint)
    return replica


def _pool_replica(endpoint: Endpoint, node: Node) -> Replica:
    """The scaler finds out whether it runs, and where. The state may be long out of date."""
    replica: Replica = {"node": endpoint.node, "engine": endpoint.engine, "models": endpoint.models}
    replica["routes"] = endpoint.routes or []
    if node.connection.local_folder:
        replica["url"] = f"http://127.0.0.1:{endpoint.port}"
    else:
        replica["login"], replica["port"] = state_pools.way_in(node.connection), endpoint.port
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
    for endpoint in served:
        node = state.nodes[endpoint.node]
        if node.parking.is_scaled:
            table["replicas"].append(_pool_replica(endpoint, node))
        elif node.phase.is_parked:
            table["replicas"].append(_replica(profile, endpoint, is_parked=True))
    table["clients"] = {
        name: _client(k, state.limits_of(name)) for name, k in state.api_keys.items()
    }
    if router := state.router:
        table["clients"][ROUTER_CLIENT] = _client(state.router_key)
        table["clients"][STATUS_CLIENT] = _client(state.status_key, {"models": []})
        table["node_key"], table["passes_keys_on"] = state.router_key, False
        table["cors"], table["hold"] = router["cors"], router["hold"]
        table["pools"] = state_pools.of(state)
    return Reading(
        table, profile, state.usage_folder(), clients.why_no_router(state), state.project
    )


class Source:
    """Gives a running router its tables."""

    def __init__(self, follower: Follower[Reading]) -> None:
        self._follower = follower
        self._given: Table | None = None
        self._keys: dict[str, str | None] = {}
        self._keys_expire, self._reading_keys = 0.0, threading.Lock()

    def cloud_key(self, name: str) -> str | None:
        with self._reading_keys:
            project = self._follower.current.project
            if project and time.monotonic() >= self._keys_expire:
                self._keys = config_values(project.config())
                self._keys_expire = time.monotonic() + _KEYS_SECONDS
        return look_up(self._keys, name)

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
