"""A host that the user owns. There is nothing to rent, so it is no resource."""

import pulumi

from components.machines.base import Machine
from dynamic_providers.identity import Identity
from gpunode.plan.nodes import NodePlan


def make(plan: NodePlan, identity: Identity, parent: pulumi.Resource) -> Machine:
    assert plan.login
    return Machine(plan.login.address, plan.login.to_json())
