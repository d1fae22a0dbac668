"""gpunode as a library: the stack file's Fleet, and beside it a server of this program's own."""

import pulumi
from pulumi_openstack import compute, networking

from components import Fleet, Machine, Provisioning
from components.library import plan_nodes
from dynamic_providers.identity import Identity

config = pulumi.Config("example")

fleet = Fleet("fleet")
for name, value in fleet.outputs.items():
    pulumi.export(name, value)

# Before the server, so that a mistake in these keys rents nothing.
engine = {"model": {"hf": config.require("model")}, "device": config.get("device") or "gpu"}
[plan] = plan_nodes("own", {"engines": {"ollama": engine}}, ["box"]).values()

identity = Identity("box")  # an SSH key, and the token by which the host knows this stack
key = compute.Keypair("box", public_key=identity.public_key)
group = networking.SecGroup("box")
ssh = networking.SecGroupRule(
    "ssh",
    security_group_id=group.id,
    direction="ingress",
    ethertype="IPv4",
    protocol="tcp",
    port_range_min=22,
    port_range_max=22,
    remote_ip_prefix=config.require("allow_from"),
)
port = networking.Port(
    "box", network_id=config.require("network_id"), security_group_ids=[group.id]
)
address = networking.FloatingIp("box", pool=config.require("pool"), port_id=port.id).address
server = compute.Instance(
    "box",
    flavor_name=config.require("flavor"),
    key_pair=key.name,
    networks=[{"port": port.id}],
    block_devices=[
        {
            "source_type": "image",
            "uuid": config.require("image_id"),
            "destination_type": "volume",
            "volume_size": 40,
            "delete_on_termination": True,
        }
    ],
)

login = {
    "address": pulumi.Output.concat(config.require("user"), "@", address),
    "private_key": identity.private_key,
    "is_rented": True,  # so your ssh config and known_hosts do not count
    "is_new": True,  # so a refused key is tried again while it boots
}
machine = Machine(server.id, login, opened=ssh.id, deleted_with=server)
api_keys = {"default": pulumi.Output.from_input(fleet.outputs["api_keys"])["default"]}
Provisioning(plan, machine, identity.token, api_keys)

pulumi.export("box", {"ssh": login["address"], "port": plan.endpoints["ollama"].port})
pulumi.export("box_key", identity.private_key)
