"""Plans the step that runs a node's gateway. The components add its address and certificates."""

from gpunode.common.params.gateway import GatewayParams
from gpunode.plan.drafts import GATEWAY, ROUTER, Draft
from gpunode.plan.environment import tool_settings
from gpunode.plan.steps import access, kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.stack import Stack


def step(draft: Draft, stack: Stack, after: str) -> StepPlan | None:
    if not draft.has_gateway:
        return None
    written = draft.group.access
    params: GatewayParams = {
        "caddy": tool_settings("caddy", stack.tools.caddy),
        "inner_port": draft.proxy_port(GATEWAY),
        "metrics": dict(access.scraped(draft).values()),
    }
    if port := access.gateway_port(draft):
        params["port"] = port
    if port and draft.runs_router:
        params["router"] = draft.proxy_port(ROUTER)
    if port and written.mode == "https":
        params["control_planes"] = access.control_planes(draft)
    if port and (domain := access.domain_of(draft)):
        params["acme"] = {"domain": domain, "url": written.acme_url, "email": written.acme_email}
    # Until the engines have passed their tests, clients keep the way in that they know.
    engines = (f"serve.{name}" for name in draft.served)
    return kinds.GATEWAY.plan(params, after=(after, *engines))
