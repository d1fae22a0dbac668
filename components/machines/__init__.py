"""Machines. Each provider is a module of its name here, with a function `make`."""

import importlib

import pulumi

from components.machines.base import Machine
from dynamic_providers.identity import Identity
from gpunode.plan.nodes import NodePlan

__all__ = ["Machine", "make"]


def make(plan: NodePlan, identity: Identity, parent: pulumi.Resource) -> Machine:
    module = importlib.import_module(f"{__name__}.{plan.provider}")
    machine: Machine = module.make(plan, identity, parent)
    return machine
