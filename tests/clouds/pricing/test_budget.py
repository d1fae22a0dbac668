"""The price caps, in a forecast and when renting."""

import pytest

from dynamic_providers._shared import cloud as provider
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.clouds.errors import CloudError, InvalidRequest
from gpunode.clouds.lifecycle import parking
from gpunode.clouds.pricing.forecast import forecast
from gpunode.state.past import Past, PastNode
from tests.support.nodes import Node, new_process


def test_a_nodes_cap_refuses_before_renting(cloud):
    node = Node(cloud.name, max_usd_per_hour=0.4)
    for refused in (node.up, lambda: forecast([node.rental], None, provider.connect)):
        with pytest.raises(CloudError, match=r"raise the machine's max_usd_per_hour of \$0\.40"):
            refused()
    assert cloud.changes() == []


def test_the_stacks_cap_counts_what_already_bills(cloud):
    cap = {"max_usd_per_hour": 1.5 if cloud.name == "hyperstack" else 0.6}
    first = Node(cloud.name, {"count": 2}, cap).up()
    second = Node(cloud.name, {"count": 2}, cap, index=1, stack_token=first.stack_token)
    with pytest.raises(InvalidRequest, match="the stack would cost"):
        forecast([first.rental, second.rental], first.stack_token, provider.connect)
    with pytest.raises(CloudError, match="the stack would cost"):
        second.up()
    assert cloud.created == 1


def test_the_stacks_cap_holds_with_all_of_a_pool_running(cloud):
    limits = {"hours_per_day": 10, "enforced_by": "node"}
    pool = {"count": 2, "scale": {}, "engines": {"ollama": {"model": "m"}}, "limits": limits}
    first = Node(cloud.name, pool, {"router": {}}).up()
    running = first.machine["usd_per_hour"]
    parking.park(
        provider.of(first.machine), first.machine["instance"], False, ResourceLog(first.machine)
    )
    new_process()
    found = forecast([first.rental], first.stack_token, provider.connect)
    assert found.prices == {"chat-0": running} and found.present["chat-0"] < running / 2
    assert not found.resumed and not found.parked

    past = PastNode("chat-0", "chat", "chat-0", instance=first.machine["instance"])
    past.prices = first.machine["prices"]
    keys = {"router": {}, "max_usd_per_hour": 1.5 * running, "past": Past(nodes={"chat-0": past})}
    nodes = [Node(cloud.name, pool, keys, n, first.stack_token) for n in range(2)]
    with pytest.raises(InvalidRequest, match="the stack would cost"):
        forecast([node.rental for node in nodes], first.stack_token, provider.connect)
    with pytest.raises(CloudError, match="the stack would cost"):
        nodes[1].up()
    assert cloud.created == 1
