"""The limits step with a real watchdog, and a server that plays the cloud and its proxy."""

import http.server
import os
import threading

import pytest

from gpunode.common import files
from gpunode.node.job import runner, runs
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
from gpunode.node.limits import service
from gpunode.node.limits.folder import Folder
from gpunode.node.steps import limits
from gpunode.node.system import reach
from gpunode.remote import bundle
from tests.support.nodes import MACHINES
from tests.support.plans import plan
from tests.support.ports import free_port
from tests.support.stacks import eventually
from tests.support.steps import Node


class _Cloud(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["key"]))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()


@pytest.fixture
def cloud(monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), _Cloud)
    server.asked, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield server
    reach.use_proxy({})
    server.shutdown()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_PAUSE", 0.01)
    monkeypatch.setattr(limits.packages, "ensure_authorities", lambda job: None)
    folder = Folder(Layout("user", tmp_path, tmp_path / "models"))
    yield folder
    service.processes.kill_marked(folder.layout)


def apply(folder, url, key, max_uptime="366d", **mirror):
    group = {"machine": MACHINES["vast"], "limits": {"max_uptime": max_uptime}}
    planned = plan({"g": group}, mirror=mirror).nodes[0].steps[0]
    context = planned.context | {"life": "vast:1", "start_at_boot": False}
    step = {**vars(planned), "node": "g-0", "context": context}
    calls = {name: {"method": "GET", "url": f"{url}/{name}"} for name in ("probe", "act")}
    folder.deliver(bundle.archive(), {"title": "the cloud", "headers": {"key": key}, **calls})
    reach.use_proxy(mirror)
    stored = StepFiles(folder.layout, "limits")
    return runner._outcome(stored, step, "apply", stored.job(step))["result"]


def test_a_cloud_that_is_out_of_reach_is_a_reason(folder, monkeypatch):
    monkeypatch.setattr(limits, "_PATIENCE", 0.05)
    result = apply(folder, f"http://127.0.0.1:{free_port()}", "first")
    assert "the cloud does not answer" in result["reason"]
    assert files.read_json(folder.key) and not service.problems(folder)  # it may come back


@pytest.mark.slow("real time")
def test_a_watchdog_gives_way_only_to_one_that_works(folder, cloud, monkeypatch):
    cloud.statuses += [503, 429]
    assert apply(folder, cloud.url, "first") == {"enforced_by": "node"}
    before = files.checksums([folder.key, folder.script, folder.settings])

    monkeypatch.setattr(limits, "_PATIENCE", 0.05)
    cloud.statuses.append(401)
    assert "HTTP 401" in apply(folder, cloud.url, "refused", "365d")["reason"]
    dead = f"http://127.0.0.1:{free_port()}"
    assert apply(folder, "http://127.0.0.9:1", "second", proxy=dead)["is_unchanged"]
    assert not files.differing(before) and not service.problems(folder)

    # Nothing listens at that address, so only a call through the proxy arrives.
    assert "reason" not in apply(folder, "http://127.0.0.9:1", "third", "1s", proxy=cloud.url)
    eventually(lambda: ("http://127.0.0.9:1/act", "third") in cloud.asked, 30)


def test_a_refreshs_check_has_todays_proxy(tmp_path, monkeypatch, cloud):
    node = Node(tmp_path, monkeypatch)
    node.up({"look": {"run": "true", "check": 'echo "${https_proxy-none}" >~/log'}})
    step, own = node.state["look"], os.environ.get("https_proxy", "none")
    step["context"] = step["context"] | {"mirror": {"proxy": "http://127.0.0.1:1"}}
    for mirror, seen in (({"proxy": cloud.url}, cloud.url), ({}, own)):
        base = step | {"kind": "base", "context": {"mirror": mirror}}
        StepFiles(node.layout, "base").save(base)
        runs.check(StepFiles(node.layout, step["name"]), step)
        assert node.lines() == [seen]
