"""The makers' own clients against the simulators. Both are pointed at loopback before they load."""
# ruff: noqa: E501

import json
import os

import pytest

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.vast import Vast
from tests.support import assets

pytestmark = pytest.mark.slow("the makers' clients")

HYPERSTACK = """
import json, sys, time
import hyperstack as h

client = h.ApiClient(h.Configuration(host=sys.argv[1], api_key={"apiKey": "key"}, retries=0))
vms, volumes, seen = h.VirtualMachineApi(client), h.VolumeApi(client), {}

def wait(status):
    while (vm := vms.get_vm(number).instance).status != status:
        time.sleep(0.05)
    return vm

environment = h.EnvironmentApi(client).create_environment(h.CreateEnvironment(name="e", region="CANADA-1"))
key = h.KeypairApi(client).import_key_pair(h.ImportKeypairPayload(name="k", environment_name="e", public_key="ssh-ed25519 A"))
seen["account"] = h.OrganizationApi(client).retrieve_organization_information().organization.id
flavor = h.FlavorApi(client).list_flavors().data[0].flavors[0]
seen["flavor"], seen["features"] = flavor.name, flavor.features
seen["credit"] = h.CreditApi(client).get_user_credit().data.credit
image = h.ImageApi(client).list_images().images[0].images[0].name
seen["price"] = json.loads(h.PricebookApi(client).get_pricebook_without_preload_content().data)[0]["value"]
request = dict(name="a", environment_name="e", key_name="k", flavor_name=seen["flavor"], image_name=image)
number = vms.create_vms(h.CreateInstancesPayload(**request, count=1, assign_floating_ip=True)).instances[0].id
wait("ACTIVE")
rule = dict(direction="ingress", ethertype="IPv4", protocol="tcp", remote_ip_prefix="10.0.0.0/8")
rule = vms.create_firewall_rule_for_vm(number, h.CreateSecurityRulePayload(**rule)).security_rule
vms.add_vm_label(number, h.EditLabelOfAnExistingVMPayload(labels=["b"]))
volume = volumes.create_volume(h.CreateVolumePayload(name="v", environment_name="e", volume_type="Cloud-SSD", size=5)).volume
h.VolumeAttachmentApi(client).attach_volumes_to_vm(number, h.AttachVolumesPayload(volume_ids=[volume.id]))
[vm] = vms.list_vms(page=1, page_size=50, search="A").instances
seen["vm"] = [vm.flavor.gpu, vm.floating_ip_status, vm.labels, vm.security_rules[-1].remote_ip_prefix, vm.volume_attachments[0].volume.name]
seen["volume"] = volumes.list_volumes().volumes[0].attachments[0].instance_id == number
vms.delete_firewall_rule_for_vm(number, rule.id)
vms.hibernate_vm(number, retain_ip="false")
seen["hibernated"] = wait("HIBERNATED").floating_ip
vms.restore_vm_from_hibernation(number)
wait("ACTIVE")
[bill] = h.BillingApi(client).get_vm_billing_history(start_date="2026-01-01T00:00:00", page=1, per_page=5).billing_history_vm.billing_history
seen["billed"] = bill.attributes.infrahub_id == number and bill.metrics.incurred_bill > 0
vms.delete_vm(number)
try:
    wait("never")
except h.exceptions.NotFoundException as error:
    seen["gone"] = error.status
volumes.delete_volume(volume.id)
h.KeypairApi(client).delete_key_pair(key.keypair.id)
h.EnvironmentApi(client).delete_environment(environment.environment.id)
print(json.dumps(seen))
"""

VAST = """
import json, sys, time
from vastai import VastAI

vast, seen = VastAI(api_key="key", server_url=sys.argv[1]), {}

def wait(status):
    while True:
        time.sleep(0.2)
        if ((row := vast.show_instance(id=number)) or {}).get("actual_status") == status:
            return row

offers = vast.search_offers(query="gpu_name=RTX_4090 num_gpus=1 gpu_ram>=24 reliability>0.98")
seen["offers"] = [offer["id"] for offer in offers]
number = vast.create_instance(id=offers[0]["id"], image="ubuntu:24.04", disk=60, label="a", runtype="ssh_direc ssh_proxy")["new_contract"]
wait("running")
seen["attached"] = vast.attach_ssh(instance_id=number, ssh_key="ssh-ed25519 A")["success"]
vast.label_instance(id=number, label="b")
seen["listed"] = [[row["label"], row["gpu_name"], list(row["ports"])] for row in vast.show_instances()]
vast.stop_instance(id=number)
seen["stopped"] = wait("exited")["intended_status"]
vast.start_instance(id=number)
wait("running")
vast.destroy_instance(id=number)
seen["gone"] = wait(None)
charges = vast.show_invoices_v1(charges=True, start_date=1, end_date=int(time.time()))["results"]
seen["charged"] = [row["source"] for row in charges] == [f"instance-{number}"]
seen["account"] = vast.show_user()["id"]
print(json.dumps(seen))
"""


def test_hyperstacks_client():
    python = assets.makers_client("hyperstack==1.56.1a0") / "bin/python"
    with Hyperstack() as simulator:
        assert json.loads(assets.run(python, "-c", HYPERSTACK, f"{simulator.url}/v1")) == {
            "account": 1,
            "flavor": "n3-H100x1",
            "features": {"no_hibernation": False},
            "credit": 50,
            "price": "2.500000000",
            "vm": ["H100-80G-PCIe", "ATTACHED", ["b"], "10.0.0.0/8", "v"],
            "volume": True,
            "hibernated": None,
            "billed": True,
            "gone": 404,
        }
        assert simulator.leftovers() == []


def test_vasts_client(tmp_path):
    python = assets.makers_client("vastai==1.9.1") / "bin/python"
    with Vast() as simulator:
        env = {"HOME": str(tmp_path), "PATH": os.defpath, "VASTAI_NO_UPDATE_CHECK": "1"}
        printed = assets.run(python, "-c", VAST, simulator.url, env=env | simulator.environment)
        assert json.loads(printed.splitlines()[-1]) == {
            "offers": list(range(1, 11)),
            "attached": True,
            "listed": [["b", "RTX 4090", ["22/tcp"]]],
            "stopped": "stopped",
            "gone": None,
            "charged": True,
            "account": 1,
        }
        assert simulator.leftovers() == []
