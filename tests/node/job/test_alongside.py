"""Two parts of a step run at the same time, and end together."""

import os
import threading

import pytest

from gpunode.common.step_errors import StepError, Stopped
from gpunode.node.job import alongside as module
from gpunode.node.job.alongside import alongside
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.node.system.processes import wait_until
from tests.support.job_node import JobNode


@pytest.fixture
def job(tmp_path):
    return Job(Layout("user", tmp_path, tmp_path), "step", {}, {}, {}, {})


def test_a_failure_of_the_second_part_fails_the_step(job):
    with (
        pytest.raises(StepError, match="second"),
        alongside(job, lambda j: j.run(["false"], "second")),
    ):
        pass


def test_a_failed_block_lets_the_second_part_finish(job, tmp_path):
    script = f"until [ -e {tmp_path}/failed ]; do sleep 0.01; done; sleep 0.2; >{tmp_path}/done"
    second = alongside(job, lambda own: own.run(["sh", "-c", f"{script}; false"], "second"))
    with pytest.raises(StepError, match="first"), second:
        (tmp_path / "failed").touch()
        raise StepError("first")
    assert (tmp_path / "done").exists()


def test_a_stopped_step_ends_the_second_parts_program(job, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_STOP_SECONDS", 60)
    script = f"echo $$ >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 600"
    with pytest.raises(Stopped), alongside(job, lambda own: own.run(["sh", "-c", script], "")):
        assert wait_until((tmp_path / "pid").exists, 60)
        raise Stopped("time is up")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    assert job.attempt(["sleep", "0.2"]).status == 0, "a rollback must still be able to run"


@pytest.mark.slow("Caddy and an engine")
def test_caddy_does_not_wait_for_the_engine(tmp_path, downloads):
    downloads.add_makers()
    [path] = (path for path in downloads.files if path.endswith(".tar.zst"))
    held = downloads.holds[path] = threading.Event()
    with JobNode(tmp_path, downloads) as node:
        node.configure({"type": "ollama", "model": "smol"})
        installing = threading.Thread(target=node.up, args=("engine",))
        installing.start()
        try:
            assert wait_until(lambda: list(node.layout.tools.glob("caddy-*/installed.json")), 120)
            assert not list(node.layout.engines.rglob("installed.json"))
        finally:
            held.set()
            installing.join()
        assert list(node.layout.engines.rglob("installed.json"))
