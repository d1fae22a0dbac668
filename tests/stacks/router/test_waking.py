"""With Pulumi ended and the node parked, one call of OpenAI's client gets a real model's answer."""

import contextlib
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import pools
from tests.support.machines import docker
from tests.support.machines.guests import Relay

_CLOUDS = {"vast": pools.OnVast, "hyperstack": pools.OnHyperstack, "openstack": pools.OnOpenStack}


@pytest.fixture
def site(request, kind, stack, hosts, downloads):
    if kind in _CLOUDS:
        yield _CLOUDS[kind](request.getfixturevalue(kind))
    elif kind == "docker":
        with docker.daemon() as daemon:
            daemon.add_image(downloads.add_index())
            stack.environment |= daemon.environment
            yield pools.InDocker(daemon)
    else:
        yield pools.OnAHost(hosts) if kind == "ssh" else pools.OnThisMachine(stack)


def shows_no_change(pool):
    preview = pool.stack.preview()
    assert (preview.changes, preview.plugin_changes) == ({}, {}), preview.text


def it_wakes_answers_and_parks_again(pool):
    pool.await_running(0)
    shows_no_change(pool)
    assert "Paris" in pool.answer()
    with kept_awake(pool):
        shows_no_change(pool)
        assert pool.site.running() == 1
    pool.await_running(0)


@contextlib.contextmanager
def kept_awake(pool):
    is_over = threading.Event()

    def ask():
        while not is_over.wait(1):
            assert "Paris" in pool.answer()

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask)
        try:
            yield
        finally:
            is_over.set()
    asking.result()


@pytest.mark.parametrize(
    "kind",
    [
        "local",
        "hyperstack",
        *(pytest.param(k, marks=pytest.mark.soak) for k in ("ssh", "vast", "openstack", "docker")),
    ],
)
def test_a_router_on_your_machine_wakes_a_node(site, stack, downloads):
    downloads.add_makers()
    pool = pools.PoolStack(stack, site)
    pool.up()
    with pool.router():
        it_wakes_answers_and_parks_again(pool)
    stack.destroy()


def test_a_router_on_a_node_wakes_a_rented_one_with_that_machines_own_key(
    stack, hosts, downloads, vast
):
    downloads.add_makers()
    vast.accounts = {(secret := "key-to-the-whole-account"): 1}
    stack.environment["VAST_API_KEY"] = secret
    pool, edge = pools.PoolStack(stack, pools.OnVast(vast)), hosts.start()
    relays = pool.site.open_to(edge)
    pool.groups["edge"] = {"machine": hosts.machine(edge=edge)}
    pool.keys["router"] = {"runs_on": "edge"}
    try:
        pool.up()
        with pool.router():  # which only forwards to the node
            it_wakes_answers_and_parks_again(pool)
            assert not edge.succeeds(f"grep -rqsIF {secret} /opt/gpunode /etc /var/log")

            starts = pool.site.starts()
            pool.keys["clients"] = ["default", "ann"]
            pool.up()
            assert pool.site.starts() == starts
            assert "Paris" in pool.answer(stack.outputs().api_key("ann"))
        stack.destroy()
        assert vast.leftovers() == []
    finally:
        print(edge.run("journalctl -u gpunode-router -n 60 || true"))
        for relay in relays.values():
            relay.close()


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["openstack"])
def test_a_routers_credential_goes_when_the_router_leaves_its_node(site, stack, hosts, downloads):
    downloads.add_makers()
    project, pool, edge = site.project, pools.PoolStack(stack, site), hosts.start()

    def routers_credentials():
        found = project.own.identity.application_credentials(project.user)
        return [one.name for one in found if one.name.startswith("gpunode-router-")]

    with contextlib.ExitStack() as relays:
        for url in (project.entry["auth"]["auth_url"], project.own.compute.get_endpoint()):
            port = urllib.parse.urlsplit(url).port
            relays.enter_context(contextlib.closing(Relay(("127.0.0.1", port), edge, port)))
        pool.groups["edge"] = {"machine": hosts.machine(edge=edge)}
        pool.keys["router"] = {"runs_on": "edge"}
        pool.up()
        assert len(routers_credentials()) == 1
        pool.await_running(0)
        pool.keys["router"] = {}
        pool.up()
        assert routers_credentials() == []
    with pool.router():
        assert "Paris" in pool.answer()
    stack.destroy()
    assert project.leftovers() == []
