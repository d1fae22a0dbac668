"""Services under a real supervisord."""

import os
import signal

import pytest

from gpunode.node import services
from tests.support.job_node import JobNode
from tests.support.stacks import eventually

pytestmark = pytest.mark.slow("supervisord")


def test_the_first_service_starts_once_and_only_when_all_is_ready(tmp_path, downloads):
    with JobNode(tmp_path, downloads.add_makers()) as node:
        job = node.configure(node.stand_in("vllm")).job("serve")
        manager, known = services.manager(node.layout), []
        command = ["/bin/sh", "-c", "echo $$ >>starts; exec sleep 999"]
        service = services.Service("first", command, {}, tmp_path)
        manager.converge(job, service, lambda: known.extend(manager._call("getAllProcessInfo")))
        starts = tmp_path / "starts"
        eventually(lambda: starts.exists() and starts.read_text())
        assert known == [] and starts.read_text().split() == [str(manager.pid("first"))]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_service_that_has_just_died_does_not_slip_past_its_stop(
    tmp_path, downloads, is_restarted
):
    with JobNode(tmp_path, downloads.add_makers()) as node:
        job = node.configure(node.stand_in("vllm")).job("serve")
        manager = services.manager(node.layout)
        service = services.Service("dying", ["sleep", "999"], {}, tmp_path)
        for _ in range(3):
            manager.converge(job, service)
            eventually(lambda: manager._call("getProcessInfo", "dying")["statename"] == "RUNNING")
            os.kill(pid := manager.pid("dying"), signal.SIGKILL)
            if is_restarted:
                manager.restart(job, "dying")
                assert manager.pid("dying") not in (None, pid)
            else:
                manager.pause("dying")
                assert manager._call("getAllProcessInfo") == []
