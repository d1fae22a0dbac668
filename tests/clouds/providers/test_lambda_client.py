"""A client that was generated from Lambda's OpenAPI file, against the simulator on loopback."""

import json

import pytest

from tests.simulators.lambda_cloud import Lambda
from tests.support import assets

SCRIPT = """
import importlib, json, sys, time
from lambda_ai_cloud_api_client import AuthenticatedClient, models

client, seen = AuthenticatedClient(base_url=sys.argv[1], token="key"), {}

def call(name, *arguments, by=client, **bodies):
    module = importlib.import_module(f"lambda_ai_cloud_api_client.api.{name}")
    body = {"body": getattr(models, kind).from_dict(fields) for kind, fields in bodies.items()}
    reply = module.sync_detailed(*arguments, client=by, **body).parsed
    return reply.error.code if hasattr(reply, "error") else reply.data

def launch(**more):
    fields = {"region_name": "us-east-1", "instance_type_name": "gpu_1x_a10", "name": "a"}
    fields |= {"ssh_key_names": ["k"], "file_system_names": ["v"], **more}
    return call("instances.launch_instance", InstanceLaunchRequest=fields)

def wait(is_reached):
    while not is_reached(found := call("instances.get_instance", number)):
        time.sleep(0.05)
    return found

stock = call("instances.list_instance_types")["gpu_1x_a10"]
seen["type"] = [stock.instance_type.price_cents_per_hour, stock.instance_type.specs.gpus]
seen["region"] = stock.regions_with_capacity_available[0].name
seen["architectures"] = sorted({image.architecture for image in call("images.list_images")})
seen["owner"] = call("audit_events.get_audit_events").events[0].resource_owner_lrn[:18]
seen["global"] = call("firewalls.get_global_firewall_ruleset").rules[0].port_range
key = call("ssh_keys.add_ssh_key", AddSSHKeyRequest={"name": "k", "public_key": "ssh-ed25519 A"})
place = {"name": "v", "region": "us-east-1"}
volume = call("filesystems.create_filesystem", FilesystemCreateRequest=place)
refusals = [call("filesystems.create_filesystem", FilesystemCreateRequest=place)]
empty = place | {"rules": []}
rules = call("firewalls.create_firewall_ruleset", FirewallRulesetCreateRequest=empty)
refusals += [launch(region_name="us-west-1"), launch(instance_type_name="gpu_1x_gh200")]
[number] = launch(
    firewall_rulesets=[{"id": rules.id}],
    image={"family": "gpu-base-24-04"},
    tags=[{"key": "ab", "value": "c"}],
).instance_ids
wait(lambda found: found.status == "active")
rule = {"protocol": "udp", "port_range": [1, 2], "source_network": "10.0.0.0/8", "description": ""}
call("firewalls.update_firewall_ruleset", rules.id, FirewallRulesetPatchRequest={"rules": [rule]})
call("instances.post_instance", number, InstanceModificationRequest={"name": "b"})
[vm] = call("instances.list_instances")
seen["vm"] = [vm.name, vm.tags[0].key, vm.file_system_mounts[0].mount_point, bool(vm.ip)]
[listed] = call("firewalls.firewall_rulesets_list")
seen["ruleset"] = [listed.instance_ids == [number], listed.rules[0].protocol]
seen["in use"] = call("filesystems.list_filesystems")[0].is_in_use
refusals.append(call("firewalls.delete_firewall_ruleset", rules.id))
refusals.append(call("filesystems.filesystem_delete", volume.id))
ended = call("instances.terminate_instance", InstanceTerminateRequest={"instance_ids": [number]})
seen["ended"] = ended.terminated_instances[0].status
refusals.append(wait(lambda found: isinstance(found, str)))
stranger = AuthenticatedClient(base_url=sys.argv[1], token="wrong")
seen["refusals"] = [*refusals, call("ssh_keys.list_ssh_keys", by=stranger)]
call("firewalls.delete_firewall_ruleset", rules.id)
call("filesystems.filesystem_delete", volume.id)
call("ssh_keys.delete_ssh_key", key.id)
print(json.dumps(seen))
"""


@pytest.mark.slow("a client from PyPI")
def test_the_generated_client_reads_every_reply():
    python = assets.makers_client("lambda-ai-cloud-api-client==2.4.1") / "bin/python"
    with Lambda() as simulator:
        simulator.is_rate_limited, simulator.sold_out = False, {"gpu_1x_gh200"}
        simulator.switch_on("audit_events_nested")
        assert json.loads(assets.run(python, "-c", SCRIPT, simulator.url)) == {
            "type": [129, 1],
            "region": "us-east-1",
            "architectures": ["arm64", "x86_64"],
            "owner": "lrn:cloud:account:",
            "global": [22, 22],
            "vm": ["b", "ab", "/lambda/nfs/v", True],
            "ruleset": [True, "udp"],
            "in use": True,
            "ended": "terminating",
            "refusals": [
                "global/duplicate",
                "instance-operations/launch/file-system-in-wrong-region",
                "instance-operations/launch/insufficient-capacity",
                "firewall-rulesets/firewall-ruleset-in-use",
                "filesystems/filesystem-in-use",
                "global/object-does-not-exist",
                "global/invalid-api-key",
            ],
        }
        assert simulator.leftovers() == []
