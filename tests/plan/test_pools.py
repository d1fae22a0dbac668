"""What `scale` and budgets change in a plan, and what is refused before anything is rented."""

import pytest

from gpunode.plan.fleet import new_steps_at_once
from gpunode.plan.router import members, reach
from gpunode.spec.loading.problems import SpecError
from gpunode.state.past import Past, PastNode
from tests.support.nodes import MACHINES
from tests.support.plans import params, plan

OLLAMA = {"ollama": {"model": "m", "device": "cpu"}}
VLLM = {"vllm": {"model": "x/m"}}
EDGE = {"machine": {"provider": "ssh", "hosts": "edge"}}
POOL = {"machine": {"provider": "ssh", "hosts": "a, b"}, "engines": OLLAMA, "scale": {}}
CLUSTER = POOL | {"engines": VLLM, "cluster": True}
VAST, HYPERSTACK = ({"machine": MACHINES[name]} for name in ("vast", "hyperstack"))
OPENSTACK = {"provider": "openstack", "flavor": "f"}
HOURS = {"limits": {"hours_per_day": 10}}
OFFICE = {"days": "mon-fri", "hours": "8-18", "zone": "Europe/Berlin"}
KEY_FILE = {"key": {"text": "{{ api_keys.default }}", "mode": "600"}}


def planned(chat, router="edge", **keys):
    return plan({"chat": POOL | chat, "edge": EDGE}, router=router, **keys)


def pool(chat, **keys):
    return [node for node in planned(chat, **keys).nodes if node.group == "chat"]


@pytest.mark.parametrize("written", [{}, True, "yes"])
def test_the_defaults(written):
    found = planned({"scale": written})
    assert found.router.scales == {
        "chat": {"min": 0, "target": 2, "up_after": 60, "down_after": 900, "schedule": []}
    }
    limits = params(found.nodes[0], "limits")
    assert (limits["idle"], limits["is_scaled"], limits["then"]) == (1800, True, "park")
    assert not found.warnings


def test_the_slowest_engine_sets_the_target_and_a_cluster_counts_as_one_node():
    assert pool({"engines": OLLAMA | VLLM})[0].scale["target"] == 2
    scale = pool(CLUSTER | {"scale": {"min": 2, "schedule": OFFICE | {"min": 2}}})[0].scale
    assert (scale["target"], scale["min"]) == (32, 1)
    assert scale["schedule"] == [
        {"days": [0, 1, 2, 3, 4], "start": 480, "end": 1080, "zone": "Europe/Berlin", "min": 1}
    ]


@pytest.mark.parametrize(
    ("chat", "said"),
    [
        ({"scale": None}, "chat.scale: is blank"),
        ({"scale": 3}, "write scale: {} and count: 3"),
        ({"scale": {"max": 3}}, "scale.max: is set by the group's count"),
        (
            {"scale": {"min": 3}},
            "scale.min: is 3, but the group has only 2; lower it, or add hosts",
        ),
        ({"scale": {"schedule": [OFFICE | {"min": 3}]}}, "scale.schedule[0].min: is 3"),
        ({"scale": {"schedule": [{"days": "mon"}]}}, "scale.schedule[0].zone: is missing"),
        ({"machine": "local", "engines": {}}, "chat.scale: chat-0 has no engine"),
        ({"limits": {"idle": "5m"}}, "limits.idle: is shorter than scale.down_after, 15m"),
        (VAST | {"limits": {"then": "destroy"}}, "limits.then: is destroy, but the router wakes"),
        ({"limits": {"resume": "manual"}}, "limits.resume: is manual, but with scale"),
        ({"access": "https"}, "access.mode: is https, but with scale only the router"),
        ({"metrics": True}, "chat.metrics: cannot be read with scale"),
        ({"agents": {"a": {"binary": {"path": "/a"}, "files": KEY_FILE}}}, "key: uses api_keys"),
        (
            VAST | {"agents": {"a": {"binary": {"path": "/a"}, "env": {"AT": "{{ address }}"}}}},
            "env.AT: uses address, but with scale each wake may change it",
        ),
        (HYPERSTACK, "limits.enforced_by: is missing"),
        ({"limits": {"hours_per_day": 25}}, "hours_per_day: must be 24 or less"),
        ({"limits": {"hours_per_day": ""}}, "hours_per_day: is blank"),
        ({"limits": {"usd_per_month": 9}}, "usd_per_month: needs a price, and ssh has none"),
        ({"machine": "docker", "limits": {"usd_per_month": 9}}, "and docker has none"),
        (
            {"machine": OPENSTACK, "limits": {"usd_per_month": 9}},
            "machine.usd_per_hour: is missing",
        ),
        (
            VAST | {"scale": False, "limits": {"hours_per_day": 1, "then": "destroy"}},
            "limits.then: is destroy, which deletes the node's record",
        ),
    ],
)
def test_a_mistake_is_named_once(chat, said):
    with pytest.raises(SpecError) as refused:
        planned(chat, router={})
    [problem] = refused.value.problems
    assert said in problem


