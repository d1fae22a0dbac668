"""Pulumi components: a Fleet has GpuNodes, and each of those a machine and its Provisioning."""

from components.fleet import Fleet
from components.machines import Machine
from components.node import GpuNode
from components.provisioning import Provisioning

__all__ = ["Fleet", "GpuNode", "Machine", "Provisioning"]
