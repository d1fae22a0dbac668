"""Which services the monitor takes for hung. The processes are real, and the clock is ours."""

import dataclasses
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gpunode.common import files
from gpunode.node.layout import Layout
from gpunode.node.services.supervisor import Supervisor
from gpunode.node.serving.liveness import activity
from gpunode.node.serving.liveness.monitor import Monitor
from gpunode.node.serving.liveness.watch import Probe, probe_file
from tests.support.ports import free_port
from tests.support.stacks import eventually

# It answers with the status in the line that it last read, and works if that line says so.
_SERVER = """
import http.server, sys, threading
said = ["503"]
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(said[0]))
        self.end_headers()
    def log_message(self, *arguments):
        pass
def work():
    while "works" in said:
        pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
for line in sys.stdin:
    said[:] = line.split()
    threading.Thread(target=work, daemon=True).start()
    print(flush=True)
"""


class Service(Supervisor):
    """A manager of one process, which it does not start again."""

    def __init__(self, folder):
        super().__init__(Layout("user", folder, folder))
        self.port, self.now = free_port(), 0
        command = [sys.executable, "-I", "-c", _SERVER, str(self.port)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.monitor = Monitor(self, lambda: self.now)
        self.probed()

    def probed(self, **keys):
        probe = Probe(self.port, "/health", 200, [self.port], **keys)
        files.write_json(probe_file(self, "engine.e"), dataclasses.asdict(probe))

    def pid(self, name):
        return self.process.pid

    def does(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()
        self.process.stdout.readline()
        self.works = "works" in line

    def survives(self, seconds):
        """Whether it does, when the monitor looks a few times in that span."""
        for _ in range(5):
            if not self.works:
                eventually(lambda: not activity.waits_its_turn(self.process.pid))
            self.monitor.tick()
            self.now += seconds / 4
            if not self.monitor._watches and not self.layout.parked_file.exists():
                assert self.process.wait(60) == -signal.SIGKILL
                return False
        return True


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
    with service.process:
        yield service
        service.process.kill()


@pytest.mark.slow("real time")
def test_one_that_answered_and_went_quiet_is_killed_also_by_a_new_monitor(service):
    service.does("200")
    assert service.survives(100_000)
    service.does("503")
    service.monitor = Monitor(service, lambda: service.now)
    assert service.survives(60) and not service.survives(200)


@pytest.mark.slow("real time")
def test_one_that_loads_is_left_for_as_long_as_it_works(service):
    service.does("503 works")
    assert service.survives(100_000)
    service.does("503")
    assert service.survives(400) and not service.survives(1000)


def test_a_clusters_head_may_wait_for_the_others(service):
    service.probed(awaits_peers=True)
    service.does("503")
    assert service.survives(100_000)


@pytest.mark.slow("real time")
def test_one_that_works_is_left_for_as_long_as_it_has_a_client(service):
    service.does("200")
    assert service.survives(10)
    service.does("503 works")
    with socket.create_connection(("127.0.0.1", service.port)):
        assert service.survives(100_000)
    assert service.survives(400) and not service.survives(1000)


def test_a_stopped_one_is_killed_unless_the_node_is_parked(service):
    service.does("200")
    service.process.send_signal(signal.SIGSTOP)
    eventually(lambda: ") T " in Path(f"/proc/{service.process.pid}/stat").read_text())
    files.write_json(service.layout.parked_file, {})
    assert service.survives(1000)
    service.layout.parked_file.unlink()
    assert not service.survives(40)
