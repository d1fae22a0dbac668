"""What Pulumi tells a router on a node of a rented pool, and what it says of the price."""

import os
import re
from unittest import mock

import httpx

from gpunode import clouds
from gpunode.clouds.lifecycle.power import Power
from gpunode.control.machines import Unreported
from gpunode.state import properties
from gpunode.state.rental import dollars
from tests.support.nodes import MACHINES
from tests.support.stacks import LLAMACPP

RENTED = {"machine": MACHINES["vast"], "timeouts": {"boot": "10h"}}
GROUPS = {
    "edge": {"machine": "local"},
    "chat": RENTED | {"engines": {"llamacpp": LLAMACPP}, "scale": {}},
    "other": RENTED | {"limits": {"idle": "1h"}},
}
DEAD = {"machine": {"provider": "ssh", "hosts": {"x": "127.0.0.1:1"}}, "timeouts": {"ssh": "20s"}}


def stored(stack, kind, title):
    found = properties.unpack(stack.checkpoint().of_kind(kind))
    return next(props for props in found if props["title"] == title)


def prices_of(stack, node):
    return stored(stack, "Machine", f"{node}: machine")["prices"]


def park(stack, cloud, node):
    instance = stored(stack, "Machine", f"{node}: machine")["instance"]
    cloud.stop(next(machine for machine in cloud.machines() if str(machine["id"]) == instance))


def test_only_an_edit_changes_what_the_router_is_told(stack, vast, downloads):
    downloads.add_makers()
    text = stack.configure(GROUPS, router="edge").up().text
    assert "chat: the router wakes the node for a request" in text
    prices = prices_of(stack, "chat-0")
    running, parked = dollars(prices["running"]), dollars(prices["parked"])
    assert f"chat: {running} an hour (up {running}) at count, and {parked} at scale.min" in text
    [pool] = stored(stack, "Step", "edge-0: router")["params"]["pools"]
    [member] = pool["members"]
    assert "obstacle" not in member and member["prices"] == prices
    assert stack.outputs().endpoint("chat").url == stack.outputs().url

    a_park_and_a_wake_are_no_change(stack, vast, member["machine"])
    a_newcomer_gets_in_though_another_host_fails(stack, vast)
    stack.destroy()
    assert vast.leftovers() == []


def a_park_and_a_wake_are_no_change(stack, cloud, handle):
    park(stack, cloud, "chat-0")
    parked = stack.preview()
    with mock.patch.dict(os.environ, stack.environment), mock.patch.object(clouds, "_clouds", {}):
        Power(handle, lambda name: None).start(Unreported("chat-0"))
    for run in (parked, stack.preview()):
        after_the_refresh = run.text.split("pulumi:pulumi:Stack: (same)", 1)[1]
        assert run.changes == {} and "--outputs:--" not in after_the_refresh, run.text
        assert re.search(r"the stack: \S+ an hour \(no change\)", run.text)

    park(stack, cloud, "other-0")
    running, parked = (prices_of(stack, "other-0")[key] for key in ("running", "parked"))
    assert f"other: {dollars(running)} an hour (up {dollars(running - parked)})" in stack.up().text


def a_newcomer_gets_in_though_another_host_fails(stack, cloud):
    park(stack, cloud, "chat-0")
    url, starts = stack.outputs().url, sum(cloud.starts.values())
    dead = DEAD | {"engines": GROUPS["chat"]["engines"]}
    clients = {"default": {}, "ci": {"requests_per_minute": 5}}
    changes = stack.configure(GROUPS | {"dead": dead}, clients=clients).up(ok=False).changes
    assert "edge-0/base" in changes and not [name for name in changes if name.startswith("chat")]
    [key] = (k["key"] for k in stack.checkpoint().of_kind("ApiKey") if k["client"] == "ci")
    listed = httpx.get(f"{url}/models", headers={"x-api-key": key}, trust_env=False)
    assert [model["id"] for model in listed.json()["data"]] == ["smol"]
    assert sum(cloud.starts.values()) == starts
