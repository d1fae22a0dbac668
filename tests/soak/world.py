"""The stack, the clouds and the hosts that the moves are made on."""

import collections
import contextlib
import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from tests.simulators.hyperstack import Hyperstack
from tests.simulators.server import TIME_SCALE, Dropped
from tests.simulators.vast import Vast
from tests.soak import stack_file
from tests.support import assets, gpus
from tests.support.downloads import Downloads
from tests.support.machines.hosts import BRIDGE, Host, Hosts
from tests.support.stacks import Stack, eventually

UPLOAD_TEXT = "the operator's notes\n"
_UP = ("pulumi", "--non-interactive", "up", "--yes", "--skip-preview")
_IRREPLACEABLE = ("Claim", "Identity", "Volume", "Sshd")
_LONGEST_COMMAND = 900
BYSTANDER = "SOAK_BYSTANDER=1"  # in the environment of a process that a killed `pulumi` leaves be


@dataclass
class Machine:
    provider: str
    label: str
    host: Host | None  # while it runs
    disk: Path | None  # what it has written, also while it is off
    is_parked: bool
    volume: int | None = None

    @property
    def home(self):
        homes = {"vast": "root", "hyperstack": "home/ubuntu", "ssh": "home/admin"}
        return self.disk / homes[self.provider]


@dataclass
class Result:
    outcome: str  # what was to be expected, now that the move's resource is known
    resource: dict | None = None
    status: int = 0
    text: str = ""
    was_killed: bool = False
    lost_a_reply: bool = False
    touched: tuple = ()  # the calls that changed something, and the resources that did

    @property
    def ending(self):
        ending = "killed" if self.was_killed else "failed" if self.status else "done"
        return ending + " after a lost reply" * self.lost_a_reply


class _EquippedHosts(Hosts):
    def start(self, kind="systemd", root_disk=""):
        host = super().start(kind, root_disk)
        # A woken machine has them already, and an engine that is written again would be drift.
        return host if (host.root / "usr/local/bin/vllm").exists() else gpus.configure(host, gpus=1)


def _is_a_change(request):
    is_parking = request.path.endswith(("/hibernate", "/hibernate-restore"))
    return is_parking or (request.method != "GET" and "bundles" not in request.path)


def _disk_of(machine):
    return machine["_guest"]._disk / "upper" if "_guest" in machine else None


def _is_a_bystander(pid):
    with contextlib.suppress(OSError):
        return BYSTANDER.encode() in Path(f"/proc/{pid}/environ").read_bytes()
    return False


def _is_ours(pid):
    """Whether it has loaded gpunode, whose program and provider both import pydantic."""
    with contextlib.suppress(OSError):
        return "pydantic_core" in Path(f"/proc/{pid}/maps").read_text()
    return False


def _sort_of(resource):
    if resource["kind"] == "Step":
        return resource["name"].partition("/")[2].partition(".")[0]
    return resource["kind"] if resource.get("custom") else "component"


