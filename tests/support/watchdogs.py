"""A real watchdog in a folder, started by the limits step, and a router's requests to it."""

import httpx

from gpunode.common import files
from gpunode.common.scaling import leases
from gpunode.node.job.context import Job
from gpunode.node.limits import clock, router_key
from gpunode.node.limits.folder import Folder
from gpunode.node.steps import limits
from gpunode.node.system import processes
from gpunode.remote import bundle
from tests.support.ports import free_port
from tests.support.stacks import PLAIN_HTTP

ROUTER_KEY = "the-routers-key"


class Caller:
    """Asks a watchdog as a router does."""

    def __init__(self, port, key=ROUTER_KEY):
        self.port, self.key = port, key

    def post(self, path, **options):
        url, headers = (
            f"http://127.0.0.1:{self.port}{path}",
            {"Authorization": f"Bearer {self.key}"},
        )
        return httpx.post(url, headers=headers, timeout=120, **PLAIN_HTTP, **options)

    def ask(self, path, holder, seconds, intervals=()):
        body = {"holder": holder, "seconds": seconds, "intervals": list(intervals)}
        return self.post(path, json=body).raise_for_status().json()

    def lease(self, holder="a", seconds=600, intervals=()):
        return self.ask(leases.LEASE, holder, seconds, intervals)

    def park(self, holder="a"):
        return self.ask(leases.PARK, holder, 0)

    def resume(self, holder="a", seconds=600):
        return self.ask(leases.RESUME, holder, seconds)


class RealWatchdog(Caller):
    """`params` override those of a pool's owned host. A rented one has no key to its cloud."""

    def __init__(self, layout, key=ROUTER_KEY, port=None, **params):
        super().__init__(port or free_port(), key)
        self.layout, self.folder = layout, Folder(layout)
        self.params = {"then": "park", "enforced_by": "node", "keeps_address": False}
        self.params |= {"is_rented": False, "idle": 3600, "is_scaled": True}
        self.params |= {"router_port": self.port, **params}

    def start(self, **context):
        """Runs the limits step, also again. `context` may have `prices` and `intervals`."""
        router_key.keep(self.layout, self.key)
        self.folder.deliver(bundle.archive(), {})
        if not self.folder.clock.exists():  # or a rented one would count this machine's uptime
            settings = self.params | {"life": "test", "is_rented": False}
            first = clock.advanced({}, settings, clock.Moment.now(), was_parked=False)
            files.write_json(self.folder.clock, first)
        context = {"life": "test", "start_at_boot": False, **context}
        limits.apply(Job(self.layout, "limits", self.params, {}, context, {}))
        return self

    def kill(self):
        processes.kill_marked(self.layout, "limits")

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
