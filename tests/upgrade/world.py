"""All kinds of machines around one stack, and the words that stand for this run's addresses."""

import contextlib
import json
import re
import sys
from pathlib import Path

import yaml

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support.downloads import Downloads
from tests.support.machines import docker
from tests.support.machines.hosts import BRIDGE
from tests.support.machines.openstack import Project
from tests.support.stacks import NET, Stack

SAVED = Path(__file__).parent / "saved"
NAME = "saved"  # of the project and of the stack: ports, labels and names follow from both


def translated(value, words):
    """With whole words replaced, in keys too."""
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    pattern = rf"(?:(?<![0-9A-Za-z])|(?=\W))({choices})(?:(?![0-9A-Za-z])|(?<=\W))"

    def walk(part, key=None):
        if key == "plaintext":  # a secret, as JSON with Go's escapes
            return json.dumps(walk(json.loads(part)))
        if isinstance(part, dict):
            return {walk(key): walk(inner, key) for key, inner in part.items()}
        if isinstance(part, list):
            return [walk(inner) for inner in part]
        return (
            re.sub(pattern, lambda found: words[found[1]], part) if isinstance(part, str) else part
        )

    return walk(value)


class World(contextlib.ExitStack):
    """Without `boots`, rented machines have no host behind them."""

    def __init__(self, folder, hosts, control_plane, boots):
        super().__init__()
        self._made_of = (folder, hosts, control_plane, hosts if boots else None)

    def __enter__(self):
        folder, self.hosts, control_plane, guests = self._made_of
        with contextlib.ExitStack() as parts:
            enter = parts.enter_context
            self.host = self.hosts.start()
            self.docker = enter(docker.daemon())
            self.downloads = enter(Downloads(BRIDGE))
            self.hyperstack, self.vast = enter(Hyperstack(guests)), enter(Vast(guests))
            self.runpod, self.lambda_cloud = enter(RunPod(guests)), enter(Lambda(guests))
            self.openstack = enter(Project(control_plane, folder, guests))
            environment = {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
            for part in (self.downloads, *self.clouds):
                environment |= part.environment
            self.stack = enter(
                Stack(folder / "project", environment, secrets_provider="passphrase")
            )
            self.push(parts.pop_all())
        project = self.stack.folder / "Pulumi.yaml"
        project.write_text(yaml.safe_dump(yaml.safe_load(project.read_text()) | {"name": NAME}))
        self.stack.name = NAME
        self.stack.pulumi("stack", "init", NAME)
        return self

    @property
    def clouds(self):
        simulated = (self.hyperstack, self.vast, self.runpod, self.lambda_cloud)
        return (*simulated, self.openstack, self.docker)

    @property
    def words(self):
        """What differs from run to run, by the word that a saved state has for it."""
        values = {
            "folder": self.stack.folder.parent,
            "ssh_config": self.hosts.ssh_config,
            "host": self.host.ip,
            "host_inside": self.host.inner_ip,
            "host_key": self.host.run("cut -d' ' -f2 /etc/ssh/ssh_host_ed25519_key.pub"),
            "downloads": self.downloads.url,
            "hyperstack": self.hyperstack.url,
            "vast": self.vast.url,
            "runpod": self.runpod.url,
            "lambda": self.lambda_cloud.url,
            "keystone": self.openstack.entry["auth"]["auth_url"].removesuffix("/v3"),
            "outside": f"127.{NET}.",
            "inside": f"10.{NET}.",
            "environment": sys.prefix,
        }
        return {f"<<{word}>>": str(value) for word, value in values.items()}

    @property
    def node_folders(self):
        """Of the nodes that `destroy` logs in to."""
        return {
            "ssh": self.host.root / "opt/gpunode",
            "local": self.stack.local("local-0") / "node",
        }

    def export(self, *options):
        return json.loads(self.stack.pulumi("stack", "export", *options))

    def load(self, state):
        (path := self.stack.folder / "state.json").write_text(json.dumps(state))
        self.stack.pulumi("stack", "import", "--file", path)
