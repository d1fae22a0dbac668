import pytest

from dynamic_providers import step
from dynamic_providers._shared.errors import Error
from gpunode.remote import pool
from gpunode.state.login import Connection

HOST = "g-0: host"


def client(lab):
    return pool.client(Connection(**lab.state[HOST]["connection"]))


@pytest.fixture
def used(lab):
    """A step has run on the host. Until then, a host shows no owner."""
    lab.write({"db": {"run": "true"}})
    lab.up(lab.host())
    lab.up(lab.step("db"))
    lab.new_run()


def test_a_host_is_admitted_once_and_stores_no_handover(lab):
    assert lab.up(lab.host()) == "create"
    stored = lab.state[HOST]
    assert stored["facts"]["hostname"] and stored["connection"]["host_key"]
    assert stored.keys() - lab.host().keys() == {"connection", "facts", "problem", "parked"}
    lab.new_run()
    assert lab.refresh(HOST) == stored and lab.up(lab.host()) == "same"


def test_a_host_is_another_stacks_until_it_is_deleted(lab, used):
    foreign = lab.host(node="other", token="f" * 16)
    with pytest.raises(Error, match="other: host: the preflight fails"):
        lab.up(foreign)
    lab.delete(HOST)
    assert lab.up(foreign) == "create"


def test_two_nodes_of_a_stack_cannot_share_a_host(lab):
    lab.up(lab.host())
    with pytest.raises(Error, match="already the node g-0"):
        lab.up(lab.host(node="g-1"))


def test_a_new_node_cannot_take_the_host_of_one_that_stays(lab, used):
    with pytest.raises(Error, match=r"the preflight fails: .*g-0"):
        lab.up(lab.host(node="g-1"))


def test_a_node_that_moves_releases_its_former_host(lab, used):
    assert lab.up(lab.host("two")) == "update"
    assert lab.up(lab.host(node="other", token="f" * 16)) == "create"


def test_replacing_a_host_does_not_release_it(lab, used):
    lab.replace(lab.host())
    lab.new_run()
    with pytest.raises(Error, match="the preflight fails"):
        lab.up(lab.host(node="other", token="f" * 16))


def test_the_stack_file_parks_and_wakes_a_host(lab):
    lab.up(lab.host())
    assert lab.up(lab.host(park=True)) == "update"
    assert lab.state[HOST]["parked"] and client(lab).is_parked()
    assert lab.up(lab.host(park=True)) == "same"
    assert lab.up(lab.host(wakes=False)) == "update"
    assert not lab.state[HOST]["parked"] and not client(lab).is_parked()


def test_a_host_that_was_found_parked_waits_for_a_run_that_wakes(lab, said):
    lab.up(lab.host())
    client(lab).park()
    assert lab.refresh(HOST)["parked"]
    assert f"{HOST}: its services are stopped, so it is parked" in said
    assert lab.up(lab.host(wakes=False)) == "same"
    assert lab.up(lab.host()) == "update" and not client(lab).is_parked()


def test_a_host_that_refuses_the_login_stays_in_the_state(lab, said):
    lab.up(lab.host())
    lab.state[HOST]["connection"]["host_key"] = "ssh-ed25519 " + "A" * 68
    assert lab.refresh(HOST)["problem"] and lab.state[HOST]["facts"]
    assert said[-1].endswith("It stays in the state as it was.")


def test_a_parked_rented_node_needs_no_login(lab):
    inputs = lab.host(park=True) | {"machine": "", "login": {"address": ""}}
    inputs["context"]["cloud"] = {"provider": "vast", "place": {}}
    lab.up(inputs)
    stored = lab.refresh(HOST)
    assert (stored["parked"], stored["connection"], stored["facts"]) == (True, {}, {})
    lab.new_run()
    lab.delete(HOST)


def test_a_host_that_the_refresh_found_silent_is_not_waited_for(lab, used):
    for props in lab.state.values():
        props["connection"] = props["connection"] | {"local_folder": None, "address": "127.0.0.1:1"}
    assert lab.refresh(HOST)["problem"]
    lab.write({"db": {"run": "echo edited"}})
    assert lab.up(lab.host()) == "same"
    assert step.patience_of(lab.step("db")) == 1
    assert step.patience_of(lab.step("db") | {"context": {"ssh": 90}}) == 90
    with pytest.raises(Error, match="check that it is on"):
        lab.up(lab.step("db"))
