"""The router's step on each kind of host, with real ssh, and stand-in engines behind an sshd."""

import asyncio
import contextlib
import json
import shutil
import threading

import httpx
import pytest

from gpunode.keys import ssh_keys
from gpunode.remote import examine, pool, router_code, steps
from gpunode.remote.errors import NodeError
from gpunode.remote.ssh import sshd
from gpunode.remote.tunnel import Tunnel
from gpunode.state.host_requirements import HostRequirements
from gpunode.state.login import Login
from tests.router.rig import CHAT, NODE_KEY, Rig, chunk, question, sse, streamed
from tests.support import assets
from tests.support.machines.hosts import BRIDGE
from tests.support.machines.sshd import Sshd
from tests.support.plans import plan
from tests.support.stacks import eventually

OWNER = {"token": "t", "project": "p", "stack": "s", "node": "edge"}
PORT = 7100
ANN = "ann+gpu@example.com"


class Edge:
    """Holds a host, and the inputs of its two steps, which a test edits."""

    def __init__(self, hosts, kind, downloads, folder, stack):
        self.host, self._stack, self.said = hosts.start(kind), stack, []
        self.login = login = Login(address=self.host.address, ssh_config=str(hosts.ssh_config))
        self.connection = examine.examine(
            login, HostRequirements(), OWNER, boot_seconds=120
        ).connection
        self.root = self.connection.layout["root"]
        self.table_file = f"{self.root}/services/router/table.json"
        group = {"machine": hosts.machine(edge=self.host)}
        node = plan({"g": group}, environment=downloads.environment).nodes[0]
        self._context = next(step.context for step in node.steps if step.name == "base")
        self._own, self._anns = ssh_keys.generate(), ssh_keys.generate()
        self.rig = stack.enter_context(contextlib.closing(Rig(folder)))
        self._sshd = Sshd(folder / "sshd", self._own.public)
        config = self._sshd.folder / "config"
        config.write_text(f"{config.read_text()}ListenAddress {BRIDGE}:{self._sshd.port}\n")
        stack.enter_context(self._sshd)
        self.keys = {ANN: "gn-ann", "bob": "gn-bob", "_router": NODE_KEY}
        self.params = {"port": PORT, "code": router_code.fingerprint(), "hold": 30, "cors": []}
        self.params |= {"clients": {ANN: {}, "bob": {"concurrent": 2}}, "replicas": []}

    def replica(self, name, ssh_port=None):
        """Starts an engine whose only model has its name."""
        engine = self.rig.add_engine(name, [name])
        login = {"address": f"{sshd.user()}@{BRIDGE}:{ssh_port or self._sshd.port}"}
        login |= {"host_key": self._sshd.host_keys["ed25519"], "is_rented": True}
        return {"node": name, "engine": "e", "models": [name], "login": login, "port": engine.port}

    def step(self, kind):
        tunnel = {"tunnel": {"ports": [PORT], "keys": {ANN: self._anns.public}}}
        params, secrets = {
            "base": (tunnel, {"router_keys": self.keys}),
            "router": (self.params, {"api_keys": self.keys, "tunnel_key": self._own.private}),
        }[kind]
        given = {"name": kind, "kind": kind, "node": "edge", "revision": 1, "params": params}
        return json.loads(json.dumps(given | {"secrets": secrets, "context": self._context}))

    def run(self, kind="router", action="apply"):
        self.said.clear()
        return steps.run(
            self.connection, self.step(kind), action, 30, lambda *said: self.said.append(said)
        )

    @property
    def client(self):
        return pool.client(self.connection)

    def state(self):
        return self.client.step_states()["router"]

    def pid(self):
        return self.host.run("grep -lszx 'gpunode[.]router' /proc/[0-9]*/cmdline | cut -d/ -f3")

    def open_anns_tunnel(self, user):
        address = f"{user}@{self.host.address.partition('@')[2]}"
        pinned = {"host_key": self.connection.host_key, "is_rented": True}
        login = Login(address=address, private_key=self._anns.private, **pinned)
        tunnel = self._stack.enter_context(Tunnel(login, PORT, 0, lambda text: None))
        assert tunnel.wait(30), tunnel.problem
        url, key = f"http://127.0.0.1:{tunnel.local_port}", self.rig.key("ann")
        http = httpx.Client(base_url=url, headers=key, trust_env=False, timeout=60)
        self.http = self._stack.enter_context(http)

    def ask(self, model="one", client="ann"):
        with contextlib.suppress(httpx.TransportError):
            answer = self.http.post(CHAT, json=question(model=model), headers=self.rig.key(client))
            return answer.status_code

    def requests(self):
        return sum(row["requests"] for row in self.http.get("/_router/usage").json())


