"""This machine, through a private sshd."""

import pulumi

from components.machines.base import Commons, Machine
from dynamic_providers.local import Sshd
from gpunode.plan.login import local_folder
from gpunode.plan.nodes import NodePlan


def make(plan: NodePlan, commons: Commons, parent: pulumi.Resource) -> Machine:
    folder = local_folder(pulumi.get_stack(), plan.name)
    sshd = Sshd(plan.name, folder, commons.private_key, pulumi.ResourceOptions(parent=parent))
    login = {
        "address": "localhost",
        "local_folder": sshd.path,
        "host_key": sshd.host_key,
        "private_key": commons.private_key,
    }
    return Machine(folder, login)
