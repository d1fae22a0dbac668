"""A router on a real host gets, keeps and loses its clouds' credentials, through its lifecycle."""

import contextlib
import json
import os
import urllib.parse
from types import SimpleNamespace
from unittest import mock

import pytest

from dynamic_providers import router_step
from dynamic_providers._shared import run_state
from dynamic_providers._shared.resource_log import ResourceLog
from gpunode.clouds import pace
from gpunode.clouds.errors import BadKey, NoStock
from gpunode.clouds.lifecycle.power import Power, handle_of
from gpunode.common.errors import GpunodeError
from gpunode.common.scaling.spending import FREE
from gpunode.remote import examine
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import Login
from gpunode.state.resources.base import dump
from tests.node.router.test_on_hosts import OWNER, Edge
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support.machines.guests import Relay
from tests.support.machines.openstack import IMAGE, Project
from tests.support.nodes import Node, new_process
from tests.support.stacks import eventually

LIFECYCLE = router_step.LIFECYCLE
QUIET = SimpleNamespace(progress=print, note=print, warn=print)
SCALE = {"min": 0, "target": 1, "up_after": 60, "down_after": 3600, "schedule": []}


class Router:
    """Takes the step through its lifecycle. `state` is what Pulumi would have stored."""

    def __init__(self, edge, stack, said):
        self.edge, self._stack, self.said, self.state, self.awake = edge, stack, said, None, {}
        edge.run("base")

    def may_reach(self, *urls):
        for port in (urllib.parse.urlsplit(url).port for url in urls):
            self._stack.callback(Relay(("127.0.0.1", port), self.edge.host, port).close)

    def pool(self, **handles):
        login = {"address": "root@member.invalid", "is_rented": True}
        usual = {"port": 7001, "budget": {}, "prices": FREE, "boot_seconds": 60, "login": login}
        members = [
            {"node": name, "first_name": name, "machine": handle, **usual}
            for name, handle in handles.items()
        ]
        pool = {"group": "g", "scale": SCALE, "is_cluster": False, "members": members}
        self.edge.params["pools"] = [pool] if members else []
        return self

    def _new_run(self):
        run_state._current = run_state.RunState(awake=self.awake)
        router_step._in_use.clear()
        self.said.clear()

    def up(self):
        self._new_run()
        news = self.edge.step("router") | {"title": "edge: router", "machine": "edge"}
        news |= {"connection": dump(self.edge.connection), "condition": "in place"}
        self.state = LIFECYCLE.update(self.state, news) if self.state else LIFECYCLE.create(news)

    def destroy(self):
        self._new_run()
        LIFECYCLE.delete(self.state)

    def drift(self):
        return LIFECYCLE.drift(self.state)

    def members(self):
        table = json.loads(self.edge.host.run(f"cat {self.edge.table_file}"))
        return {m["node"]: m for pool in table.get("pools", []) for m in pool["members"]}

    def key(self, name):
        return self.members()[name]["machine"].get("credentials")

    def power(self, name):
        return Power(self.members()[name]["machine"], lambda name: None)

    def files_with(self, secret, user="root"):
        # The journal has this very command, so that must not spell the secret out.
        search = f"grep -rls -e '[{secret[0]}]{secret[1:]}' {self.edge.root} /var/log"
        found = self.edge.host.run(f"runuser -u {user} -- {search} || true")
        return sorted(path.rpartition("/")[2] for path in found.split())