@pytest.fixture
def start(hosts, downloads, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda kind: Edge(hosts, kind, downloads.add_makers(), tmp_path, stack)


def it_starts_and_answers(edge):
    edge.params["replicas"] = [edge.replica("one")]
    user = edge.run("base")["tunnel_user"]
    edge.run()
    assert not [text for stream, text in edge.said if stream == "warning"]
    edge.open_anns_tunnel(user)
    assert edge.ask() == edge.ask(client="bob") == 200
    assert steps.check(edge.connection, edge.step("router")) == []
    assert "gn-ann" not in edge.host.run(f"cat {edge.table_file}")
    assert not edge.host.succeeds(f"runuser -u nobody cat {edge.table_file}")
    lines = []
    edge.client.logs(["router"], 50, False, lambda event: lines.extend(event["records"]))
    assert "one/e is ready" in [line["text"] for line in lines]


def the_preflight_takes_its_port_for_ours(edge):
    report = examine.examine(edge.login, HostRequirements(ports=[PORT, 22]), OWNER)
    [ports] = [found for found in report.findings if found.check == "ports"]
    assert str(ports).startswith("ports: 22 in use")


def it_is_confined(edge):
    status = edge.host.run(f"cat /proc/{edge.pid()}/status /proc/{edge.pid()}/limits").split("\n")
    assert {"CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"} <= set(status)
    assert edge.host.run(f"stat -c %U /proc/{edge.pid()}/") == "gpunode-router"
    edge.host.run("touch /opt/gpunode/home/seen /tmp/seen /home/admin/seen")
    inside = f"/proc/{edge.pid()}/root"
    assert edge.host.succeeds(f"test -e {inside}/etc/passwd")
    for folder in ("opt/gpunode/home", "tmp", "home/admin"):
        assert not edge.host.succeeds(f"test -e {inside}/{folder}/seen")
    assert not edge.host.succeeds(f"runuser -u gpunode cat {edge.table_file}")


def a_revoked_key_ends_with_the_base_step(edge):
    pid, keys = edge.pid(), edge.keys
    edge.keys = {ANN: "gn-anew", "_router": NODE_KEY}
    edge.run("base")
    assert [edge.ask(client=name) for name in ("bob", "ann", "anew")] == [401, 401, 200]
    assert edge.state()["drift"] == []
    edge.keys = keys  # the `up` failed, and the edit is taken back
    edge.run("base")
    assert [edge.ask(client=name) for name in ("bob", "ann", "anew")] == [200, 200, 401]
    assert steps.check(edge.connection, edge.step("router")) == [] and edge.pid() == pid


def replicas_change_without_a_restart(edge):
    pid, late = edge.pid(), edge.replica("late")
    edge.rig.call(edge.rig.engines[-1].stop())
    edge.params["replicas"] = [edge.replica("two"), late, edge.replica("far", ssh_port=1)]
    edge.run()
    [warning] = [text for stream, text in edge.said if stream == "warning"]
    assert f"SSH of far (port 1 of {BRIDGE}: Connection refused)" in warning
    assert edge.ask("two") == edge.ask("one") == 200 and edge.pid() == pid
    assert [text.split()[6] for text in edge.state()["warnings"]] == ["late/e:", "far/e:"]
    edge.params["replicas"] = edge.params["replicas"][:1]
    edge.run()
    replicas = json.loads(edge.host.run(f"cat {edge.table_file}"))["replicas"]
    assert {r["node"]: r.get("leaving") for r in replicas} == {"two": None, "one": True}


def drift_is_found_and_mended(edge):
    edge.host.run(f"sed -i s/concurrent/tokens_per_day/ {edge.table_file}")
    edge.host.run("systemctl stop gpunode-router")
    assert edge.state()["drift"] == [
        "gpunode-router.service is not running",
        f"{edge.table_file} is missing or was changed",
    ]
    edge.params["replicas"] = [edge.replica("one")]
    edge.run()
    assert edge.state()["drift"] == [] and edge.ask(client="bob") == 200


@contextlib.contextmanager
def other_code(edge, addition):
    """Makes the operator's gpunode one whose router starts with these lines."""
    found, main = router_code._files(), "gpunode/router/__main__.py"
    source = found[main].replace(b"def main() -> None:\n", b"def main():\n    %s\n" % addition)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router_code, "_files", lambda: found | {main: source})
        edge.params["code"] = router_code.fingerprint()
        yield


