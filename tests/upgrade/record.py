"""Brings up a node of every kind, and saves it all for test_upgrade.py. scripts/record runs it."""

import json
import os
import re
import socket

import pytest

from tests.support.downloads import Downloads
from tests.support.machines import debian, docker
from tests.support.nodes import MACHINES
from tests.support.stacks import REPOSITORY
from tests.upgrade import clouds, openstack
from tests.upgrade.world import SAVED, World, translated

ENGINES = {"ollama": {"model": {"hf": "test/smol"}, "device": "cpu", "context": 512}}
NOTE = {"run": "touch ~/note", "check": "test -f ~/note", "remove": "touch ~/removed"}
VOLUME = {"size_gb": 1, "keep": False}
OF_THIS_MACHINE = rf"\S*(?:{re.escape(str(REPOSITORY))}|/tmp/|/\.pyenv|://(?!\d|<<))\S*"


def keys(world):
    groups = {
        "local": {"machine": "local", "engines": ENGINES},
        "ssh": {"machine": world.hosts.machine(own=world.host), "engines": ENGINES},
        "docker": {"machine": {"provider": "docker", "image": docker.IMAGE}},
        "hyperstack": {"machine": MACHINES["hyperstack"], "volume": VOLUME, "engines": ENGINES},
        "vast": {"machine": MACHINES["vast"], "engines": ENGINES},
        "openstack": {"machine": {"provider": "openstack", "flavor": "small"}, "volume": VOLUME},
    }
    watched = {"limits": {"idle": "5h", "max_uptime": "9h", "enforced_by": "watch"}}
    agent = {"binary": {"path": "/bin/sleep"}, "command": "infinity"}
    groups["ssh"] |= {"access": {"mode": "https", "mutual_tls": True}, "metrics": True}
    groups["ssh"] |= {"agents": {"idle": agent}, "limits": {"max_uptime": "9h"}}
    groups["hyperstack"] |= {"access": "wireguard", **watched}
    groups["vast"] |= watched
    groups["openstack"] |= watched
    groups["parked"] = {"machine": MACHINES["vast"], "engines": ENGINES, "state": "parked"}
    groups["runpod"] = {"machine": MACHINES["runpod"], "engines": ENGINES, **watched}
    destroyed = {"limits": watched["limits"] | {"then": "destroy"}}
    groups["lambda"] = {"machine": MACHINES["lambda"], "volume": VOLUME, **destroyed}
    # Its first entry is too dear, so the saved state has a Choice of the second.
    groups["any"] = {"machine": [MACHINES["runpod"] | {"max_usd_per_hour": 0.01}, MACHINES["vast"]]}
    groups["pool"] = {"machine": MACHINES["vast"], "engines": ENGINES, "scale": {"min": 1}}
    groups["pool"] |= {"limits": {"hours_per_day": 20, "usd_per_month": 500}}
    shared = {"steps": {"note": NOTE}, "timeouts": {"boot": "10h", "ssh": "1h"}}
    return {
        "groups": {name: group | shared for name, group in groups.items()},
        "allow_from": [world.openstack.operator],
        "clients": {"default": {}, "ci": {}, "ann@example.com": {"tokens_per_day": 1000}},
        "router": {"runs_on": "local"},
    }


def records(folder):
    """Without its programs and logs, a node is as after someone has deleted those."""
    paths = [folder / "state/owner.json", folder / "state/handover.json"]
    paths += sorted(folder.glob("state/steps/*/record.json"))
    return {path.relative_to(folder).as_posix(): json.loads(path.read_text()) for path in paths}


@pytest.mark.timeout(1800)
def test_record(tmp_path, hosts, control_plane):
    target = SAVED / f"{os.environ['GPUNODE_RECORD_AS']}.json"
    assert not target.exists(), f"{target} exists, and later code must go on reading it"
    with (
        World(tmp_path, hosts, control_plane, boots=True) as world,
        Downloads(docker.GATEWAY) as index,
    ):
        debian.add_exporter(world.downloads.add_makers())
        world.docker.add_image(index.add_index())
        world.stack.configure(**keys(world)).up("--parallel", "32")
        state = world.export("--show-secrets")
        for resource in state["deployment"]["resources"]:
            for key in ("sourcePosition", "stackTrace"):
                resource.pop(key, None)
        # A published port of this run may be another program's in the next.
        text = re.sub(r"(@127\.0\.0\.1):\d+", r"\1:1", json.dumps(state))
        text = text.replace(f'"hostname": "{socket.gethostname()}"', '"hostname": "<<hostname>>"')
        saved = {
            "keys": keys(world),
            "records": {node: records(folder) for node, folder in world.node_folders.items()},
            "clouds": clouds.save(world),
            "openstack": openstack.save(world.openstack),
            "state": json.loads(text),
        }
        saved = translated(saved, {value: word for word, value in world.words.items()})
        assert not re.findall(OF_THIS_MACHINE, json.dumps(saved))
        world.stack.destroy()
        world.load(saved["state"])  # so that Pulumi encrypts the secrets again
        saved["state"] = world.export()
        world.load({**state, "deployment": {**state["deployment"], "resources": []}})
    # A line for each resource keeps the file short.
    target.write_text(json.dumps(saved).replace('{"urn": ', '\n{"urn": ') + "\n")
