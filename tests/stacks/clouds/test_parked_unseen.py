"""Pulumi lives with nodes that are parked and woken behind its back. No router runs here."""

import functools
import os
import time
from unittest import mock

import pytest

from gpunode import clouds
from gpunode.clouds.lifecycle.power import Power, handle_of
from gpunode.common.scaling import spending
from gpunode.common.scaling.interval_store import IntervalStore
from gpunode.control.machines import Unreported
from gpunode.remote import pool
from gpunode.state import properties
from gpunode.state.login import Connection
from tests.support import gpus
from tests.support.calendar_days import one_day_for
from tests.support.consoles import HyperstackConsole, OpenStackConsole
from tests.support.nodes import MACHINES
from tests.support.stacks import LLAMACPP, eventually

MARK = {"run": "touch ~/mark", "check": "test -e ~/mark"}
EXTRA = {"run": "touch ~/extra", "remove": "rm ~/extra"}
STARTED = "it is parked, and is started to apply a change"


def stored(stack, kind, node):
    found = properties.unpack(stack.checkpoint().of_kind(kind))
    return [props for props in found if props["title"].startswith(f"{node}: ")]


def pending(stack, node):
    steps = [step["name"] for step in stored(stack, "Step", node) if step["pending"]]
    return steps + stored(stack, "Host", node)[0].get("pending", [])


def power(stack, node):
    with mock.patch.dict(os.environ, stack.environment), mock.patch.object(clouds, "_clouds", {}):
        return Power(handle_of(*stored(stack, "Machine", node)), lambda name: None)


def has_file(host, name):
    return host.succeeds(f"find /home /root -maxdepth 2 -name {name} | grep .")


def expect_no_change(stack, *arguments):
    run = stack.preview(*arguments)
    after_the_refresh = run.text.rpartition("pulumi:pulumi:Stack: (same)")[2]
    assert not (run.changes or "drift" in run.text or "--outputs:--" in after_the_refresh), run.text


def spend_the_month(stack, node):
    one_day_for(180)
    now = time.time()
    dear = spending.interval(now - 1, now, True, {"running": 1000 * spending.HOUR, "parked": 0})
    IntervalStore(stack.folder / ".gpunode/_usage" / stack.name).add(node, [dear])


class VastPool:
    NODES = ("chat-0", "chat-1")

    def __init__(self, stack, cloud):
        self.stack, self.cloud, self.steps = stack, cloud, {"mark": MARK, "extra": EXTRA}
        self.group = {"machine": MACHINES["vast"], "count": 2, "engines": {"llamacpp": LLAMACPP}}
        self.group |= {"timeouts": {"boot": "10h"}, "scale": {}, "limits": {"usd_per_month": 500}}

    def write(self, **keys):
        return self.stack.configure({"chat": self.group | {"steps": self.steps}}, router={}, **keys)

    def machine(self, node):
        [props] = stored(self.stack, "Machine", node)
        return next(m for m in self.cloud.machines() if str(m["id"]) == props["instance"])

    def running(self):
        return [n for n in self.NODES if self.machine(n)["intended_status"] == "running"]

    def park(self):
        for node in self.running():
            self.cloud.stop(self.machine(node))


def test_up_starts_only_those_nodes_of_a_rented_pool_that_it_has_to_change(stack, vast, downloads):
    downloads.add_makers()
    nodes = VastPool(stack, vast)
    nodes.write().up()
    assert nodes.running() == ["chat-0", "chat-1"]
    a_park_is_no_change(stack, nodes)
    a_wake_at_another_port_is_no_change(stack, nodes)
    drift_is_mended_on_its_node_alone(stack, nodes)
    a_taken_gpu_leaves_the_change_pending_there(stack, nodes)
    a_spent_budget_fails_one_up(stack, nodes)
    a_new_key_of_the_routers_reaches_all(stack, nodes)
    stack.destroy()
    assert vast.leftovers() == []


def a_park_is_no_change(stack, nodes):
    nodes.park()
    expect_no_change(stack)
    nodes.group["scale"] = {"min": 1}
    changed = nodes.write(clients=["default", "ann"]).up().changes
    assert nodes.running() == [] and not [name for name in changed if name.startswith("chat")]
    assert {node.status for node in stack.outputs().nodes.values()} == {"ready"}


def a_wake_at_another_port_is_no_change(stack, nodes):
    power(stack, "chat-0").start(Unreported("chat-0"))
    expect_no_change(stack)  # its engine may still be loading
    expect_no_change(stack, "--refresh=false")


def drift_is_mended_on_its_node_alone(stack, nodes):
    def has_drifted():
        return "chat-0: step.mark: drift" in stack.pulumi("refresh", "--yes", "--skip-preview")

    nodes.machine("chat-0")["_host"].run("rm ~/mark")
    eventually(has_drifted)
    nodes.park()
    mended = stack.up()
    assert mended.changes == {"chat-0/step.mark": "update"} and f"chat-0: {STARTED}" in mended.text
    assert nodes.running() == ["chat-0"]
    assert nodes.machine("chat-0")["_host"].succeeds("test -e ~/mark")


def a_taken_gpu_leaves_the_change_pending_there(stack, nodes):
    nodes.park()
    nodes.cloud.take_gpu(nodes.machine("chat-1"))
    nodes.steps = {"mark": MARK | {"run": "touch ~/mark ~/second"}}
    failed = nodes.write().up("--refresh=false", ok=False).text
    assert "chat-1: it cannot be started now" in failed and nodes.running() == ["chat-0"]
    assert nodes.machine("chat-0")["_host"].succeeds("test -e ~/second")
    assert pending(stack, "chat-0") == [] and pending(stack, "chat-1") == [
        "step.mark",
        "step.extra",
    ]

    nodes.cloud.free_gpu(nodes.machine("chat-1"))
    stack.up()
    for node in nodes.NODES:
        assert nodes.machine(node)["_host"].succeeds("test -e ~/second && ! test -e ~/extra")
        assert pending(stack, node) == []
    expect_no_change(stack)


