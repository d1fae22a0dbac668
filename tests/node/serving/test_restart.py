"""`gpunode restart` on the node, and what `status` counts, behind a real proxy and supervisor."""

import json
import os
import signal
import subprocess
import sys

import pytest

from gpunode.common.protocol import RESTART
from gpunode.common.step_errors import StepError
from gpunode.node import services
from gpunode.node.job.records import StepFiles
from gpunode.node.rpc import health, reports
from gpunode.node.serving import restart
from gpunode.node.serving.liveness.monitor import Monitor
from tests.node.serving.test_drain import HeldAnswer, in_the_background, is_drained, vllm
from tests.support.job_node import JobNode
from tests.support.stacks import REPOSITORY, eventually

_RESTARTS = """
import json, sys
from gpunode.node.job import runs, spawner
from gpunode.node.job.records import StepFiles
from gpunode.node.layout import Layout
spawner.split_off()
stored = StepFiles(Layout.from_json(json.loads(sys.argv[1])), "serve.e")
runs.start_or_join(stored, stored.recorded_request(), "restart", "abc", print)
"""


def counted(node):
    engine = health.report(node.layout)["engines"]["e"]
    return engine["restarts"], engine["hangs"]


@pytest.mark.slow("Caddy and an engine")
def test_an_engine_is_restarted_behind_its_gate(tmp_path, downloads, monkeypatch):
    downloads.add_makers()
    with JobNode(tmp_path, downloads) as node:
        node.configure(vllm(node, downloads)).up()
        manager = services.manager(node.layout)
        _crashes_and_hangs_are_counted(node, manager, monkeypatch)
        _it_drains_and_goes_on_without_its_caller(node, manager)
        _it_starts_what_is_down(node, manager)
        _it_starts_nothing_untested_or_parked(node, manager)


def _crashes_and_hangs_are_counted(node, manager, monkeypatch):
    assert counted(node) == (0, 0)
    os.kill(pid := manager.pid("engine.e"), signal.SIGKILL)
    eventually(lambda: manager.pid("engine.e") != pid and node.ask() == 200)
    assert counted(node) == (1, 0)
    os.kill(pid := manager.pid("engine.e"), signal.SIGSTOP)
    monitor = Monitor(manager, iter(range(0, 10**6, 100)).__next__)
    with (manager.folder("liveness") / "log").open("a") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", log)
        eventually(lambda: monitor.tick() or manager.pid("engine.e") != pid)
    eventually(lambda: node.ask() == 200)
    assert counted(node) == (2, 1)


def _it_drains_and_goes_on_without_its_caller(node, manager):
    held, before = HeldAnswer(node), manager.pid("engine.e")
    stored = StepFiles(node.layout, "serve.e")
    change = stored.new_run("change", "apply", "")
    (change / "run.json").write_text('{"action": "apply", "outcome": {"error": "rolled back"}}')
    command = [sys.executable, "-c", _RESTARTS, json.dumps(node.layout.to_json())]
    subprocess.run(command, check=True, cwd=REPOSITORY)
    eventually(lambda: is_drained(node))
    assert node.ask() == 503 and manager.pid("engine.e") == before and held.ends_well()
    eventually(lambda: not stored.is_running())
    assert stored.last_run()["outcome"] == {"result": {}}
    eventually(lambda: node.ask() == 200)
    assert manager.pid("engine.e") != before and counted(node) == (0, 0)
    for number in range(4):
        stored.new_run(str(number), RESTART, "")
    told = reports.step_states(node.layout)["serve.e"]
    assert (told["failure"], told["drift"]) == ("rolled back", [])


def _it_starts_what_is_down(node, manager):
    for service in ("engine.e", "proxy.e"):
        manager.pause(service)
    restart.run(node.job("serve"))
    assert node.ask() == 200 and node.drift("serve") == []


def _it_starts_nothing_untested_or_parked(node, manager):
    script = manager.script("engine.e")
    tested, before = script.read_text(), manager.pid("engine.e")
    script.write_text(f"{tested}# as a killed run leaves it\n")
    with pytest.raises(StepError, match="run pulumi up"):
        restart.run(node.job("serve"))
    script.write_text(tested)
    held = HeldAnswer(node)
    restarting = in_the_background(lambda: restart.run(node.job("serve")))
    eventually(lambda: is_drained(node))
    node.layout.parked_file.touch()
    assert held.ends_well() and "parked" in str(restarting.exception())
    assert manager.pid("engine.e") == before and not is_drained(node)


@pytest.mark.parametrize(
    ("install", "is_an_image", "version"),
    [
        ({"method": "conda", "packages": ["llama.cpp=9222=cpu*"]}, False, "9222"),
        ({"method": "release", "version": "0.33.3"}, False, "0.33.3"),
        ({"method": "auto", "package": "vllm==1.2", "image": "h:5000/vllm:v1.3"}, False, "1.2"),
        ({"method": "auto", "package": "vllm==1.2", "image": "h:5000/vllm:v1.3"}, True, "v1.3"),
        (
            {"method": "container", "package": "vllm==1.2", "image": "h:5000/own@sha256:a"},
            True,
            None,
        ),
        ({"method": "path", "path": "/bin/vllm"}, False, None),
    ],
)
def test_a_silent_engine_has_the_version_that_was_installed(install, is_an_image, version):
    assert health._written_version(install, is_an_image) == version
