"""Plans the base step, on which all others rest."""

from gpunode.common.host import Mirror
from gpunode.common.params.base import BaseParams
from gpunode.plan.drafts import Draft
from gpunode.plan.steps import access, kinds, router
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.stack import Stack
from gpunode.state.host_requirements import HostRequirements


def step(draft: Draft, needs: HostRequirements, proxy: Mirror, stack: Stack) -> StepPlan:
    params: BaseParams = {}
    if needs.guard:
        params["guard"] = {"optional": True} if "guard" in needs.ignore else {}
    # The tunnel is part of this step, so that a node with one engine needs no further resource.
    if ports := access.tunnel_ports(draft):
        params["tunnel"] = {"ports": ports}
    # Pulumi starts no step after a failure, and the router's own waits for the other nodes' hosts.
    if draft.runs_router:
        params["router_clients"] = router.clients(stack)
    if proxy:  # the node keeps it for checks and removals
        params["mirror"] = proxy
    return kinds.BASE.plan(params, after=())
