"""The router's settings. It is a resource so that the commands find them in the state."""

import pulumi

from dynamic_providers._shared.lifecycle import Record
from dynamic_providers._shared.resource import StoredResource
from gpunode.plan.router.placement import RouterPlan
from gpunode.state.resources.router import RouterProperties


class RouterLifecycle(Record[RouterProperties]):
    COMPARED = ("node", "local_port", "hold", "cors", "clients", "scales")


LIFECYCLE = RouterLifecycle()


class Router(StoredResource, module="gpunode", name="Router"):
    def __init__(
        self, name: str, plan: RouterPlan, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        inputs: RouterProperties = {
            "title": name,
            "node": plan.node,
            "local_port": plan.local_port,
            "hold": plan.hold,
            "cors": plan.cors,
            "clients": plan.clients,
        }
        if plan.scales:
            inputs["scales"] = plan.scales
        super().__init__(LIFECYCLE, name, inputs, opts)
