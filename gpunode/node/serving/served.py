"""Tells which engines a node serves. After a failed `up` they are not those of the stack file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from gpunode.common.params.gateway import GatewayParams
from gpunode.common.params.router import RouterParams
from gpunode.common.params.serve import ServeParams
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout


def engines(layout: Layout) -> dict[str, ServeParams]:
    """Returns the last settings that passed their test, for each engine that has a proxy."""
    found = {}
    for proxy in sorted(layout.services.glob("proxy.*")):
        name = proxy.name.partition(".")[2]
        if params := engine(layout, name):
            found[name] = params
    return found


def engine(layout: Layout, name: str) -> ServeParams | None:
    """Returns the last settings of an engine that passed their test, if any did."""
    return cast("ServeParams | None", _settings_of(layout, f"serve.{name}"))


def gateway(layout: Layout) -> GatewayParams | None:
    """Returns the last settings with which the gateway started, if it ever did."""
    return cast("GatewayParams | None", _settings_of(layout, "gateway"))


def router(layout: Layout) -> RouterParams | None:
    """Returns the last settings with which the router started, unless it has been removed."""
    exists = (layout.services / "router").exists()
    return cast("RouterParams | None", _settings_of(layout, "router") if exists else None)


def router_port(layout: Layout, planned: GatewayParams | None) -> int | None:
    """Returns where the gateway finds the router, or will find it once that has started."""
    if running := router(layout):
        return running["port"]
    return planned.get("router") if planned else None


def ports(layout: Layout) -> dict[str, int]:
    """Returns the port of each engine's proxy."""
    return {name: params["port"] for name, params in engines(layout).items()}


def _settings_of(layout: Layout, step: str) -> Mapping[str, object] | None:
    """Returns the parameters of the step's last run that succeeded, if any did."""
    return StepFiles(layout, step).last_success().get("params")
