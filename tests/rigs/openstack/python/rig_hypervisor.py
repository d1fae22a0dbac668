"""Nova's fake hypervisor, plus four PCI GPUs and servers that outlive a restart."""

import json
from typing import ClassVar

from nova import context, objects
from nova.virt import fake


class RigDriver(fake.FakeDriver):
    capabilities: ClassVar = dict(
        fake.FakeDriver.capabilities,
        supports_migrate_to_same_host=True,
        supports_image_type_qcow2=True,
    )

    def init_host(self, host):
        super().init_host(host)
        for server in objects.InstanceList.get_by_host(context.get_admin_context(), host):
            self.instances[server.uuid] = fake.FakeInstance(
                server.name, server.power_state, server.uuid
            )

    def get_host_ip_addr(self):
        return "127.0.0.1"

    def get_available_resource(self, nodename):
        gpus = [
            {
                "dev_id": f"pci_0000_8{n}_00_0",
                "address": f"0000:8{n}:00.0",
                "numa_node": None,
                "vendor_id": "10de",
                "product_id": "2684",
                "label": "gpu",
                "dev_type": "type-PCI",
            }
            for n in range(4)
        ]
        return dict(
            super().get_available_resource(nodename), pci_passthrough_devices=json.dumps(gpus)
        )
