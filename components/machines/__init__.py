"""Machines. Each kind is a module here with a function `make`; `rented` serves the rest."""

import importlib.util

import pulumi

from components.machines.base import Commons, Machine
from gpunode.plan.nodes import NodePlan

__all__ = ["Commons", "Machine", "make"]


def make(plan: NodePlan, commons: Commons, parent: pulumi.Resource) -> Machine:
    name = f"{__name__}.{plan.provider}"
    module = importlib.import_module(
        name if importlib.util.find_spec(name) else f"{__name__}.rented"
    )
    machine: Machine = module.make(plan, commons, parent)
    return machine
