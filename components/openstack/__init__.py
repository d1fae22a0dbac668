"""The parts of an OpenStack node. A Fleet uses them, and so can any program."""

from components.openstack.keypair import Keypair
from components.openstack.network import Network
from components.openstack.port import FloatingIp, Port
from components.openstack.security_group import SecurityGroup
from components.openstack.server import Server
from components.openstack.site import Site
from components.openstack.volume import BootVolume, DataVolume

__all__ = [
    "BootVolume",
    "DataVolume",
    "FloatingIp",
    "Keypair",
    "Network",
    "Port",
    "SecurityGroup",
    "Server",
    "Site",
]
