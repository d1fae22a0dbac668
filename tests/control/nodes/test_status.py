from types import SimpleNamespace

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.control import endpoints
from gpunode.control.machines import Machines
from gpunode.control.nodes import status
from gpunode.remote import pool

DONE = {"running": False, "failure": None, "started": 1, "drift": []}


@pytest.mark.parametrize(
    ("told", "expected", "serves"),
    [
        ({}, ("done", "ready", None), True),
        ({"step.note": DONE | {"running": True}}, ("step.note", "working", None), True),
        ({"step.note": None}, ("step.note", "waiting", None), True),
        (
            {
                "base": DONE | {"failure": "old"},
                "step.note": DONE | {"failure": "new", "started": 2},
            },
            ("step.note", "failed", "new"),
            True,
        ),
        ({"serve.ollama": DONE | {"failure": "bad"}}, ("serve.ollama", "serving", "bad"), True),
        ({"models.ollama": DONE | {"failure": "404"}}, ("models.ollama", "serving", "404"), True),
        (
            {"serve.ollama": DONE | {"failure": "bad", "drift": ["it is down"]}},
            ("serve.ollama", "failed", "bad"),
            False,
        ),
        (
            {"serve.ollama": DONE | {"drift": ["it is down"]}},
            ("serve.ollama", "failed", "it is down; run pulumi up"),
            False,
        ),
    ],
)
def test_a_node_is_judged_by_its_own_account(state, told, expected, serves):
    node = state.nodes["vast-0"]
    served = [row for row in endpoints.table(state).endpoints if row.node == node.name]
    steps = {name: step for name in node.planned if (step := told.get(name, DONE))}
    found = status.judge(node, served, steps)
    assert (found.stage, found.status, found.failure) == expected
    assert found.urls == ({"ollama": "http://127.0.0.1:21763/v1"} if serves else {})


def test_a_router_is_listed_while_it_runs_and_its_complaints_only_warn(state):
    node = state.nodes["vast-0"]
    [engine] = [row for row in endpoints.table(state).endpoints if row.node == node.name]
    router = engine.model_copy(update={"engine": "", "url": "https://edge/v1"})
    steps = dict.fromkeys(node.planned, DONE) | {"router": DONE | {"warnings": ["a is down"]}}
    found = status.judge(node, [engine, router], steps)
    assert (found.status, found.warning) == ("ready", "a is down")
    assert found.urls == {"ollama": engine.url, "router": "https://edge/v1"}
    steps["router"] = DONE | {"drift": ["it is not running"]}
    assert status.judge(node, [engine, router], steps).urls == {"ollama": engine.url}


@pytest.mark.parametrize(
    ("are_parked", "expected"), [([False], "unreachable"), ([True], "parked"), ([], "gone")]
)
def test_the_cloud_explains_a_silent_node(state, monkeypatch, are_parked, expected):
    def silent(connection):
        raise GpunodeError("no answer")

    found = [SimpleNamespace(is_parked=is_parked, ends=None) for is_parked in are_parked]
    monkeypatch.setattr(pool, "client", silent)
    monkeypatch.setattr(Machines, "of", lambda self, node: found)
    monkeypatch.setattr(Machines, "power", lambda self, node: silent(node))
    assert status.of_nodes(state, ["vast"]).nodes["vast-0"].status == expected
