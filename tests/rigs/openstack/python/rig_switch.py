"""An ML2 driver that binds every port at once, in place of an L2 agent."""

from neutron_lib.plugins.ml2 import api


class Driver(api.MechanismDriver):
    connectivity = "l2"

    def initialize(self):
        pass

    def bind_port(self, context):
        context.set_binding(
            context.segments_to_bind[0]["id"], "bridge", {"port_filter": True}, status="ACTIVE"
        )
