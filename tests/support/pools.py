"""A stack with one pool, on each kind of machine that can park."""

import contextlib
import re
import sys

import httpx
import openai

from tests.support import assets
from tests.support.machines import docker
from tests.support.machines.guests import Relay
from tests.support.machines.visitors import QUESTION
from tests.support.nodes import MACHINES
from tests.support.ports import free_port
from tests.support.stacks import LLAMACPP, eventually


class Site:
    """Says what to write as `machine`, and counts the running nodes without asking gpunode."""

    ENFORCER = "node"
    TYPE, ENGINE = "llamacpp", LLAMACPP

    def running(self):
        raise NotImplementedError


class OnVast(Site):
    def __init__(self, cloud):
        self.cloud, self.machine = cloud, MACHINES["vast"]

    def running(self):
        return sum(one["intended_status"] == "running" for one in self.cloud.machines())

    @staticmethod
    def asks_for(request, state):
        return request.method == "PUT" and request.body.get("state") == state

    def starts(self):
        return sum(self.asks_for(call, "running") for call in self.cloud.calls)

    def open_to(self, host):
        """The simulator and its machines are on this loopback, so a host needs them on its own."""
        relays = {}

        def mirror(request=None):
            with self.cloud.lock:
                ports = {port for one in self.cloud.instances.values() for port in one["_ports"]}
                for port in {int(self.cloud.url.rpartition(":")[2]), *ports} - relays.keys():
                    relays[port] = Relay(("127.0.0.1", port), host, port)

        mirror()
        self.cloud.after_call = mirror
        return relays


class OnHyperstack(Site):
    def __init__(self, cloud):
        self.cloud, self.machine = cloud, MACHINES["hyperstack"]

    def running(self):
        return sum(vm["status"] != "HIBERNATED" for vm in self.cloud.machines())


class OnOpenStack(Site):
    def __init__(self, project):
        self.project, self.machine = project, {"provider": "openstack", "flavor": "small"}

    def running(self):
        return sum(one["status"] != "SHELVED_OFFLOADED" for one in self.project.machines())


class InDocker(Site):
    ENFORCER = "watch"
    # The tests' containers reach no package mirror, from which llama.cpp would need a library.
    TYPE, ENGINE = "ollama", {"model": LLAMACPP["model"], "device": "cpu", "context": 512}

    def __init__(self, daemon):
        self.daemon, self.machine = daemon, {"provider": "docker", "image": docker.IMAGE}

    def running(self):
        return len(self.daemon.run("ps", "--quiet").split())


class OnAHost(Site):
    def __init__(self, hosts):
        self.host = hosts.start()
        self.machine = hosts.machine(gpu=self.host)

    def running(self):
        return int(self.host.succeeds("pgrep -x llama-server"))


class OnThisMachine(Site):
    machine = "local"

    def __init__(self, stack):
        self._stack = stack
        self.ENGINE = LLAMACPP | {
            "install": {"path": str(assets.conda("llamacpp") / "bin/llama-server")}
        }

    def running(self):
        return int(not any(self._stack.local("chat-0").glob("**/state/parked.json")))


class PoolStack:
    def __init__(self, stack, site, count=None, **scale):
        self.stack, self.site = stack, site
        self.scale = {"down_after": "5s", **scale}
        self.group = {"machine": site.machine, "engines": {site.TYPE: site.ENGINE}}
        # The simulators' clocks run fast, and real hosts boot no faster.
        self.group |= {
            "timeouts": {"boot": "10h", "ssh": "20m"},
        }
        self.group["limits"] = {"enforced_by": site.ENFORCER}
        self.group |= {"scale": self.scale} | ({"count": count} if count else {})
        self.groups, self.keys = {"chat": self.group}, {"router": {}, "clients": ["default"]}

    def up(self, ok=True):
        return self.stack.configure(self.groups, **self.keys).up(ok=ok)

    @property
    def url(self):
        return self.stack.raw_outputs()["url"]

    @contextlib.contextmanager
    def second_router(self):
        """Yields its URL."""
        port = free_port()
        with self.router(f"--port={port}"):
            yield f"http://127.0.0.1:{port}/v1"

    def answering_nodes(self):
        key = {"Authorization": f"Bearer {self.stack.outputs().api_key()}"}
        metrics = httpx.get(self.url.replace("/v1", "/metrics"), headers=key, trust_env=False)
        return re.findall(r'replica_ready\{.*node="(.+?)".* 1', metrics.text)

    @contextlib.contextmanager
    def router(self, *options):
        name = "".join(("router", *options))
        with self.stack.running("gpunode", "router", *options, name=name) as (process, log):
            eventually(lambda: process.poll() is not None or "/v1" in log.read_text())
            try:
                assert "/v1" in log.read_text()
                yield process
                assert "Traceback" not in log.read_text()
            finally:
                print(log.read_text(), file=sys.stderr)

    def answer(self, key=None):
        """One call of the official client, with its default settings."""
        client = openai.OpenAI(base_url=self.url, api_key=key or self.stack.outputs().api_key())
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.chat.completions.create(
            model="smol", messages=messages, temperature=0, max_tokens=10
        )
        return reply.choices[0].message.content

    def await_running(self, count):
        eventually(lambda: self.site.running() == count, 180)
