"""Where a stack with a router leads its clients, and the table of the operator's own router."""

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.control import clients, endpoints
from gpunode.control.following import Follower
from gpunode.control.profile import Profile
from gpunode.control.state import State
from gpunode.router import sources
from gpunode.router.clients import key_digest
from tests.support.profiles import (
    ANN,
    LIMITS,
    LOCAL_PORT,
    PORT_ON_THE_NODE,
    add_router,
    admit_router,
)

LOOPBACK = f"http://127.0.0.1:{LOCAL_PORT}/v1"


def replicas(table):
    return {replica["node"]: replica for replica in table["replicas"]}


def test_the_routers_key_is_no_clients_and_a_removed_client_is_dropped(project):
    add_router(project)
    del project.outputs("Router", "router")["clients"]["ci"]
    state = State(project)
    assert ([*state.api_keys], state.router_key) == (["default", ANN], "gn-_router")


def test_a_router_that_no_node_admits_is_not_used(project):
    add_router(project, is_admitted=False)
    admit_router(project, ["serve"])  # as after a failed `up` that removed it
    state = State(project)
    assert [*state.api_keys] == ["default", "ci"]
    assert clients.operators_profile(state, None).router is None
    assert sources.of_state(state).table["passes_keys_on"]


def test_the_operator_is_led_to_the_router_unless_an_endpoint_is_named(project):
    add_router(project)
    profile = clients.operators_profile(State(project), None)
    assert (profile.choose(None, None).url, profile.choose(None, None).models) == (
        LOOPBACK,
        ["smol"],
    )
    assert profile.choose("vast", None).node == "vast-0"
    limited = clients.operators_profile(State(project), ANN)
    assert (limited.choose(None, None).url, limited.router.models) == (LOOPBACK, ["smol"])
    with pytest.raises(GpunodeError, match="only the router admits it; name no endpoint"):
        limited.choose("vast", None)


def test_a_failed_up_does_not_move_the_routers_url(project):
    add_router(project)
    project.outputs("Stack", "saved-saved")["url"] = "http://127.0.0.1:20001/v1"
    assert endpoints.router(State(project)).local_port == 20001


def test_without_runs_on_profiles_lead_to_the_nodes(project):
    add_router(project)
    state = State(project)
    profile = Profile.read(clients.export(state, "ci").folder)
    assert (profile.router, len(profile.endpoints)) == (None, 4)
    with pytest.raises(GpunodeError, match=r"set gpunode:router\.runs_on"):
        clients.export(state, ANN)
    with pytest.raises(GpunodeError, match="there is no client _router"):
        clients.export(state, "_router")


@pytest.mark.parametrize(
    ("node", "url", "files"),
    [
        ("vast-0", LOOPBACK, {"tunnel_key"}),
        ("own", "https://<<host>>:8443/v1", set()),
        ("local-0", f"http://127.0.0.1:{PORT_ON_THE_NODE}/v1", set()),
    ],
)
def test_a_limited_clients_profile_has_only_the_router(project, node, url, files):
    add_router(project, node)
    state = State(project)
    folder = clients.export(state, ANN).folder
    profile = Profile.read(folder)
    assert (profile.choose(None, None).url, profile.endpoints, profile.metrics) == (url, [], [])
    assert (profile.router.port, bool(profile.router.login)) == (PORT_ON_THE_NODE, bool(files))
    assert {path.name for path in folder.iterdir()} == {"profile.json", "ca.crt", *files}
    assert state.router_key not in (folder / "profile.json").read_text()
    other = Profile.read(clients.export(state, "ci").folder)
    assert (other.choose(None, None).url, len(other.endpoints)) == (url, 4)


def test_a_router_counts_where_it_still_runs(project):
    add_router(project, "vast-0")
    project.outputs("Router", "router")["node"] = "own"
    assert endpoints.router(State(project)).node == "vast-0"
    project.outputs("Machine", "vast-0/machine")["parked"] = True
    with pytest.raises(GpunodeError, match="vast-0 is parked"):
        clients.operators_profile(State(project), ANN)
    project.resource("Step", "vast-0/router")["delete"] = True
    with pytest.raises(GpunodeError, match="the router on own is not set up"):
        clients.export(State(project), ANN)
    assert clients.operators_profile(State(project), None).router is None


def test_the_table_of_a_stack_with_a_router(project):
    add_router(project)
    project.outputs("Machine", "vast-0/machine")["parked"] = True
    state = State(project)
    table = sources.of_state(state).table
    assert (table["node_key"], table["passes_keys_on"], table["hold"]) == ("gn-_router", False, 60)
    assert table["clients"][ANN] == {"key_sha256": key_digest(f"gn-{ANN}"), "limits": LIMITS}
    assert set(table["clients"]) == {"default", "ci", ANN, "_router", "_status"}
    ways = {n: r.keys() & {"url", "login", "parked"} for n, r in replicas(table).items()}
    assert ways == {
        "hyperstack-0": {"login"},
        "own": {"login"},
        "local-0": {"url"},
        "vast-0": {"parked"},
    }
    assert replicas(table)["own"]["login"]["host_key"] == state.nodes["own"].connection.host_key


def test_the_table_of_a_profile_uses_its_own_ways(state):
    table = sources.of_profile(clients.export(state, "ci")).table
    assert (table["node_key"], table["passes_keys_on"]) == (state.api_keys["ci"], True)
    own = replicas(table)["own"]
    assert (own["url"], own["tls"]["authority"]) == (
        "https://<<host>>:8443/ollama",
        state.authority,
    )
    assert replicas(table)["vast-0"]["login"]["address"].startswith("gpunode-tunnel@")


def test_the_state_is_read_again_only_after_a_change_and_until_that_works(project):
    stamps, readings = ["first"], []

    def load():
        readings.append(stamps[-1])
        if len(readings) == 2:
            raise GpunodeError("the backend is away")
        return sources.of_state(State(project))

    source = sources.Source(Follower(lambda: stamps[-1], load))
    assert source.read()["passes_keys_on"] and source.read() is None
    add_router(project)
    stamps.append("second")
    with pytest.raises(GpunodeError):
        source.read()
    assert not source.read()["passes_keys_on"]
    stamps.append("of no concern to a router")
    assert [source.read(), source.read(), len(readings)] == [None, None, 4]