def new_code_lets_an_answer_finish(edge):
    pid, engine, may_end = edge.pid(), edge.rig.engines[-1], threading.Event()

    async def slowly(request, body):
        response = await streamed(request, sse(chunk("first")))
        await asyncio.to_thread(may_end.wait, 120)
        await response.write(b"".join(sse(chunk("last"), "[DONE]")))
        return response

    engine.answer = slowly
    with edge.http.stream("POST", CHAT, json=question(model="one", stream=True)) as answer:
        with other_code(edge, b"pass"):
            (change := threading.Thread(target=edge.run)).start()
            eventually(lambda: ("note", "starting router") in edge.said)
            change.join(2)  # the signal has arrived by then
            may_end.set()
            change.join()
        assert b'"last"' in answer.read()
    engine.answer = engine.chat
    assert edge.pid() not in (pid, "") and edge.ask() == 200
    assert len(edge.host.run(f"ls {edge.root}/tools/router").split()) == 2


def code_that_does_not_start_is_taken_back(edge):
    code = edge.params["code"]
    with other_code(edge, b"sys.exit('no start')"), pytest.raises(NodeError) as failure:
        edge.run()
    assert "did not start: no start. The previous router is serving again" in str(failure.value)
    assert edge.ask() == 200 and edge.state()["drift"] == []
    edge.params["code"] = code


def it_moves_only_to_a_free_port(edge):
    pid, edge.params["port"] = edge.pid(), 22
    with pytest.raises(NodeError, match="another program has the router's port 22"):
        edge.run()
    assert edge.pid() == pid
    edge.params["port"] = PORT + 1
    edge.run()
    assert f"127.0.0.1:{PORT + 1}" in edge.host.listeners()
    assert f"127.0.0.1:{PORT + 1}" in edge.host.run("cat /home/admin/.ssh/authorized_keys")


def usage_outlasts_all_but_the_node(edge):
    before = edge.requests()
    edge.client.park()
    assert not edge.pid()
    edge.client.resume(["base", "router"])
    eventually(lambda: edge.ask() == 200)
    edge.run(action="remove")
    assert not edge.pid() and not edge.host.succeeds(f"grep -rlI 'PRIVATE KEY-' {edge.root}/[hs]*")
    edge.params["code"] = router_code.fingerprint()
    edge.run()
    assert before and edge.requests() == before + 1
    assert edge.client.release() == []
    assert not edge.host.succeeds(f"test -e {edge.root} || id gpunode-router") and not edge.pid()


def test_under_systemd(start):
    edge = start("systemd")
    it_starts_and_answers(edge)
    it_is_confined(edge)
    the_preflight_takes_its_port_for_ours(edge)
    a_revoked_key_ends_with_the_base_step(edge)
    replicas_change_without_a_restart(edge)
    drift_is_found_and_mended(edge)
    new_code_lets_an_answer_finish(edge)
    code_that_does_not_start_is_taken_back(edge)
    usage_outlasts_all_but_the_node(edge)


def test_in_a_container_that_lacks_ssh(start):
    edge = start("container")
    edge.host.run("dpkg --remove --force-depends openssh-client")
    it_starts_and_answers(edge)
    new_code_lets_an_answer_finish(edge)
    code_that_does_not_start_is_taken_back(edge)
    usage_outlasts_all_but_the_node(edge)


def test_without_root_and_with_an_old_python(start):
    edge = start("user")
    shutil.copytree(assets.conda("python"), edge.host.root / "opt/old", symlinks=True)
    edge.connection = edge.connection.model_copy(update={"python": "/opt/old/bin/python"})
    it_starts_and_answers(edge)
    assert edge.host.run(f"/proc/{edge.pid()}/exe -V").startswith("Python 3.12.")
    it_moves_only_to_a_free_port(edge)