@pytest.fixture
def router(hosts, downloads, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(ResourceLog, "_show", lambda row, kind, text, ephemeral: said.append(text))
    with contextlib.ExitStack() as stack:
        yield Router(Edge(hosts, "systemd", downloads.add_makers(), tmp_path, stack), stack, said)
    new_process()


def test_an_instances_own_key_and_the_accounts(router, hosts, monkeypatch):
    monkeypatch.setattr(pace, "_SCALE", TIME_SCALE)
    edge, account_key = router.edge, "the-accounts-key"
    with Vast(hosts) as vast, mock.patch.dict(os.environ, vast.environment):
        vast.accounts[account_key], os.environ["VAST_API_KEY"] = 1, account_key
        machine = Node("vast", {"timeouts": {"boot": "10h", "ssh": "1h"}}).up().machine
        own_key, handle = vast.machines()[0]["_api_key"], handle_of(machine)
        login = Login(**{key: machine[key] for key in ("address", "host_key", "private_key")})
        found = examine.examine(login, HostRequirements(), OWNER, boot_seconds=120).connection
        router.up()
        assert "_ssl" in (maps := edge.host.run(f"cat /proc/{edge.pid()}/maps"))
        assert "cryptography" not in maps  # no cloud's client is loaded without a pool

        # Its key cannot be fetched from a member that does not run.
        router.may_reach(vast.url)
        router.pool(a=handle).up()
        assert any("run gpunode resume a and then pulumi up" in text for text in router.said)
        assert "no credential" in router.members()["a"]["obstacle"]
        assert router.drift() == ["the router has no credential that starts a: it has got none"]

        router.awake[machine["machine_id"]] = dump(found)
        router.up()
        assert router.key("a")["secret"] == own_key and "obstacle" not in router.members()["a"]
        assert "PRIVATE KEY" in router.members()["a"]["login"]["private_key"]
        assert own_key not in json.dumps([router.state, router.said])
        assert router.files_with(own_key) == ["credentials.json", "table.json"]
        assert router.files_with(account_key) == [] and router.drift() == []
        assert router.files_with(own_key, "nobody") == []
        assert router.files_with(own_key, "gpunode-router") == ["table.json"]

        # It outlasts its table while the member is parked.
        router.power("a").park(QUIET)
        router.awake.clear()
        edge.host.run(f"rm {edge.table_file}")
        router.up()
        assert router.key("a")["secret"] == own_key and router.drift() == []
        assert edge.state()["warnings"] == []

        edge.params["account_keys"] = ["vast"]
        router.up()
        assert router.key("a")["secret"] == account_key and router.files_with(own_key) == []
        vast.accounts["renewed-key"], os.environ["VAST_API_KEY"] = 1, "renewed-key"
        del vast.accounts[account_key]
        assert router.drift() == [
            "the router has no credential that starts a: Vast.ai refuses the router's credential"
        ]
        router.up()
        assert router.key("a")["secret"] == "renewed-key" and router.drift() == []
        del edge.params["account_keys"]
        router.up()
        assert router.files_with("renewed-key") == []


def test_application_credentials(router, control_plane, tmp_path):
    def names():
        return {found.name for found in project.own.identity.application_credentials(project.user)}

    def server(name, flavor):
        disk = {"uuid": project.own.image.find_image(IMAGE).id, "source_type": "image"}
        disk |= {"destination_type": "volume", "volume_size": 5, "boot_index": 0}
        wish = {"flavor_id": compute.find_flavor(flavor).id, "networks": "none"}
        made = compute.create_server(name=name, block_device_mapping=[disk], **wish)
        eventually(lambda: compute.get_server(made.id).status == "ACTIVE")
        handle = {"provider": "openstack", "place": {}, "instance": made.id, "route": "direct"}
        return handle | {"keeps_address": False, "boot_seconds": 120, "address": "127.0.0.1:1"}

    with (
        Project(control_plane, tmp_path) as project,
        mock.patch.dict(os.environ, project.environment),
    ):
        compute = project.own.compute
        a, b = server("a", "gpu.1x"), server("b", "small")
        with pytest.raises(GpunodeError, match=r"starts a \(OpenStack does not answer"):
            router.pool(a=a).up()
        assert names() == set()

        router.may_reach(project.entry["auth"]["auth_url"], compute.get_endpoint())
        router.pool(a=a, b=b).up()
        first, power = router.key("a"), router.power("a")
        assert names() == {first["name"], router.key("b")["name"]}
        assert router.files_with(project.password) == []
        with pytest.raises(BadKey):
            Power(b | {"credentials": first}, lambda name: None).look()

        power.park(QUIET)
        fillers = [server(name, size) for name, size in (("c", "gpu.2x"), ("d", "gpu.2x"))]
        with pytest.raises(NoStock, match="GPU is taken"):
            power.start(QUIET)
        compute.delete_server(fillers[0]["instance"])
        eventually(lambda: len(project.servers()) == 3)
        power._cloud.api._token = "expired"
        assert power.start(QUIET) == ("running", "ACTIVE", ("127.0.0.1", 1))
        operators = Power(a, lambda name: None)._cloud
        switches = operators.switches(operators.get(a["instance"]))
        assert [switch.is_running for switch in switches] == [True, False, True]

        router.pool(a=a, b=fillers[1]).up()  # b has got another machine
        assert router.key("a") == first and names() == {first["name"], router.key("b")["name"]}
        assert router.power("b").look().state == "running"
        router.pool(a=a).up()
        assert names() == {first["name"]}
        router.destroy()
        assert names() == set() and router.files_with(first["secret"]) == []
