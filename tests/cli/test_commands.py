"""What the commands print and which paths they mean, on a saved stack and without its nodes."""

import json

import pytest
from typer.testing import CliRunner

from gpunode.cli.app import app
from gpunode.control import parking, present
from gpunode.control.cost import budgets
from gpunode.control.machines import Machines
from gpunode.control.nodes import transfers
from gpunode.control.project import Project
from tests.support import profiles
from tests.support.saved_stack import exported


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The commands start in a folder below the project's."""
    (tmp_path / "Pulumi.yaml").touch()
    (folder := tmp_path / "below").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(Project, "resources", lambda self: exported())
    monkeypatch.setattr(Project, "config", lambda self: {})
    monkeypatch.setattr(present, "_ask", lambda node, machines: None)
    return folder


def gpunode(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_an_export_goes_where_the_user_is_and_serves_as_a_profile(here):
    assert "vast-0/ollama: http://127.0.0.1:21763/v1\n" in gpunode("client", "ci", "-o", "out")
    by_profile = gpunode("env", "vast", "--json", "--profile", str(here / "out"))
    assert by_profile == gpunode("env", "vast", "--json", "--client", "ci")
    assert json.loads(by_profile)["OPENAI_BASE_URL"] == "http://127.0.0.1:21763/v1"


def test_cp_takes_a_relative_path_from_where_the_user_is(here, monkeypatch):
    monkeypatch.setattr(transfers, "transfer", lambda state, source, to, sudo: [(to.path, True)])
    assert gpunode("cp", "own:file", "copies/") == f"copied {here}/copies/\n"


def test_park_says_what_brings_a_node_back(monkeypatch):
    monkeypatch.setattr(Machines, "park", lambda self, node: "it is parked")
    monkeypatch.setattr(parking, "_drain", lambda machines, node: None)
    monkeypatch.setattr(budgets, "witness", lambda state, nodes: None)
    assert sorted(gpunode("park", "own", "parked", "--yes").splitlines()) == [
        "own: it is parked. gpunode resume or pulumi up brings it back.",
        "parked-0: it is parked.",
    ]


def test_env_names_only_the_apis_that_the_target_has(here):
    def prefixes(*routes):
        folder = profiles.write(here / "profile", profiles.endpoint("n", 1, routes=routes or None))
        told = json.loads(gpunode("env", "--json", "--profile", str(folder)))
        return {name.partition("_")[0] for name in told}

    assert prefixes() == prefixes("GET /v1/messages", "POST /v1/completions") == {"OPENAI"}
    assert prefixes("POST /v1/messages") == {"OPENAI", "ANTHROPIC"}
    assert prefixes("POST /api/chat") == {"OPENAI", "OLLAMA"}
