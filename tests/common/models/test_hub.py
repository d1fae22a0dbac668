"""The look-up and the nodes read the Hub alike: its pages, mirrors, faults and rate limits."""

import threading
import time

import httpx
import pytest

from gpunode.common.models import hub
from gpunode.common.step_errors import StepError
from gpunode.models import lookup
from gpunode.node.install import model_download
from gpunode.spec.loading.problems import SpecError
from tests.support import shapes
from tests.support.model_nodes import engine_on_a_node
from tests.support.plans import judged


def test_the_hubs_reason_is_shown(downloads):
    model, reason = shapes.add_config(downloads, {}), "Your request awaits a review."
    path = f"/{model}/resolve/{'c' * 40}/config.json"
    downloads.refusals[path] = [(403, {"X_Error_Message": reason}, b"")]
    with pytest.raises(SpecError, match=reason):
        judged(downloads, vllm={"model": model})


def test_a_mirror_that_lists_only_branches_serves_their_commit(tmp_path, downloads):
    model = shapes.add_config(downloads, {})
    del downloads.files[f"/api/models/{model}/tree/{'c' * 40}"]
    assert judged(downloads, vllm={"model": model}).nodes[0].load.model_bytes
    engine = engine_on_a_node(tmp_path, downloads, "vllm", model=model)
    with pytest.raises(StepError, match="HTTP 404"):
        model_download.repository_of(engine.job, {"hf": model}).listing("d" * 40)


@pytest.fixture
def waits(monkeypatch):
    """Threads that earlier tests have left sleep as usual, and are not counted."""
    slept, sleep, others = [], time.sleep, {*threading.enumerate()} - {threading.current_thread()}

    def note(seconds):
        (sleep if threading.current_thread() in others else slept.append)(seconds)

    monkeypatch.setattr(time, "sleep", note)
    return slept


def test_downloads_and_look_ups_wait_as_long_as_the_hub_asks(tmp_path, downloads, waits):
    model = shapes.add_config(downloads, shapes.dense(1, 8, 1, 1, 8192))
    tree, file = f"/api/models/{model}/tree/{'c' * 40}", f"/cdn/{model}/model.safetensors"
    downloads.refusals[tree] = [(429, {"Retry_After": 25}, b"")]
    assert judged(downloads, vllm={"model": model}).warnings == []
    assert waits == [25]
    downloads.refusals[tree] = [(429, {"Retry_After": 25}, b"")] * 5
    downloads.refusals[file] = [(429, {"RateLimit": '"resolvers";r=0;t=299'}, b"")]
    engine_on_a_node(tmp_path, downloads, "vllm", model=model)
    assert waits == [25] * 6 + [300]


def test_a_longer_wait_is_named_and_not_sat_out(tmp_path, downloads, waits):
    model = shapes.add_config(downloads, {})
    downloads.refusals[f"/api/models/{model}/revision/main"] = [
        (429, {"Retry_After": 3600}, b"")
    ] * 2
    [warning] = judged(downloads, vllm={"model": model}).warnings
    assert "try again in 3600 s" in warning
    with pytest.raises(StepError, match="try again in 3600 s; gpunode:hf_token raises"):
        engine_on_a_node(tmp_path, downloads, "vllm", model=model)
    assert waits == []


def test_a_look_up_asks_nothing_about_weights_that_a_mirror_would_fetch_first(downloads):
    model = shapes.add_config(downloads, shapes.dense(1, 8, 1, 1, 8192))
    assert judged(downloads, vllm={"model": model}).warnings == []
    assert not [path for _, path, _ in downloads.requests if path.endswith(".safetensors")]


def test_a_gguf_repository_is_seen_to_be_gated_by_its_weights(downloads):
    downloads.add_repository("test/m-GGUF", {"m.gguf": b""}, token="right")
    with pytest.raises(SpecError, match="needs a valid gpunode:hf_token"):
        judged(downloads, llamacpp={"model": "test/m-GGUF"})


def _hang_up(request):
    raise ConnectionResetError


def _stall(request):
    request.rfile.read()  # until the client gives up
    raise ConnectionResetError


@pytest.mark.parametrize(
    "fault",
    [lambda request: (502, {}), _hang_up, pytest.param(_stall, marks=pytest.mark.slow("waits"))],
)
def test_a_look_up_outlasts_a_fault_of_any_request(downloads, waits, monkeypatch, fault):
    monkeypatch.setattr(lookup, "_TIMEOUT", httpx.Timeout(20, read=2))
    model = shapes.add_config(downloads, shapes.dense(1, 8, 1, 1, 8192))
    clean = judged(downloads, vllm={"model": model}).nodes[0].load
    paths = {path for _, path, _ in downloads.requests}
    assert len(paths) == 4
    for path in paths:
        downloads.hooks[path] = lambda request, path=path: (
            downloads.hooks.pop(path) and fault(request)
        )
        assert judged(downloads, vllm={"model": model}).nodes[0].load == clean
        assert not downloads.hooks


@pytest.mark.parametrize(("status", "expected"), [(500, [1, 3]), (418, [])])
def test_a_fault_that_lasts_is_a_warning(downloads, waits, status, expected):
    model = shapes.add_config(downloads, {})
    downloads.hooks[f"/api/models/{model}/revision/main"] = lambda request: (status, {})
    [warning] = judged(downloads, vllm={"model": model}).warnings
    assert f"its server answers HTTP {status}" in warning and waits == expected


def test_a_listing_follows_its_pages_on_the_mirror_and_leaves_out_paths_that_escape():
    def page(*paths, kind="file"):
        return [{"type": kind, "path": path, "size": 1} for path in paths]

    tree = "http://mirror/api/models/a/b/tree/c"
    link = '<http://elsewhere/api/models/a/b/tree/c?cursor=2>; rel="next"'
    replies = {
        f"{tree}?recursive=true": hub.Reply(page("one", "../up", "/root"), link),
        f"{tree}?cursor=2": hub.Reply(page("in/two") + page("in", kind="directory"), ""),
    }
    repository = hub.Repository("http://mirror", {"hf": "a/b"}, replies.get, absent=StepError)
    assert list(repository.listing("c")) == ["one", "in/two"]
