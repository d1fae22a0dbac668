"""Saves what a stack has on the simulators and in Docker, and puts it back."""

import json
import tarfile

from tests.support.machines.docker import IMAGE

_TABLES = {
    "hyperstack": ("vms", "volumes", "keypairs", "environments"),
    "vast": ("instances",),
    "runpod": ("volumes", "pods"),
    "lambda_cloud": ("volumes", "keys", "rulesets", "vms"),
}
# A machine that is put back has no host, so nothing answers at its ports.
_LIVE = {"_host": None, "_planted": None, "_ports": {}, "_due": None, "_address_due": 0}
_CLOSED = {"ports": {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": "1"}]}, "ssh_port": 1}
_CLOSED |= {
    "_address": ["127.0.0.1", 1],
    "_old_address": None,
    "_folder": None,
    "jupyter_url": None,
}
# These are readings of the recording machine's clock, which counts from its boot.
_MOMENTS = ("_listed_from", "_since")


def _at_rest(entry):
    changes = {key: value for key, value in (_LIVE | _CLOSED).items() if entry.get(key)}
    kept = {key: value for key, value in (entry | changes).items() if key != "_guest"}
    if "_parts" in kept:
        kept["_parts"] = [part["id"] for part in kept["_parts"]]
    return {key: sorted(value) if isinstance(value, set) else value for key, value in kept.items()}


def save(world):
    saved = {
        cloud: {
            table: [[k, _at_rest(v)] for k, v in getattr(getattr(world, cloud), table).items()]
            for table in tables
        }
        for cloud, tables in _TABLES.items()
    }
    found = json.loads(world.docker.run("inspect", *world.docker.machines()))
    saved["docker"] = [
        {"id": c["Id"][:12], "name": c["Name"][1:], "labels": c["Config"]["Labels"]} for c in found
    ]
    return saved


def restore(world, saved):
    """Returns the new id for each old one."""
    for cloud in _TABLES:
        known = {}
        for table, entries in saved.get(cloud, {}).items():
            for key, entry in entries:
                entry |= {name: set() for name in ("_faults", "_start") if name in entry}
                entry |= {name: 0 for name in _MOMENTS if name in entry}
                if "_parts" in entry:
                    entry["_parts"] = [known[part] for part in entry["_parts"]]
                known[key] = getattr(getattr(world, cloud), table)[key] = entry
    empty = world.stack.folder / "empty.tar"
    tarfile.open(empty, "w").close()
    world.docker.run("import", empty, IMAGE)
    ids = {}
    for old in saved["docker"]:
        labels = (f"--label={key}={value}" for key, value in old["labels"].items())
        ids[old["id"]] = world.docker.run("create", "--name", old["name"], *labels, IMAGE, "-")[:12]
    return ids
