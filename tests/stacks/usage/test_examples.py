"""A real preview of every stack file that a user may copy: the examples, `init`'s and the docs'."""

import contextlib
import re

from gpunode.common.errors import GpunodeError
from gpunode.plan import models
from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support import gpus, manual, programs, shapes
from tests.support.machines.openstack import Project
from tests.support.plans import plan

# The rig has its own names for these.
ON_THE_RIG = {"cloud": None, "region": None, "zone": "rig-1a", "flavor": "gpu.1x"}
SECRETS = dict.fromkeys(manual.SECRETS, "a-secret")


def renamed(title, group):
    return f"{re.sub(r'[^a-zA-Z0-9]+', '-', title)[-40:].strip('-')}-{group}"


def _harmless(machine, nobody):
    if isinstance(machine, list):
        return [_harmless(entry, nobody) for entry in machine]
    if machine["provider"] == "openstack":
        return {key: value for key, value in (machine | ON_THE_RIG).items() if value}
    return machine | {"ssh_config": str(nobody)} if machine["provider"] == "ssh" else machine


def adapted(title, keys, nobody):
    """Its groups, named after the file, with no host that a preview could reach."""
    for name, group in keys["groups"].items():
        yield renamed(title, name), group | {"machine": _harmless(group["machine"], nobody)}


def stacks(folder):
    """A preview takes seconds, so files share one where they do not clash."""
    (nobody := folder / "ssh_config").write_text(
        "Host *\n  HostName 127.0.0.1\n  ProxyCommand false\n"
    )
    found = []
    for title, keys in manual.stack_files().items():
        manual.provide(keys, folder)
        keys = keys | {"groups": dict(adapted(title, keys, nobody))}
        if home := keys.get("router", {}).get("runs_on"):
            keys["router"] = keys["router"] | {"runs_on": renamed(title, home)}
        for other in found:
            both = keys | {"groups": other["groups"] | keys["groups"]}
            try:
                if both | {"groups": {}} == other | {"groups": {}} and plan(
                    **both, folder=folder, secrets=SECRETS
                ):
                    other.update(both)
                    break
            except GpunodeError:
                continue
        else:
            found.append(keys)
    return found


def publish(queries, downloads):
    """A tiny model under each name."""
    for source in (query.source for query in queries if "hf" in query.source):
        if "file" in source:
            header = shapes.gguf_header("llama", {})
            downloads.add_repository(source["hf"], {f"m-{source['file']}.gguf": header})
        else:
            gpus.add_model(downloads, source["hf"], max_position_embeddings=2**20)


def test_every_stack_file_has_a_preview(stack, downloads, control_plane, tmp_path):
    pairs = (f"--secret=gpunode:secrets.{name}={value}" for name, value in SECRETS.items())
    stack.pulumi("config", "set-all", "--path", *pairs)
    path = stack.folder / f"Pulumi.{stack.name}.yaml"
    empty = path.read_text()
    with contextlib.ExitStack() as running:
        simulators = [running.enter_context(kind()) for kind in (Hyperstack, Lambda, RunPod, Vast)]
        openstack = running.enter_context(Project(control_plane, tmp_path))
        for cloud in (*simulators, openstack):
            stack.environment |= cloud.environment
        stack.environment |= {
            "GPUNODE_TIME_SCALE": str(TIME_SCALE),
            "DOCKER_HOST": "tcp://127.0.0.1:1",
        }
        stack.environment |= programs.OFFLINE  # the docs name mirrors
        for keys in stacks(stack.folder):
            path.write_text(empty)
            planned = plan(**keys, folder=stack.folder, secrets=SECRETS).nodes
            publish(models.queries(planned).values(), downloads)
            changes = stack.configure(**keys).preview().changes
            assert {changes[node.name] for node in planned} == {"create"}
        assert [call for cloud in simulators for call in cloud.changes()] == []
        assert openstack.leftovers() == []