def a_spent_budget_fails_one_up(stack, nodes):
    nodes.park()
    spend_the_month(stack, "chat-0")
    before, nodes.steps = nodes.steps, {"mark": MARK}
    failed = nodes.write().up(ok=False).text
    assert "chat-0: it is not started, since its usd_per_month is spent until" in failed
    assert nodes.running() == ["chat-1"] and pending(stack, "chat-0") == ["step.mark"]
    assert "is spent until" in stack.up().text
    assert stack.outputs().nodes["chat-0"].status == "parked"

    nodes.steps = before
    assert "is spent until" not in nodes.write().up().text
    assert nodes.running() == ["chat-1"] and pending(stack, "chat-0") == []
    nodes.group["limits"] = {"usd_per_month": 5000}
    nodes.write().up()
    assert nodes.running() == ["chat-0", "chat-1"]


def a_new_key_of_the_routers_reaches_all(stack, nodes):
    nodes.park()
    stack.up("--replace", "**::fleet/_router")
    [key] = (k["key"] for k in stack.checkpoint().of_kind("ApiKey") if k["client"] == "_router")
    for node in nodes.NODES:
        assert nodes.machine(node)["_host"].succeeds(f"grep -rqF {key} /opt/gpunode/services")


@pytest.mark.soak
def test_a_shelved_pool_is_started_at_its_lasting_address(stack, openstack, downloads):
    downloads.add_makers()
    console, keys = OpenStackConsole(stack, openstack), {"engines": {"llamacpp": LLAMACPP}}
    console.configure({}, scale={}, **keys).configure(router={}).up()
    power(stack, "chat-0").park(Unreported("chat-0"))
    assert console.is_parked()
    expect_no_change(stack)
    changed = console.configure({}, scale={}, steps={"mark": MARK}, **keys).up()
    assert (changed.changes, changed.plugin_changes) == ({"chat-0/step.mark": "create"}, {})
    assert has_file(console.host, "mark")
    stack.destroy()


def test_a_node_that_was_started_without_pulumi_is_followed(stack, hyperstack):
    console, steps = HyperstackConsole(stack, hyperstack), {"mark": MARK, "extra": EXTRA}
    limits = {"usd_per_month": 500, "resume": "manual"}
    console.configure(limits, steps=steps).up()
    machine, before = power(stack, "chat-0"), stack.outputs().nodes["chat-0"].address
    park, start = (functools.partial(f, Unreported("")) for f in (machine.park, machine.start))

    def changed_parts(run):
        return {name: op for name, op in run.changes.items() if name.startswith("chat")}

    park()
    parked = stack.up()
    assert changed_parts(parked) == {} and stack.outputs().nodes["chat-0"].status == "parked"
    start()
    eventually(lambda: console.host.succeeds("pgrep -f 'limits[.]watchdog'"))
    assert changed_parts(stack.up()) == {}
    after = stack.outputs().nodes["chat-0"]
    assert after.status == "ready" and after.address != before

    park()
    console.configure(limits, steps={"mark": MARK}).up()
    assert pending(stack, "chat-0") == ["step.extra"]
    start()
    eventually(lambda: console.host.succeeds("pgrep -f 'limits[.]watchdog'"))
    stack.up()
    assert pending(stack, "chat-0") == [] and not has_file(console.host, "extra")

    park()
    spend_the_month(stack, "chat-0")
    left = console.configure({"usd_per_month": 500}, steps={"mark": MARK}).up().text
    assert (
        "it is not started, since its usd_per_month is spent until" in left and console.is_parked()
    )
    replaced = {
        "chat": {"machine": MACHINES["hyperstack"] | {"flavor": "n3-H100x1", "disposable": True}}
    }
    replaced["chat"]["limits"] = {"usd_per_month": 500, "enforced_by": "node"}
    assert "the old machine is kept" in stack.configure(replaced).up(ok=False).text
    assert hyperstack.created == 1 and console.is_parked()


def test_a_cluster_of_owned_hosts_is_started_whole(stack, hosts, downloads):
    head, worker, group = gpus.cluster(hosts, downloads)
    group |= {"scale": {}, "steps": {"mark": MARK}}
    stack.configure({"big": group}, router={}).up()
    known = properties.unpack(stack.checkpoint().of_kind("Host"))

    def clients():
        return [pool.client(Connection(**host["connection"])) for host in known]

    def serving():
        return [h.succeeds("systemctl is-active gpunode-engine.vllm") for h in (head, worker)]

    for client in clients():
        client.park()
    expect_no_change(stack)
    for client in clients():
        client.wake()
    expect_no_change(stack)

    stack.configure({"big": group | {"state": "parked"}}).up()
    assert STARTED not in stack.configure({"big": group}).up().text and serving() == [False, False]
    stack.configure({"big": group | {"steps": {"mark": MARK, "extra": EXTRA}}})
    assert STARTED in stack.preview().text
    stack.up("--target", "**::b/step.extra", "--target", "**::a", "--target", "**::b")
    assert serving() == [True, True] and has_file(worker, "extra")
    stack.up()
    expect_no_change(stack)
    for client in clients():
        client.park()
    stack.destroy()
    assert not head.succeeds("ls /opt/gpunode")
