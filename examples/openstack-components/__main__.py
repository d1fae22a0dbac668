"""One OpenStack server from gpunode's components, without a Fleet."""

import pulumi

from components import openstack
from gpunode.plan.firewall import ssh_rules
from gpunode.remote.keys import public_part

config = pulumi.Config("example")
private_key = config.require_secret("private_key")  # Ed25519, in OpenSSH's format

site = openstack.Site()
network = openstack.Network("net", site)
rules = ssh_rules([config.require("allow_from")])
group = openstack.SecurityGroup("ssh", site, rules, peers=True)
port = openstack.Port("box", site, network, group)
server = openstack.Server(
    "box",
    site,
    {"flavor": config.require("flavor")},
    port=port,
    floating_ip=openstack.FloatingIp("box", site, port),
    boot_volume=openstack.BootVolume("system", site, size_gb=20),
    data_volume=openstack.DataVolume("data", site, size_gb=1),
    keypair=openstack.Keypair("key", site, private_key.apply(public_part)),
    private_key=private_key,
    cloud_config={"runcmd": ["echo Made by Pulumi >/etc/motd"]},
)
pulumi.export("address", server.address)
