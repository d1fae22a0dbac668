"""A pool's nodes admit only the router, so every client is led there."""

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.control import clients, endpoints
from gpunode.control.profile import Profile
from gpunode.control.state import State
from gpunode.control.using import chat
from gpunode.router import sources
from tests.support.profiles import add_router

SERVING = ("hyperstack-0", "local-0", "own", "vast-0")


def with_pools(project, *nodes, home=None):
    add_router(project, node=home)
    project.outputs("Router", "router")["local_port"] = 1  # where nothing listens
    project.outputs("Machine", "vast-0/machine")["parked"] = True
    for node in nodes:
        project.outputs("GpuNode", node)["parking"]["is_scaled"] = True
    return State(project)


def test_a_pools_name_leads_to_the_router_also_while_it_is_parked(project):
    state = with_pools(project, "vast-0")
    profile, url = clients.operators_profile(state, None), endpoints.router(state).url
    assert {profile.choose(name, None).url for name in (None, "vast", "vast-0/ollama")} == {url}
    assert profile.choose("own", None).url != url
    assert [e.node for e in endpoints.for_clients(state) if e.url == url] == ["vast-0"]
    assert url not in {endpoint.url for endpoint in endpoints.table(state).endpoints}
    with pytest.raises(GpunodeError, match="through the router alone; start gpunode router"):
        profile.matching("vast")


def test_chat_asks_for_the_router_that_alone_wakes_the_model(project):
    profile = clients.operators_profile(with_pools(project, *SERVING), None)
    with pytest.raises(GpunodeError, match="serves and wakes smol; start gpunode router"):
        chat.conversation(profile, None, None, chat.Sampling()).__enter__()


def test_a_parked_node_outside_a_pool_says_so_beside_running_ones(project):
    profile = clients.operators_profile(with_pools(project, "own"), None)
    with pytest.raises(GpunodeError, match=r"vast-0 is parked; run gpunode resume$"):
        profile.choose("vast", None)


def test_a_profile_reaches_a_pool_only_through_a_router_on_a_node(project):
    profile = Profile.read(clients.export(with_pools(project, "vast-0", home="own"), "ci").folder)
    assert "vast-0" not in {endpoint.node for endpoint in profile.endpoints}
    assert profile.choose("vast", None).url == profile.router.url


def test_a_profile_that_would_reach_nothing_is_refused(project):
    with pytest.raises(GpunodeError, match=r"set gpunode:router\.runs_on"):
        clients.export(with_pools(project, *SERVING), "ci")


def test_a_pool_that_a_failed_up_took_from_the_router_is_still_woken(project):
    with_pools(project, "own")
    project.outputs("GpuNode", "own")["parking"]["idle"] = 600
    [pool] = sources.of_state(State(project)).table["pools"]
    assert (pool["scale"]["min"], pool["scale"]["down_after"]) == (0, 300)
