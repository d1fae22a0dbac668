"""The table of the kinds of step: all that the operator's side knows about each.

Nothing else asks which kind a step is in order to decide how to treat it. A kind's types are in
`gpunode.common.params`, its planning beside this file, and its code in `gpunode.node.steps`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpunode.common import outlines
from gpunode.common.params.changes import OF_THE_PROXY
from gpunode.plan.steps.step import AnyKind, Late, OnChange, StepKind, Uploads

if TYPE_CHECKING:
    from gpunode.common.params.agent import AgentContext, AgentParams, AgentSecrets
    from gpunode.common.params.base import BaseContext, BaseParams, BaseSecrets
    from gpunode.common.params.custom import CustomContext, CustomParams, CustomSecrets
    from gpunode.common.params.driver import DriverContext, DriverParams
    from gpunode.common.params.engine import EngineParams
    from gpunode.common.params.firewall import FirewallParams
    from gpunode.common.params.gateway import GatewayParams, GatewaySecrets
    from gpunode.common.params.limits import LimitsContext, LimitsParams
    from gpunode.common.params.metrics import MetricsParams
    from gpunode.common.params.models import ModelsContext, ModelsParams
    from gpunode.common.params.router import RouterParams, RouterSecrets
    from gpunode.common.params.serve import ServeContext, ServeParams
    from gpunode.common.params.step import Context, Secrets
    from gpunode.common.params.volume import VolumeContext, VolumeParams
    from gpunode.common.params.wireguard import WireGuardParams, WireGuardSecrets

LIMITS: StepKind[LimitsParams, LimitsContext, Secrets] = StepKind(
    "limits",
    title="the limits",
    revision=3,
    late=(Late.CLOUD, Late.CLUSTER_WATCHDOGS),
    leaves_data=False,
    announced_params=(
        "idle",
        "max_uptime",
        "hours_per_day",
        "usd_per_month",
        "then",
        "enforced_by",
    ),
)
BASE: StepKind[BaseParams, BaseContext, BaseSecrets] = StepKind(
    "base",
    late=(Late.API_KEYS, Late.ROUTER_KEYS, Late.TUNNEL_KEYS, Late.CLUSTER_GUARD),
    is_announced=False,
)
DRIVER: StepKind[DriverParams, DriverContext, Secrets] = StepKind("driver", activity="driver")
VOLUME: StepKind[VolumeParams, VolumeContext, Secrets] = StepKind("volume", late=(Late.DEVICE,))
ENGINE: StepKind[EngineParams, Context, Secrets] = StepKind(
    "engine",
    activity="engine install",
    revision=2,
    is_used_by_clients=True,
    on_change=OnChange.PREPARES,
    is_announced=False,
)
MODELS: StepKind[ModelsParams, ModelsContext, Secrets] = StepKind(
    "models",
    activity="model download",
    late=(Late.COMMITS,),
    is_used_by_clients=True,
    on_change=OnChange.PREPARES,
    is_announced=False,
)
SERVE: StepKind[ServeParams, ServeContext, Secrets] = StepKind(
    "serve",
    title="the engine {subject}",
    activity="load and test",
    revision=3,
    late=(Late.API_KEYS, Late.LOCAL_PORT, Late.CLUSTER_RANK),
    is_used_by_clients=True,
    on_change=OnChange.RESTARTS,
    live_params=OF_THE_PROXY,
)
FIREWALL: StepKind[FirewallParams, Context, Secrets] = StepKind(
    "firewall",
    title="the node's firewall",
    late=(Late.ADMISSION,),
    is_used_by_clients=True,
    announced_params=("ports", "sources", "challenge_from"),
)
WIREGUARD: StepKind[WireGuardParams, Context, WireGuardSecrets] = StepKind(
    "wireguard",
    title="WireGuard",
    late=(Late.WIREGUARD_NETWORK,),
    is_used_by_clients=True,
)
GATEWAY: StepKind[GatewayParams, Context, GatewaySecrets] = StepKind(
    "gateway",
    title="the gateway",
    revision=3,
    late=(Late.API_KEYS, Late.GATEWAY_IDENTITY),
    is_used_by_clients=True,
    announced_params=("port",),
)
ROUTER: StepKind[RouterParams, Context, RouterSecrets] = StepKind(
    "router",
    title="the router",
    late=(Late.ROUTER_TABLE,),
    is_used_by_clients=True,
    waits_for_volume=False,
    is_announced=False,  # the resource `Router` is
)
METRICS: StepKind[MetricsParams, Context, Secrets] = StepKind("metrics")
CUSTOM: StepKind[CustomParams, CustomContext, CustomSecrets] = StepKind(
    "custom",
    title="the step {subject}",
    activity="your steps",
    uploads=Uploads.FILES,
    hides_url_secrets=False,  # gpunode downloads nothing for it, and its parameters are the user's
    on_change=OnChange.RUNS_AGAIN,
    outliner=lambda params, context: outlines.of_custom_step(params),
)
AGENT: StepKind[AgentParams, AgentContext, AgentSecrets] = StepKind(
    "agent",
    title="the agent {subject}",
    activity="agents",
    late=(Late.AGENT_SETTINGS,),
    uploads=Uploads.PROGRAM,
    outliner=outlines.of_agent_step,
    has_data_folder=True,
)

_KINDS = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, StepKind)}


def named(name: str) -> AnyKind:
    """Returns the description of the kind that a planned or stored step names."""
    return _KINDS[name]


def names() -> list[str]:
    return list(_KINDS)
