"""Logins and queries in the URLs of downloads."""

import json

import pytest

from dynamic_providers import pin
from gpunode.common import files, outlines, urls
from gpunode.common.errors import GpunodeError
from gpunode.common.step_errors import StepError
from gpunode.models.query import ModelFacts
from gpunode.node.engines import torch_install
from gpunode.node.install import download, installations, tools
from gpunode.node.install.releases import Release
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.rpc import stock
from gpunode.plan import models
from gpunode.plan.steps.outlines import of_node
from gpunode.remote import steps
from gpunode.spec.loading.problems import SpecError
from tests.support.downloads import digest
from tests.support.plans import plan

VARIABLES = ("HF_ENDPOINT", "GPUNODE_GITHUB_URL", "GPUNODE_GITHUB_API_URL", "GPUNODE_OLLAMA_URL")


def planned(secret):
    def signed(name):
        return {"url": f"http://127.0.0.1:1/{name}?sig={secret}", "sha256": "a" * 64}

    engine = {"models": [signed("m.gguf"), {"hf": "a/b"}], **signed("e.tgz")}
    group = {"machine": "local", "engines": {"ollama": engine}, "steps": {"s": "true"}}
    group |= {"agents": {"a": {"binary": signed("agent")}}, "metrics": True}
    fleet = plan(
        {"g": group},
        environment=dict.fromkeys(VARIABLES, f"http://me:{secret}@127.0.0.1:1"),
        tools={name: signed(f"{name}.tgz") for name in ("caddy", "uv", "node_exporter")},
    )
    return fleet.with_model_facts(dict.fromkeys(models.queries(fleet.nodes), ModelFacts())).nodes[0]


def public(node):
    stored = [(step.params, step.context) for step in node.steps]
    return json.dumps([stored, node.needs.model_dump(), node.load.model_dump()])


def test_only_a_steps_secrets_hold_them_and_new_ones_change_nothing_else():
    assert "hunter2" not in public(planned("hunter2"))
    assert public(planned("hunter2")) == public(planned("renewed"))


def test_without_a_checksum_another_query_is_another_file():
    first, second = (urls.concealed({"url": f"http://a/b?ref={ref}"}, {}) for ref in "12")
    assert first != second


SIGNED = "https://127.0.0.1/m.gguf?X-Amz-Signature=hunter2"
AGENT = {"binary": {"path": "a"}}


@pytest.mark.parametrize(
    ("group", "keys"),
    [
        ({"engines": {"ollama": {"model": SIGNED}}}, {}),
        ({"engines": {"llamacpp": {"model": {"hf": SIGNED}}}}, {}),
        ({"engines": {"ollama": {"model": "https://me:hunter2@127.0.0.1/a/b"}}}, {}),
        ({"engines": {"ollama": {"url": "https://me:hunter2/3@127.0.0.1/e.tgz"}}}, {}),
        ({"engines": {"ollama": {"url": f"{SIGNED}\nmore"}}}, {}),
        ({"engines": {"ollama": {"install": SIGNED}}}, {}),
        ({"agents": {"a": AGENT | {"join": {"url": "https://me:hunter2@127.0.0.1"}}}}, {}),
        ({}, {"tools": {"nvidia_toolkit": {"url": SIGNED}}}),
        ({}, {"mirror": {"hf": SIGNED}}),
    ],
)
def test_where_none_may_stand_it_is_refused_and_not_shown(group, keys):
    with pytest.raises(SpecError) as raised:
        plan({"g": {"machine": "local", **group}}, **keys)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("login", ["me:hunter2/3", "me:12/hunter2", "me:12#hunter2", "hunter2?"])
@pytest.mark.parametrize("variable", VARIABLES)
def test_a_password_that_breaks_its_url_is_not_shown(variable, login):
    with pytest.raises(GpunodeError, match=f"{variable} is no address") as raised:
        group = {"machine": "local", "engines": "ollama"}
        plan({"g": group}, environment={variable: f"http://{login}@127.0.0.1"})
    assert "hunter2" not in str(raised.value)