@pytest.mark.parametrize(
    ("groups", "router", "said"),
    [
        ({"chat": POOL}, False, "chat.scale: needs a router"),
        ({"chat": POOL}, {"hold": "soon"}, "router.hold: "),
        ({"chat": POOL | EDGE}, "chat", "chat.scale: would park the router"),
        (
            {"chat": POOL | {"machine": "docker"}, "edge": {"machine": "local"}},
            "edge",
            "a router on a node cannot start a machine on docker",
        ),
        (
            {"chat": POOL | HYPERSTACK | {"limits": {"enforced_by": "watch"}}, "edge": EDGE},
            "edge",
            "router.account_keys: lacks hyperstack",
        ),
        ({}, {"account_keys": "hyperstak"}, "did you mean hyperstack?"),
        ({}, {"account_keys": "openstack"}, "openstack has no key to a whole account"),
    ],
)
def test_a_router_that_could_not_wake_the_pool_is_refused(groups, router, said):
    with pytest.raises(SpecError) as refused:
        plan(groups, router=router)
    [problem] = refused.value.problems
    assert said in problem


def test_an_account_key_goes_to_the_routers_node_once_it_is_allowed():
    chat = HYPERSTACK | {"limits": {"enforced_by": "node"}}
    edge = planned(chat, {"runs_on": "edge", "account_keys": "Hyperstack"}).nodes[-1]
    assert params(edge, "router")["account_keys"] == ["hyperstack"]


def test_a_billing_pool_is_warned_of_until_it_has_a_budget():
    for limits in ({}, {"limits": {"max_uptime": "8h"}}):
        [warning] = planned(VAST | limits).warnings
        assert warning.startswith("gpunode:groups.chat: has scale and no budget")
    for keys in (HOURS, {"limits": {"usd_per_month": "$200"}}, {"limits": False}):
        assert not planned(VAST | keys).warnings


@pytest.mark.parametrize("written", [1.5, "1.5", "90m", "1h30m", "1.5 hours"])
def test_a_budget_alone_starts_a_watchdog_that_only_a_router_asks(written):
    group = POOL | {"scale": False, "limits": {"hours_per_day": written}}
    alone, followed = (plan({"chat": group}, router=r).nodes[0] for r in (False, {}))
    limits = params(alone, "limits")
    assert limits["budget"] == {"hours_per_day": 1.5}
    assert not limits.keys() & {"idle", "router_port", "is_scaled"}
    assert params(followed, "limits") == limits | {"router_port": followed.router_port}
    assert followed.router_port in followed.needs.tunnel_ports
    assert params(followed, "base") == params(alone, "base")


def test_a_budget_on_the_routers_node_holds_with_a_warning():
    found = plan({"edge": EDGE | HOURS | {"engines": OLLAMA}}, router="edge")
    assert "parks the router too" in found.warnings[0]
    assert found.nodes[0].router_port not in params(found.nodes[0], "base")["tunnel"]["ports"]


