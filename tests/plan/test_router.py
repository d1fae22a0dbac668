"""What a router changes in a stack's plan, and what is refused before anything is rented."""

import json

import pytest

from gpunode.plan import prometheus
from gpunode.plan.nodes import Exposure
from gpunode.plan.router import reach
from gpunode.spec.loading.problems import SpecError
from tests.support.nodes import MACHINES
from tests.support.plans import params, plan

ENGINES = {"ollama": {"models": ["Coder", "qwen3:4b"], "device": "cpu"}}
EDGE = {"machine": {"provider": "ssh", "hosts": "edge"}}
CHAT = {"machine": {"provider": "ssh", "hosts": "a, b"}, "engines": ENGINES}
LOCAL = {"machine": "local", "engines": ENGINES}
HTTPS = {"access": "https"}


def nodes(groups, **keys):
    return {node.name: node for node in plan(groups, **keys).nodes}


def problems(groups, **keys):
    with pytest.raises(SpecError) as refused:
        plan(groups, **keys)
    return refused.value.problems


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"router": ""}, "router: is blank; write a value, such as {}"),
        ({"router": {"runs_on": None}}, "router.runs_on: is blank"),
        ({"router": {}, "clients": {"ci": {"expires": ""}}}, "clients.ci.expires: is blank"),
        ({"clients": {"ci": {"concurrent": 1}}}, "clients.ci: has limits, which only a router"),
        ({"router": {}, "clients": {"ci": {"models": "codr"}}}, "did you mean Coder?"),
        ({"clients": ["Ann@x.org", "ann@x.org"]}, "is the same address as Ann@x.org"),
        ({"router": "edg"}, "router.runs_on: edg is no group; did you mean edge?"),
        ({"router": "chat"}, "router.runs_on: names chat, which has 2 nodes"),
        ({"router": {"hold": "soon"}, "clients": {"ci": {"concurrent": 1}}}, "router.hold: "),
    ],
)
def test_a_mistake_in_the_keys_is_named_once(keys, said):
    [problem] = problems({"edge": EDGE, "chat": CHAT}, **keys)
    assert said in problem


@pytest.mark.parametrize(
    ("edge", "chat", "said"),
    [
        (EDGE | {"limits": {"idle": "1h"}}, CHAT, "edge.limits.idle: would park the router"),
        (EDGE | HTTPS | {"engines": {"V1": {"type": "ollama", "model": "m"}}}, CHAT, "under /V1"),
        (EDGE | {"access": {"local_port": 4000}}, CHAT, "write gpunode:router.port"),
        (EDGE, LOCAL, "edge cannot reach the nodes of chat"),
        (EDGE, LOCAL | {"machine": "docker"}, "name a group on docker"),
        ({"machine": "docker"}, LOCAL, "name a group on local"),
        (EDGE | {"cuont": 1}, CHAT, "edge.cuont: unknown key"),
    ],
)
def test_a_place_where_it_could_not_work_is_refused(edge, chat, said):
    [problem] = problems({"edge": edge, "chat": chat}, router="edge")
    assert said in problem


def test_limits_reach_the_plan_and_a_past_date_is_a_warning():
    limits = {"models": ["coder:latest", "QWEN3:4b"], "expires": "2001-09-09T03:46:40+02:00"}
    planned = plan({"chat": CHAT}, router={}, clients={"ann@x.org": None, "ci": limits})
    assert planned.router.clients == {"ann@x.org": {}, "ci": limits | {"expires": 10**9}}
    assert planned.node_clients == ["ann@x.org"]
    [warning] = planned.warnings
    assert warning.startswith("gpunode:clients.ci.expires: has passed")


@pytest.mark.parametrize(
    "written",
    ["2037-03-01", "2037-03-01 00:00:00 +0000 UTC", "2037-03-01 01:00:00 +0100 +0100"],
)
def test_a_date_is_read_as_pulumi_hands_it_over(written):
    planned = plan({}, router={}, clients={"ci": {"expires": written}})
    assert planned.router.clients["ci"] == {"expires": 2119478400}


def test_a_limited_clients_key_is_in_no_agents_file():
    files = {"key": {"text": "{{ api_keys.ci }}", "mode": "600"}}
    agent = {"binary": {"path": "/bin/agent"}, "files": files}
    groups = {"chat": CHAT | {"agents": {"a": agent}}}
    assert plan(groups, router={}, clients=["ci"])
    [problem] = problems(groups, router={}, clients={"ci": {"concurrent": 1}})
    assert "agents.a.files.key" in problem


