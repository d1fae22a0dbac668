"""Machines. Each kind is a module here with a function `make`; the clouds share `rented`."""

import importlib

import pulumi

from components.machines.base import Commons, Machine
from gpunode.plan.nodes import NodePlan

__all__ = ["Commons", "Machine", "make"]


def make(plan: NodePlan, commons: Commons, parent: pulumi.Resource) -> Machine:
    module = importlib.import_module(f"{__name__}.{'rented' if plan.rental else plan.provider}")
    machine: Machine = module.make(plan, commons, parent)
    return machine
