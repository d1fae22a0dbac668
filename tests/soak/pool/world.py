"""The routers, and what the clouds and the hosts themselves tell of a pool's nodes."""

import collections
import signal

import httpx

from gpunode.node.serving import gate
from tests.soak.world import BYSTANDER, World
from tests.support.ports import free_port
from tests.support.stacks import eventually


class Router:
    def __init__(self, process, log):
        self.process, self.log = process, log
        eventually(lambda: not self.is_alive or "/v1" in log.read_text())
        assert self.is_alive, f"the router does not start:\n{log.read_text()}"
        self.url = next(word for word in log.read_text().split() if word.endswith("/v1"))

    @property
    def is_alive(self):
        return self.process.poll() is None

    def end(self, by=signal.SIGINT):
        self.process.send_signal(by)
        self.process.wait(60)

    def ready_replicas(self, key):
        url, headers = self.url.replace("/v1", "/metrics"), {"Authorization": f"Bearer {key}"}
        lines = httpx.get(url, headers=headers, trust_env=False, timeout=60).text.splitlines()
        return sum("replica_ready{" in line and float(line.split()[-1]) == 1 for line in lines)


class PoolWorld(World):
    def set_up(self, folder, file):
        super().set_up(folder, file)
        self.routers = []
        self.cloud = {"vast": self.vast, "hyperstack": self.hyperstack}.get(file.groups[0].provider)

    def gpunode(self, *arguments):
        self.printed = self.stack.gpunode(*arguments)

    def start_router(self, is_second=False):
        options = [f"--port={free_port()}"] * is_second
        command = ("env", BYSTANDER, "gpunode", "router", *options)
        started = self.stack.running(*command, name=f"router-{len(self.routers)}")
        self.routers.append(router := Router(*self.enter_context(started)))
        return router

    def machines_by_node(self):
        """In the order in which a router wakes them."""
        nodes = self.stack.outputs().nodes
        return {
            name: node.machine_id if self.cloud else f"ssh:{name}"
            for name, node in sorted(nodes.items())
        }

    def hosts(self):
        """Those that have power."""
        if not self.cloud:
            return list(self.owned.values())
        return [one["_host"] for one in self.rented().values() if one["_host"]]

    def rented(self):
        """The simulator's own records. This does not wait for a call that it is working on."""
        records = self.vast.instances if self.cloud is self.vast else self.hyperstack.vms
        return {self._name(number): one for number, one in list(records.items())}

    def _name(self, number):
        return f"{'vast' if self.cloud is self.vast else 'hyperstack'}:{number}"

    def awake(self):
        """The machines that run, are on their way there, or have a start queued."""
        awake = {name for name, machine in self.machines().items() if not machine.is_parked}
        queued = (one for one in self.vast.machines() if one["intended_status"] == "running")
        return awake | {self._name(one["id"]) for one in queued}

    def starts(self):
        """Counts the calls that asked for each machine's start, or an owned host's engines."""
        if self.cloud:
            return collections.Counter({self._name(n): c for n, c in self.cloud.starts.items()})
        found = collections.Counter()
        for name, host in self.owned.items():
            for path in host.root.glob("var/lib/gpunode/models/**/command-lines.jsonl"):
                found[f"ssh:{name}"] += len(path.read_text().splitlines())
        return found

    def is_draining(self):
        markers = f"opt/gpunode/services/*/{gate.MARKER}*"
        return any(any(host.root.glob(markers)) for host in self.hosts())

    def watch_for_parking(self):
        """Returns a function that says whether the parking of a node has begun since."""
        if not self.cloud:
            awake = self.awake()
            return lambda: awake - self.awake()
        seen = len(self.cloud.calls)
        return lambda: any(
            call.path.endswith("/hibernate") or (call.body or {}).get("state") == "stopped"
            for call in self.cloud.calls[seen:]
        )

    def story(self):
        logs = [f"{one.log.stem} printed:\n{one.log.read_text()[-3000:]}" for one in self.routers]
        return "\n".join([super().story(), *logs[-2:]])