@pytest.mark.parametrize("home", ["edge", "here"])
def test_a_router_changes_no_engine_and_its_url_stays_when_it_moves(home):
    groups = {"edge": EDGE | {"engines": ENGINES}, "chat": CHAT | HTTPS}
    groups |= {"here": LOCAL} if home == "here" else {}
    before, after = nodes(groups), nodes(groups, router=home)
    for name, node in before.items():
        assert after[name].endpoints == node.endpoints
        assert params(after[name], "serve.ollama") == params(node, "serve.ollama")
    ports = {plan(groups, router=where).router.local_port for where in (home, {})}
    assert len(ports) == 1
    assert (params(after[plan(groups, router=home).router.node], "router")["port"] in ports) == (
        home == "here"
    )


@pytest.mark.parametrize("mode", ["tunnel", "https", "wireguard"])
def test_its_node_needs_no_engine_and_is_reached_like_any_other(mode):
    found = nodes({"edge": EDGE | {"access": mode}, "chat": CHAT | HTTPS}, router="edge")
    edge, a = found["edge"], found["a"]
    port = params(edge, "router")["port"]
    assert not edge.needs.gpu and edge.needs.start_at_boot and port in edge.needs.ports
    if mode == "tunnel":
        assert params(edge, "base")["tunnel"] == {"ports": [port]}
    else:
        assert params(edge, "gateway")["router"] == port and "tunnel" not in params(edge, "base")
    assert params(a, "base")["tunnel"] == {"ports": [a.endpoints["ollama"].port]}


def facts(address, private=None, seen="10.0.0.9", is_relayed=False):
    inner = {"address": seen, "port": 22, "is_relayed": is_relayed, "tunnel_user": "t"}
    found = {"address": address, "ssh": {"port": 2200, "host_key": "key"}, "inner": inner}
    return found | ({"private": {"address": private}} if private else {})


@pytest.mark.parametrize(
    ("home", "written", "known", "address"),
    [
        (EDGE, None, facts("gpu.example.com", "10.0.0.7"), "t@gpu.example.com:2200"),
        (EDGE, None, facts("2001:db8::1"), "t@[2001:db8::1]:2200"),
        (EDGE, None, facts("127.0.0.1", "10.0.0.7"), "t@10.0.0.7:22"),
        (EDGE, None, facts("localhost"), "t@10.0.0.9:22"),
        (EDGE, "gpu.lan", facts("inside", "10.0.0.7", is_relayed=True), "t@gpu.lan:22"),
        (EDGE, None, facts("127.0.0.1", seen="127.0.0.1"), None),
        ({"machine": "local"}, None, facts("127.0.0.1", "10.0.0.7"), "t@127.0.0.1:2200"),
    ],
)
def test_the_address_at_which_it_logs_in(home, written, known, address):
    machine = {"provider": "ssh", "hosts": {"a": {"public_address": written}}}
    chat, edge = plan({"edge": home, "chat": CHAT | {"machine": machine}}, router="edge").nodes
    login = reach.login(edge, chat, known)
    assert login == (address and {"address": address, "host_key": "key", "is_rented": True})


@pytest.mark.parametrize(
    ("home", "known", "networks", "is_likely"),
    [
        ("hyperstack", facts("8.8.8.8", "10.0.0.9"), ["10.0.0.9/32", "8.8.8.8/32"], True),
        ("vast", facts("8.8.8.8", "172.17.0.2"), ["8.8.8.8/32"], True),
        ("vast", facts("ssh5.example.com", "172.17.0.2"), [], False),
        ("ssh", facts("edge.example.com", seen="8.8.4.4"), ["8.8.4.4/32"], True),
        ("docker", facts("127.0.0.1", "172.17.0.2"), [], True),
    ],
)
def test_the_addresses_that_a_clouds_firewall_admits(home, known, networks, is_likely):
    machine = (MACHINES | {"ssh": EDGE["machine"]}).get(home, home)
    groups = {"edge": {"machine": machine}, "chat": CHAT | {"machine": MACHINES["hyperstack"]}}
    chat, edge = plan(groups, router="edge").nodes
    assert reach.sources(edge, chat, known) == (networks, is_likely)


def test_prometheus_scrapes_it_beside_a_group_of_its_name():
    [node] = plan({"router": LOCAL | {"metrics": True}}).nodes
    router = (Exposure(mutual_tls=True), "https://edge:8443")
    text = prometheus.configuration([(node, "http://127.0.0.1:1")], "key", router)
    group, own = json.loads(text)["scrape_configs"]
    assert own["job_name"] != group["job_name"] and own["tls_config"]["cert_file"]
    assert own["static_configs"][0]["targets"] == ["edge:8443"]