def test_a_node_sends_them_and_shows_them_in_no_error(tmp_path, downloads):
    downloads.login, hidden = "me:p@ss", {}
    downloads.files["/m/n/releases/download/v1/a"] = b"a"
    given = {"github": downloads.url.replace("//", "//me:p%40ss@")}
    given["file"] = downloads.add_signed_file("b", b"b", "hunter2")
    context = urls.concealed(given, hidden)
    job = Job(Layout("user", tmp_path, tmp_path), "", {}, {urls.SECRET: hidden}, context, {})
    assert Release(job, "m/n", "v1", {"sha256": digest(b"a")}).fetch("a", "").read_bytes() == b"a"
    download.fetch(job, context["file"]["url"], tmp_path / "b", digest(b"b"))
    downloads.add_signed_file("b", b"b", "renewed")
    with pytest.raises(StepError, match=f"^{downloads.url}/files/b answered HTTP 403$"):
        download.fetch(job, context["file"]["url"], tmp_path / "c", digest(b"b"))


def test_an_agents_program_is_fetched_with_its_query(downloads):
    binary = downloads.add_signed_file("agent", b"#!/bin/sh\n", "hunter2")
    node = plan({"g": {"machine": "local", "agents": {"a": {"binary": binary}}}}).nodes[0]
    with open(steps._local_file(vars(node.steps[-1]), "agent.a-x86_64"), "rb") as program:
        assert program.read() == b"#!/bin/sh\n"


def test_a_renamed_agent_is_known_by_its_signed_program():
    node = planned("hunter2")
    on_the_node = outlines.program(node.steps[-1].params["binary"], None)
    assert of_node(planned("renewed"))["agent.a"]["program"] == on_the_node


def test_uv_gets_the_password_for_its_python(tmp_path, monkeypatch):
    uv = tmp_path / "uv"
    files.write(uv, f'#!/bin/sh\necho "$UV_PYTHON_INSTALL_MIRROR" | tee {tmp_path}/got', 0o755)
    monkeypatch.setattr(tools, "uv", lambda job: uv)
    monkeypatch.delenv("UV_PYTHON_INSTALL_MIRROR", raising=False)
    step, log = planned("hunter2").steps[1], []
    layout = Layout("user", tmp_path, tmp_path)
    job = Job(layout, "", {}, step.secrets, step.context, {}, lambda _, text: log.append(text))
    torch_install._with_uv(job, "vllm", [], tmp_path / "vllm")
    assert (tmp_path / "got").read_text().startswith("http://me:hunter2@127.0.0.1:1/astral-sh/")
    assert "astral-sh" in str(log) and "hunter2" not in str(log)


def test_a_source_is_spared_once_the_node_holds_its_goods(tmp_path):
    node, layout = planned("hunter2"), Layout("user", tmp_path, tmp_path)

    def spared():
        goods = node.load.goods.items()
        return [key.split()[0] for key, its in goods if stock.has_all(layout, its, None)]

    assert spared() == []
    caddy = tools.caddy_folder(layout, node.steps[1].params["caddy"]) / "caddy"
    job = Job(layout, "", {}, {}, {}, {})
    installations.ensure(job, caddy.parent, lambda: files.write(caddy, "it") and caddy, print)
    assert spared() == ["Caddy"]


def test_what_release_0_1_installed_is_found_under_a_fresh_signature(tmp_path):
    def install(signature):
        return {"method": "release", "url": f"http://a/e.tgz?sig={signature}", "sha256": "a" * 64}

    def program(settings):
        return stored.layout.engines / "e" / f"ollama-{files.fingerprint(settings)}" / "ollama"

    stored = StepFiles(Layout("user", tmp_path, tmp_path), "engine.e")
    step = {"node": "n", "kind": "engine", "revision": 1, "params": {"install": install("hunter2")}}
    stored.save(step | {"context": {"hub": "http://me:hunter2@a"}})
    files.write(program(install("hunter2")), "the engine")
    stored.new_run("id", "apply", "")
    assert program(urls.concealed(install("renewed"), {})).read_text() == "the engine"
    assert program(install("hunter2")).exists()  # its service still runs
    assert "hunter2" not in json.dumps(stored.read())


def test_what_release_0_1_stored_is_rewritten_without_a_look_up():
    olds = {"context": {"query": {"hub": "http://me:hunter2@a"}}, "facts": {"commit": "c"}}
    news = {"context": urls.concealed(olds["context"], {})}
    assert pin.LIFECYCLE.changes(olds, news) == ["context"]
    assert pin.LIFECYCLE.update(olds, news)["facts"] == olds["facts"]
    assert pin.LIFECYCLE.changes(olds | news, news) == []
