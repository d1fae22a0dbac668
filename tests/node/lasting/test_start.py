"""A pod's command on containers whose disk a stop really wipes, without Pulumi."""

import contextlib
import shlex
import subprocess

import pytest

from gpunode.clouds.providers.runpod import boot
from gpunode.keys import ssh_keys
from gpunode.remote import bundle
from gpunode.state.rental import Order
from tests.support.machines.pods import Pod
from tests.support.nodes import MACHINES
from tests.support.plans import plan
from tests.support.stacks import eventually

SECRET = "a-clients-api-key"
# What a first `up` leaves, in small: a user, a secret, a service, and a file in the home folder.
_SET_UP = f"""\
import sys; sys.path.insert(0, "/var/tmp/code.zip")
from pathlib import Path
from gpunode.common import files
from gpunode.node.job.context import Job
from gpunode.node.lasting import keeping
from gpunode.node.layout import Layout
from gpunode.node.system import accounts
layout = Layout.choose(True)
keeping.keep_code(Path("/var/tmp/code.zip").read_bytes())
accounts.ensure_with_home(Job(layout, "", {{}}, {{}}, {{}}, {{}}), "gpunode")
files.write_json(layout.state / "key.json", {{"key": "{SECRET}"}})
files.write(layout.services / "start.sh", "env >/tmp/service-ran")
keeping.save(layout)
"""


class Node:
    def __init__(self, mount, keeps_owners=False):
        self._key, self._mount, self._keeps_owners = ssh_keys.generate(), mount, keeps_owners
        rental = plan({"g": {"machine": MACHINES["runpod"]}}).nodes[0].rental
        self._order = Order(**dict(rental), token="token", private_key=self._key.private)
        self.pod = Pod(mount, keeps_owners=keeps_owners)

    def start(self, pod_id="first"):
        self.pod.stop()
        sent = boot.fields(self._order, 1, "http://127.0.0.1:1/v2", "http://127.0.0.1:1/graphql")
        env = sent["env"] | {"RUNPOD_POD_ID": pod_id, "RUNPOD_API_KEY": f"key-of-{pod_id}"}
        self.seal = sent["env"]["GPUNODE_SEAL"]
        self.pod.start([*sent["entrypoint"], *sent["cmd"]], env)
        eventually(lambda: "0.0.0.0:22" in self.pod.listeners(), 60)
        return self.pod

    def set_up(self):
        (self.pod.root / "var/tmp/code.zip").write_bytes(bundle.archive())
        self.pod.run(f"python3 -c {shlex.quote(_SET_UP)}")

    def shown_key(self):
        command = ["ssh-keyscan", "-t", "ed25519", "-p", str(self.pod.port), self.pod.ip]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[
            -1
        ]


@pytest.fixture
def nodes(hosts, tmp_path):
    """Makes nodes that all have one volume."""
    with contextlib.ExitStack() as stops:

        def make(**options):
            node = Node(tmp_path / "volume", **options)
            stops.callback(node.pod.stop, is_orderly=False)
            stops.callback(lambda: print(node.pod.log()))
            return node

        yield make


def as_the_engine(script):
    return f"setpriv --reuid=gpunode --regid=gpunode --clear-groups sh -ec {shlex.quote(script)}"


@pytest.mark.parametrize("keeps_owners", [False, True])
def test_a_node_outlasts_a_stop_and_does_not_come_to_life_on_another_pod(nodes, keeps_owners):
    pod = (node := nodes(keeps_owners=keeps_owners)).start()
    node.set_up()
    assert pod.succeeds("touch /workspace/a; chown 1 /workspace/a") == keeps_owners
    key, user = node.shown_key(), pod.run("id gpunode")
    pod.run(f"echo {SECRET} >~/written-just-now; touch /etc/wiped")

    node.start()
    assert (node.shown_key(), pod.run("id gpunode")) == (key, user)
    assert not pod.succeeds("test -e /etc/wiped")
    assert SECRET in pod.run("cat ~/written-just-now")
    assert SECRET in pod.run("cat /opt/gpunode/state/key.json")
    assert pod.run("stat -c %U:%a /opt/gpunode/home") == "gpunode:700"
    eventually(lambda: pod.succeeds("grep PATH /tmp/service-ran"))
    secrets = f"-e {SECRET} -e {node.seal} -e key-of-first"
    places = "/workspace /opt /root/ /var/lib/gpunode-start /tmp /proc/[0-9]*/environ"
    assert pod.succeeds(f"grep -rqs {secrets} {places}")
    assert not pod.succeeds(as_the_engine(f"grep -rqs {secrets} {places}"))
    assert pod.listeners() == {"0.0.0.0:22", "[::]:22"}

    node.start("second")  # the node's next machine, which `up` gives our code
    assert not pod.succeeds("test -e /opt/gpunode || test -e /tmp/service-ran || id gpunode")
    node.set_up()
    assert SECRET in pod.run("cat ~/written-just-now")
    assert pod.run("cat /root/.gpunode-instance-key") == "key-of-second"
    ours = pod.run("cat ~/.ssh/authorized_keys")
    pod.stop()

    pod = (stranger := nodes(keeps_owners=keeps_owners)).start("second")
    stranger.set_up()
    assert stranger.shown_key() != key and ours not in pod.run("cat ~/.ssh/authorized_keys")
    assert not pod.succeeds("test -e ~/written-just-now || test -e /tmp/service-ran")


@pytest.mark.parametrize("changed", ["code", "system/" + "[0-9a-f]" * 64])
def test_what_was_changed_on_the_volume_is_not_run(nodes, changed):
    pod = (node := nodes()).start()
    node.set_up()
    pod.stop()
    path = next(pod.mount.glob(f".gpunode/*/machine-first/{changed}"))
    with path.open("ab") as file:
        file.write(b"more")
    node.start()
    assert not pod.succeeds("test -e /opt/gpunode || test -e /tmp/service-ran")
    assert pod.succeeds("pgrep -fx 'sleep 900'")  # after which it stops itself
