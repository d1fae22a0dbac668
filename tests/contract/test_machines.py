"""What holds for every kind of machine. scripts/contract runs it on a real cloud."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest

from gpunode.clouds.lifecycle.power import Power, handle_of
from gpunode.remote import pool
from gpunode.remote.ssh.link import Link
from gpunode.spec.addresses import in_url
from gpunode.spec.providers import registry
from gpunode.spec.stack import API_KEYS
from gpunode.state import properties
from gpunode.state.login import Login
from gpunode.state.resources.machine import rental_of
from tests.simulators.hyperstack import Hyperstack
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import L40S, RTX_4090, RunPod
from tests.simulators.server import ALWAYS, TIME_SCALE
from tests.simulators.toy import Toy
from tests.simulators.vast import Vast
from tests.support import assets, vault
from tests.support.downloads import Downloads
from tests.support.machines import docker
from tests.support.machines.hosts import BRIDGE
from tests.support.machines.openstack import Project
from tests.support.nodes import MACHINES
from tests.support.stacks import REDIRECTED, Stack, answer

REAL = json.loads(os.environ.get("GPUNODE_CONTRACT_MACHINE", "null"))
KINDS = ["real"] if REAL else [*registry.provider_names(), "toy"]
PATIENT = {"boot": "10h", "ssh": "1h"}  # the simulators' clocks run fast, and their hosts do not


@dataclass
class Kind:
    group: object  # from a number of nodes to the group's keys
    environment: dict = field(default_factory=dict)
    engine: dict = field(default_factory=lambda: {"model": {"hf": "test/smol"}, "device": "cpu"})
    keys: dict = field(default_factory=dict)
    cloud: object = None
    move_market: object = lambda: None


def counted(machine, **more):
    return lambda count: {"machine": machine, "count": count, **more}


def real():
    cap = float(os.environ["GPUNODE_CONTRACT_USD_PER_HOUR"])
    passed = (*(key.variable for key in API_KEYS), "XDG_CONFIG_HOME")
    passed += tuple(name for name in os.environ if name.startswith("OS_"))
    environment = {name: os.environ.get(name, "") for name in (*passed, *REDIRECTED)}
    engine = {"model": {"hf": assets.CHAT_REPOSITORY}}
    engine |= json.loads(os.environ.get("GPUNODE_CONTRACT_ENGINE", "{}"))
    return Kind(counted(REAL), environment, engine, {"max_usd_per_hour": cap})


def hyperstack_moves(cloud):
    cloud.prices["L40"] += 0.25
    cloud.sold_out.add("n3-H100x1")


def lambda_moves(cloud):
    cloud.prices["gpu_1x_a10"] += 25
    cloud.sold_out.add("gpu_1x_h100_pcie")


def runpod_moves(cloud):
    cloud.prices[RTX_4090] += 0.25
    cloud.sold_out |= {L40S, "EU-RO-1"}


# Each public cloud's simulator, how its market moves, and how often it shows which faults.
SIMULATORS = {
    "hyperstack": (Hyperstack, hyperstack_moves, {}),
    "lambda": (Lambda, lambda_moves, {}),
    "runpod": (RunPod, runpod_moves, {"no_stock": 1, "short_pages": ALWAYS}),
    "vast": (
        Vast,
        lambda cloud: cloud.add_offer(0.05),
        {"no_way_out": 1, "keys_of_the_hosts_user": ALWAYS},
    ),
}


def simulated(name, request, resources):
    hosts = None if name == "local" else request.getfixturevalue("hosts")
    address = {"local": "127.0.0.1", "docker": docker.GATEWAY}.get(name, BRIDGE)
    downloads = resources.enter_context(Downloads(address)).add_makers()
    environment = downloads.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
    if name == "local":
        return Kind(counted("local"), environment)
    if name == "ssh":
        three = [(f"chat-{number}", hosts.start()) for number in range(3)]
        return Kind(lambda count: {"machine": hosts.machine(**dict(three[:count]))}, environment)
    if name == "docker":
        cloud = resources.enter_context(docker.daemon())
        cloud.add_image(downloads.add_index())
        group = counted({"provider": "docker", "image": docker.IMAGE}, timeouts=PATIENT)
        return Kind(group, environment | cloud.environment, cloud=cloud)
    if name == "openstack":
        places = map(request.getfixturevalue, ("control_plane", "tmp_path"))
        cloud = resources.enter_context(Project(*places, hosts))
        group = counted({"provider": "openstack", "flavor": "small", "usd_per_hour": 0.1})
        keys = {"allow_from": cloud.operator}
        return Kind(group, downloads.environment | cloud.environment, keys=keys, cloud=cloud)
    if name == "toy":
        cloud = resources.enter_context(Toy(hosts))
        return Kind(counted("toy", timeouts=PATIENT), environment | cloud.environment, cloud=cloud)
    simulator, moves, faults = SIMULATORS[name]
    cloud = resources.enter_context(simulator(hosts))
    for fault, times in faults.items():
        cloud.switch_on(fault, times)
    group = counted(MACHINES[name], timeouts=PATIENT)
    return Kind(
        group, environment | cloud.environment, cloud=cloud, move_market=lambda: moves(cloud)
    )


@pytest.fixture(params=KINDS)
def kind(request):
    with contextlib.ExitStack() as resources:
        yield real() if REAL else simulated(request.param, request, resources)


@pytest.fixture
def stack(kind, tmp_path):
    # The state of real machines must stay readable after this process has ended.
    secrets_provider = "passphrase" if REAL else vault.PROVIDER
    stack = Stack(tmp_path / "project", kind.environment, secrets_provider=secrets_provider)
    yield stack
    if REAL:  # if this fails, the folder stays, with the state in it
        print(stack.destroy().text)
    stack.__exit__()


def it_parks_and_starts_without_pulumi(stack, kind):
    quiet = SimpleNamespace(progress=lambda text: None, note=print, warn=print)
    machine = next(map(properties.unpack, stack.checkpoint().of_kind("Machine")), None)
    # The toy cloud, which cannot park, is known only to the stack's own processes.
    can_park = {name for name, spec in registry.specs().items() if spec.CAN_PARK}
    if not machine or machine["provider"] not in can_park:
        return
    with mock.patch.dict(os.environ, kind.environment):
        power = Power(handle_of(machine), lambda name: None)
        assert power.look().state == "running"
        power.park(quiet)
        assert power.look().state == "parked"
        host, port = power.start(quiet).place
    address = f"{machine['address'].partition('@')[0]}@{in_url(host)}:{port}"
    keys = {key: machine[key] for key in ("host_key", "private_key")}
    login = Login(
        address=address, jump=rental_of(machine).machine.jump_hosts, is_rented=True, **keys
    )
    with contextlib.closing(pool.retry_ssh(lambda: Link(login), login, 600, print)) as link:
        assert link.run("sh", "test -s ~/note").status == 0


def the_audit_and_the_cost_know_all_that_bills(stack, outputs):
    items = json.loads(stack.gpunode("audit", "--json"))
    assert all(item["stack"] for item in items)
    assert sum(item["usd_per_hour"] for item in items) == pytest.approx(
        outputs.usd_per_hour, abs=1e-4
    )
    rows = json.loads(stack.gpunode("cost", "--json", "--since", "1d"))["nodes"]
    assert [row["node"] for row in rows if row["usd"] > 0] == ["chat-0", "chat-1", "chat-2"]


@pytest.mark.timeout(4 * 3600 if REAL else 900)
def test_a_groups_life(kind, stack):
    def scale(count):
        engines = {"ollama": {"context": 512, **kind.engine}}
        steps = {"note": {"run": "hostname >~/note", "check": "test -s ~/note"}}
        group = {**kind.group(count), "engines": engines, "steps": steps}
        changes = stack.configure({"chat": group}, **kind.keys).up("--parallel", "32").changes
        if kind.cloud:
            assert len(kind.cloud.machines()) == count
        return {name.split("/")[0] for name in changes if name.startswith("chat-")}

    assert scale(1) == {"chat-0"}
    if isinstance(kind.cloud, Vast):  # the first host reached no source
        assert kind.cloud.created == 2
    first = stack.outputs().nodes["chat-0"]
    assert stack.gpunode("ssh", "chat-0", "cat ~/note").strip() == first.hostname

    kind.move_market()
    assert stack.preview("--expect-no-changes").changes == stack.up().changes == {}

    assert scale(3) == {"chat-1", "chat-2"}
    assert scale(2) == {"chat-2"}
    outputs = stack.outputs()
    assert outputs.nodes["chat-0"] == first
    assert outputs.usd_per_hour == pytest.approx(
        sum(n.usd_per_hour for n in outputs.nodes.values())
    )
    endpoint = outputs.endpoint()
    assert list(endpoint.urls) == ["chat-0", "chat-1"]
    with stack.tunnel():
        for url in endpoint.urls.values():
            assert "Paris" in answer(url, outputs.api_key(), endpoint.models[0])

    if isinstance(kind.cloud, RunPod):  # there a node has a volume that no resource stands for
        assert len(kind.cloud.volumes) == 2
        the_audit_and_the_cost_know_all_that_bills(stack, outputs)

    it_parks_and_starts_without_pulumi(stack, kind)

    stack.destroy()
    assert stack.resources() == set()
    if kind.cloud:
        assert kind.cloud.leftovers() == []
    if REAL:
        billing = {item["id"] for item in json.loads(stack.gpunode("audit", "--json"))}
        assert not billing & {node.machine_id for node in outputs.nodes.values()}