def test_the_router_reaches_the_watchdog_of_a_clusters_worker():
    head, worker = pool(CLUSTER)
    assert worker.is_routed and worker.needs.inner_ssh and not worker.endpoints
    assert params(worker, "base")["tunnel"]["ports"] == [worker.router_port]
    assert head.router_port in params(head, "base")["tunnel"]["ports"]


def test_local_nodes_share_no_port_and_scale_moves_none():
    group = POOL | {"machine": "local", "count": 40}
    before, after = (plan({"chat": group | {"scale": s}}, router={}).nodes for s in (False, {}))
    assert [node.endpoints for node in before] == [node.endpoints for node in after]
    ports = [port for node in after for port in node.needs.ports]
    assert len(set(ports)) == len(ports) == 120


@pytest.mark.parametrize("chat", [{}, VAST, CLUSTER])
def test_neither_clients_nor_the_routers_numbers_change_a_pools_node(chat):
    def as_declared(nodes):
        return [(node.steps, node.needs, node.rental, node.parking) for node in nodes]

    scale = {"min": 1, "target": 7, "up_after": "5s", "schedule": [OFFICE]}
    after = pool(chat | {"scale": scale}, clients={"ann": {}, "ci": {"concurrent": 1}})
    assert as_declared(after) == as_declared(pool(chat))


def test_the_base_step_of_the_routers_node_carries_the_clients():
    clients = {"ann": {}, "ci": {"concurrent": 1}}
    first, _, edge = planned({}, clients=clients).nodes
    assert params(edge, "base")["router_clients"] == clients
    assert "router_clients" not in params(first, "base")


def facts(address, port):
    inner = {"address": "10.0.0.9", "port": 22, "is_relayed": False, "tunnel_user": "t"}
    return {"address": address, "ssh": {"port": port, "host_key": "key"}, "inner": inner}


def test_a_rented_members_login_does_not_follow_its_address():
    chat, edge = planned(VAST).nodes
    logins = [reach.login(edge, chat, facts(*at)) for at in (("192.0.2.1", 1), ("192.0.2.2", 2))]
    assert logins == 2 * [{"address": "t@chat-0.invalid", "host_key": "key", "is_rented": True}]
    owned, _, edge = planned({}).nodes
    assert reach.login(edge, owned, facts("192.0.2.1", 1))["address"] == "t@192.0.2.1:1"


READY = members.Known({"address": "t@a"}, {"instance": "7"}, {"running": 1, "parked": 0.1})


@pytest.mark.parametrize(
    ("chat", "known", "obstacle"),
    [
        ({}, READY, ""),
        ({"state": "parked"}, READY, "state: parked"),
        ({}, READY._replace(machine=None), "no machine"),
        ({}, READY._replace(login=None), "no way in"),
        ({}, READY._replace(pending=["serve.ollama"]), "pulumi up: serve.ollama"),
    ],
)
def test_what_keeps_the_router_from_waking_a_member(chat, known, obstacle):
    nodes = planned(VAST | HOURS | chat).nodes
    [found] = members.pools(nodes, {"chat-0": known})
    [member] = found["members"]
    assert obstacle in member["obstacle"] if obstacle else "obstacle" not in member
    assert (member["budget"], member["prices"]) == (HOURS["limits"], READY.prices)
    assert (member["port"], member.get("machine")) == (nodes[0].router_port, known.machine)


def test_the_router_gets_no_hold_of_a_machine_that_has_only_a_budget():
    [found] = members.pools(planned(VAST | HOURS | {"scale": False}).nodes, {"chat-0": READY})
    assert found["scale"] is None and "machine" not in found["members"][0]


def test_only_steps_that_have_never_run_call_for_more_at_once():
    groups = {"chat": {"machine": "local", "count": 3, "engines": OLLAMA, **HOURS}}
    assert new_steps_at_once(plan(groups).nodes) == 6
    steps = {
        ("pulumi-python:dynamic/gpunode:Step", f"chat-0/{n}.ollama") for n in ("engine", "models")
    }
    past = Past(nodes={"chat-0": PastNode("chat-0", "chat", "chat-0", resources=steps)})
    assert new_steps_at_once(plan(groups, past=past).nodes) == 4
