"""Plans the step that runs the router on a node. The components add its code and its replicas."""

from gpunode.common.params.goods import Good
from gpunode.common.params.router import ClientLimits, RouterParams
from gpunode.common.software.registries import PYPI
from gpunode.plan.drafts import ROUTER, Draft
from gpunode.plan.steps import kinds
from gpunode.plan.steps.step import StepPlan
from gpunode.spec.router import Client
from gpunode.spec.stack import Stack
from gpunode.state.host_requirements import Source

SOFTWARE_GB = 0.4  # with a Python of its own, on a host whose Python is too old


def _limits(client: Client) -> ClientLimits:
    found: ClientLimits = {}
    if client.requests_per_minute:
        found["requests_per_minute"] = client.requests_per_minute
    if client.concurrent:
        found["concurrent"] = client.concurrent
    if client.tokens_per_day:
        found["tokens_per_day"] = client.tokens_per_day
    if client.models:
        found["models"] = list(client.models)
    if client.expires:
        found["expires"] = client.expires.timestamp()
    return found


def clients(stack: Stack) -> dict[str, ClientLimits]:
    return {name: _limits(client) for name, client in sorted(stack.clients.items())}


def cors(stack: Stack) -> list[str]:
    return sorted({origin for group in stack.groups.values() for origin in group.access.cors})


def sources(draft: Draft) -> list[Source]:
    source = Source(what="the router's packages", places=[PYPI], goods=[Good(router=True)])
    return [source] if draft.runs_router else []


def steps(draft: Draft, stack: Stack) -> list[StepPlan]:
    if not (stack.router and draft.runs_router):
        return []
    params: RouterParams = {
        "port": draft.proxy_port(ROUTER),
        "code": "",
        "hold": stack.router.hold,
        "cors": cors(stack),
        "clients": clients(stack),
        "replicas": [],
    }
    if stack.router.account_keys:
        params["account_keys"] = sorted(stack.router.account_keys)
    return [kinds.ROUTER.plan(params)]
