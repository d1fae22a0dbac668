"""A host that the user owns. There is nothing to rent, so it is no resource."""

import pulumi

from components.machines.base import Commons, Machine
from gpunode.plan.nodes import NodePlan


def make(plan: NodePlan, commons: Commons, parent: pulumi.Resource) -> Machine:
    assert plan.login
    return Machine(plan.login.address, plan.login.to_json())
