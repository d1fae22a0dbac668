"""A pool's node serves without an `up` after a router has woken it, and after a boot."""

import contextlib
import json

import httpx
import pytest

from gpunode.remote import examine, pool, steps
from gpunode.remote.tunnel import Tunnel
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import Login
from tests.support import gpus
from tests.support.plans import plan
from tests.support.stacks import eventually
from tests.support.watchdogs import ROUTER_KEY, Caller

OWNER = {"token": "t", "project": "p", "stack": "s", "node": "g-gpu"}
PROXY, WATCHDOG = 7000, 7100


class PoolNode:
    def __init__(self, hosts, kind, downloads, stack):
        self.host = hosts.start(kind)
        login = Login(address=self.host.address, ssh_config=str(hosts.ssh_config))
        examined = examine.examine(login, HostRequirements(), OWNER, boot_seconds=120)
        self.connection = examined.connection
        (program := self.host.root / "usr/local/bin/vllm").write_text(gpus.STAND_IN.read_text())
        program.chmod(0o755)
        engine = {"type": "vllm", "device": "cpu", "install": {"path": "/usr/local/bin/vllm"}}
        engine |= {"model": gpus.add_model(downloads, "test/model"), "served_name": "smol"}
        group = {"machine": hosts.machine(gpu=self.host), "engines": {"e": engine}}
        group |= {"access": {"port": PROXY}, "limits": {"idle": "1h"}}
        planned = plan({"g": group}, environment=downloads.environment).nodes[0]
        self.steps = {step.kind: self._request(step) for step in planned.steps}
        self.steps["base"]["params"] = {}
        self.steps["limits"]["params"] |= {"is_scaled": True, "router_port": WATCHDOG}
        self.steps["limits"]["context"]["life"] = "1"
        tunnels = [
            Tunnel(self.connection, port, 0, lambda text: None) for port in (PROXY, WATCHDOG)
        ]
        self._proxy, self._watchdog = map(stack.enter_context, tunnels)

    @staticmethod
    def _request(step):
        given = {
            key: getattr(step, key) for key in ("name", "kind", "revision", "params", "context")
        }
        secrets = {"api_keys": {"_router": ROUTER_KEY}}
        return json.loads(json.dumps(given | {"node": OWNER["node"], "secrets": secrets}))

    def up(self, *kinds):
        pool.client(self.connection).deliver_key({})
        for kind in kinds or self.steps:
            steps.run(self.connection, self.steps[kind], "apply", 30, lambda *said: None)

    def drift(self):
        client = pool.client(self.connection)
        return [line for step in self.steps.values() for line in client.check(step)]

    @property
    def dog(self):
        return Caller(self._watchdog.local_port)

    def answers(self):
        body = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        with contextlib.suppress(httpx.TransportError):
            return Caller(self._proxy.local_port).post("/v1/chat/completions", json=body).is_success

    def grants_a_lease(self):
        with contextlib.suppress(httpx.TransportError):
            return not self.dog.lease()["is_leaving"]


@pytest.mark.parametrize("kind", ["systemd", "container"])
def test_it_serves_by_itself_after_a_resume_and_after_a_boot(hosts, downloads, kind):
    with contextlib.ExitStack() as stack:
        node = PoolNode(hosts, kind, downloads.add_makers(), stack)
        node.up()
        eventually(node.grants_a_lease)
        assert node.dog.park()["refusal"] == "it is in use by pulumi up"
        pool.client(node.connection).session.close()
        eventually(lambda: node.dog.park()["is_parked"])
        assert not node.answers() and not node.dog.resume()["refusal"]
        eventually(node.answers)
        eventually(lambda: not node.drift(), 20)

        node.steps["limits"]["params"] |= {"is_rented": True, "enforced_by": "watch"}
        node.up("limits")
        pool.client(node.connection).session.close()
        eventually(lambda: node.grants_a_lease() and not node.dog.park()["refusal"])
        assert not node.answers()
        node.host.reboot()
        eventually(node.answers)
        eventually(node.grants_a_lease)
        eventually(lambda: not node.drift(), 20)