class World(contextlib.ExitStack):
    def set_up(self, folder, file):
        (folder / "keys").mkdir()
        self._hosts = self.enter_context(_EquippedHosts(folder / "keys"))
        self._downloads = self.enter_context(Downloads(BRIDGE))
        self.hyperstack = self.enter_context(Hyperstack(self._hosts))
        self.vast = self.enter_context(Vast(self._hosts))
        self.clouds = (self.hyperstack, self.vast)
        environment = self._downloads.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        environment |= self.hyperstack.environment | self.vast.environment
        self.stack = self.enter_context(Stack(folder / "project", environment, file.stack))
        (self.stack.folder / stack_file.UPLOADED).write_text(UPLOAD_TEXT)
        names = [name for name, group in file.nodes.values() if not group.is_rented]
        self.owned = {name: self._hosts.start() for name in names}
        self._picked, self.printed = collections.Counter(), ""
        self._stock()

    def _stock(self):
        self._tools = {
            name: self._downloads.add_file(f"{name}.tar.gz", assets.single_program_release(name))
            for name in ("caddy", "uv")
        }
        for name in (*stack_file.GOOD_MODELS, stack_file.WITHOUT_WEIGHTS):
            gpus.add_model(self._downloads, name, repository=name)
        gpus.add_model(self._downloads, stack_file.FATAL, fatal="it does not start")
        del self._downloads.files[f"/cdn/{stack_file.WITHOUT_WEIGHTS}/model.safetensors"]
        for _ in range(5):
            self.vast.add_offer(0.6, gpu_name=stack_file.VAST_GPUS[1])
        self.vast.add_offer(9, gpu_name=stack_file.DEAR_GPU)

    def machines(self):
        """By the `machine_id` of the outputs, or as `ssh:NAME` for an owned host."""
        found = {}
        for vm in self.hyperstack.machines():
            volumes = [
                volume["id"]
                for volume in list(self.hyperstack.volumes.values())
                if any(a["instance_id"] == vm["id"] for a in volume["attachments"])
            ]
            is_parked = vm["status"] in ("HIBERNATING", "HIBERNATED")
            found[f"hyperstack:{vm['id']}"] = Machine(
                "hyperstack", vm["name"], vm["_host"], _disk_of(vm), is_parked, *volumes
            )
        for one in self.vast.machines():
            is_parked = one["cur_state"] == "stopped"
            found[f"vast:{one['id']}"] = Machine(
                "vast", one["label"], one["_host"], _disk_of(one), is_parked
            )
        for name, host in self.owned.items():
            is_parked = (host.root / "opt/gpunode/state/parked.json").exists()
            found[f"ssh:{name}"] = Machine("ssh", "", host, host.root, is_parked)
        return found

    def write(self, file):
        if file.stack != self.stack.name:
            self.stack.pulumi("stack", "rename", file.stack)
            self.stack.name = file.stack
        owned = self.owned and self._hosts.machine(**self.owned)
        groups = {group.name: group.written(owned) for group in file.groups}
        router = {"router": {}} if file.has_pool else {}
        self.stack.configure(groups, clients=file.clients, tools=self._tools, **router)

    def _choose(self, option, number, but=""):
        """A resource of a sort that this option has met least."""
        resources = [r for r in self.stack.checkpoint().resources if r["kind"] != but]
        least = min(self._picked[option, _sort_of(r)] for r in resources)
        fresh = [r for r in resources if self._picked[option, _sort_of(r)] == least]
        chosen = sorted(fresh, key=lambda resource: resource["urn"])[number % len(fresh)]
        self._picked[option, _sort_of(chosen)] += 1
        return chosen

    def _options(self, move, result):
        if move.target is not None:
            result.resource = self._choose("--target", move.target)
            return [
                "--target",
                result.resource["urn"],
                *["--target-dependents"] * (move.target % 2),
            ]
        if move.replace is not None:
            result.resource = self._choose("--replace", move.replace, but="Machine")
            if result.resource["kind"] in _IRREPLACEABLE:
                # After a killed rename the URN is a former one, which `--replace` passes over.
                node, has_node, _ = result.resource["name"].partition("/")
                nodes = {name for name, _ in move.file.nodes.values()}
                result.outcome = "any" if has_node and node not in nodes else "fails"
            elif result.resource["type"].startswith("pulumi:providers:"):
                result.outcome = "any"  # it stands for all resources, the irreplaceable ones too
            return ["--replace", result.resource["urn"]]
        if move.node:
            resources = self.stack.checkpoint().resources
            [urn] = {r["urn"] for r in resources if r["name"] == f"{move.node}/machine"}
            return ["--replace", urn]
        return []

    def make(self, move):
        self.write(move.file)
        result, calls, events = Result(move.outcome), [], self.stack.folder / "events.jsonl"
        events.write_text("")

        def note(request):
            if _is_a_change(request):
                calls.append(f"{request.method} {request.path}")
                if len(calls) == move.lost_reply:
                    result.lost_a_reply = True
                    raise Dropped

        def is_time_to_kill():
            return move.kill_at and len(calls) + len(_work_in(events)) >= move.kill_at

        for cloud in self.clouds:
            cloud.after_call = note
        if move.outcome == "refused":
            preview = self.stack.preview(ok=False).text
            assert move.refusal in preview, preview
        if move.command == "up":
            command = (*_UP, "--event-log", events, *self._options(move, result))
        else:
            command = ("gpunode", move.command, "--yes", *filter(None, [move.node]))
        self._run(command, is_time_to_kill, result)
        for cloud in self.clouds:
            cloud.after_call = lambda request: None
        result.touched = (*calls, *_work_in(events))
        return result

    def story(self):
        """What helps to understand a failure."""
        return f"The last command printed:\n{self.printed}"

    def _run(self, command, is_time_to_kill, result):
        deadline = time.monotonic() + _LONGEST_COMMAND
        with self.stack.running(*command) as (process, log):
            while process.poll() is None:
                assert time.monotonic() < deadline, f"it does not end:\n{log.read_text()}"
                if is_time_to_kill():
                    process.kill()
                    process.wait()
                time.sleep(0.03)
        result.status, result.text = process.returncode, log.read_text()
        self.printed = result.text
        result.was_killed = process.returncode == -signal.SIGKILL
        if result.was_killed:
            self._recover()

    def _recover(self):
        def left():
            return {p: c for p, c in self.stack.processes().items() if not _is_a_bystander(p)}

        def lingering():
            # Pulumi's language host, and a provider that it has never called, outlive it idly.
            return [command for pid, command in left().items() if _is_ours(pid)]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not lingering())
        assert not lingering(), f"these outlive the killed pulumi: {lingering()}"
        for pid in left():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.stack.cancel(ok=None)


def _work_in(events):
    """The beginning and end of each change of a resource, in an event log that may be growing."""
    found = []
    for line in events.read_text().split("\n")[:-1]:
        if '"op":"same"' in line or '"op":"refresh"' in line:
            continue
        event = json.loads(line)
        step = (event.get("resourcePreEvent") or event.get("resOutputsEvent") or {}).get("metadata")
        if step and step["type"].startswith("pulumi-python"):
            found.append(f"{step['op']} {step['urn'].rpartition('::')[2]}")
    return found
