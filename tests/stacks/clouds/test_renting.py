"""Rented machines through the real engine. The clouds are simulators, and their machines hosts."""

import json
import re
import shlex
import threading
import time

import pytest

from gpunode.clouds import containers
from gpunode.clouds.providers.docker.cloud import _ENTRY_POINT
from gpunode.keys.ssh_keys import generate
from gpunode.remote import pool
from gpunode.state.login import Login
from tests.simulators.lambda_cloud import Lambda
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.support import gpus
from tests.support.machines import docker
from tests.support.nodes import MACHINES
from tests.support.stacks import NOWHERE, Stack, answers_again, eventually

STEPS = {"note": "echo made >>~/note"}
DISPOSABLE = {"disposable": True}


@pytest.fixture
def clouds(hyperstack, vast):
    return {"hyperstack": hyperstack, "vast": vast}


def group(provider, machine=None, **keys):
    written = MACHINES[provider] | (machine or {})
    return {"machine": written, "timeouts": {"boot": "10h", "ssh": "20m"}, "steps": STEPS, **keys}


def note(stack):
    return stack.gpunode("ssh", "chat-0", "cat ~/note").split()


@pytest.fixture
def cloud(request, provider, stack, hosts):
    if not (kind := {"lambda": Lambda, "runpod": RunPod}.get(provider)):
        yield request.getfixturevalue(provider)
        return
    with kind(hosts) as simulator:
        stack.environment |= simulator.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        yield simulator


@pytest.mark.parametrize(
    "provider",
    [
        "hyperstack",
        "vast",
        *(pytest.param(p, marks=pytest.mark.soak) for p in ("lambda", "runpod")),
    ],
)
def test_a_killed_up_is_adopted_or_swept(stack, cloud, provider):
    stack.configure({"chat": group(provider)})

    def killed_up(moment):
        """The call at that moment takes effect, and `pulumi` is killed before its reply."""
        reached, killed, before = threading.Event(), threading.Event(), cloud.created

        def hold(request):
            is_create = request.method != "GET"
            if cloud.created > before and is_create == (moment == "create"):
                reached.set()
                killed.wait()

        cloud.after_call = hold
        with stack.running("pulumi", "up", "--yes", "--skip-preview") as (process, log):
            eventually(lambda: reached.is_set() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            process.kill()
        cloud.after_call = lambda request: None
        eventually(lambda: not any("pulumi.dynamic" in c for c in stack.processes().values()))
        killed.set()
        stack.cancel()
        assert len(cloud.machines()) == 1

    for moment in ("create", "wait"):
        killed_up(moment)
        assert "may bill" in stack.status()["chat-0"]["failure"]
        stack.destroy()
        assert cloud.leftovers() == []

        killed_up(moment)
        before = cloud.created
        assert "adopting the machine" in stack.up().text
        assert (len(cloud.machines()), cloud.created) == (1, before)
        stack.destroy()
        assert cloud.leftovers() == []


def ssh_sources(vm):
    rules = (rule for rule in vm["security_rules"] if rule["port_range_min"] == 22)
    return {rule["remote_ip_prefix"] for rule in rules if rule["direction"] == "ingress"}


def answers_through_the_router(stack):
    outputs = stack.outputs()
    with stack.running("gpunode", "router"):
        answers_again(outputs.url, outputs.api_key("ann@example.com"), "smol")


def a_router_on_rented_machines_is_let_in(stack, clouds, chat):
    """Its only client has limits, so the serving node admits nobody but the router."""
    cloud, clients = clouds["hyperstack"], {"ann@example.com": {"concurrent": 2}}
    [vm] = cloud.machines()
    operator, engine = ssh_sources(vm), vm["_host"].run("pgrep -fo 'ollama serve'")
    groups = {"chat": chat, "edge": group("hyperstack")}
    added = stack.configure(groups, router="edge", clients=clients).up()
    assert "chat-0/machine" not in added.changes
    assert (again := stack.preview()).changes == {}, again.text
    [edge] = (other for other in cloud.machines() if other is not vm)
    admitted = operator | {f"{edge['fixed_ip']}/32"}
    assert (ssh_sources(vm), ssh_sources(edge)) == (admitted, operator)
    assert vm["_host"].run("pgrep -fo 'ollama serve'") == engine
    answers_through_the_router(stack)
    assert not vm["_host"].succeeds(f"grep -rqsF {stack.outputs().api_key(*clients)} /opt/gpunode")

    vm["status"] = "SHUTOFF"  # a machine sets its rules anew when it is started
    assert stack.up().changes["chat-0/machine"] == "update"
    assert ssh_sources(vm) == admitted

    moved = stack.configure(groups | {"edge": group("vast", DISPOSABLE)}).up()
    assert "the public address of edge-0 is not known" in moved.text
    assert ssh_sources(vm) == operator
    answers_through_the_router(stack)  # the simulator opens a port to all, or to nobody

    stack.configure({"chat": chat}, router=False, clients=["default"]).up()
    assert stack.outputs().url is None and clouds["vast"].leftovers() == []
    assert "_router" not in vm["_host"].run("cat ~gpunode-tunnel/.ssh/authorized_keys")


def test_a_volume_outlives_its_machines_and_spares_the_download(stack, clouds, downloads):
    cloud, engines = (
        clouds["hyperstack"],
        {"ollama": {"model": {"hf": "test/smol"}, "device": "cpu"}},
    )
    downloads.add_makers()
    cloud.switch_on("apt_locked", 1)
    keys = {"volume": {"size_gb": 16}, "engines": engines, "models_dir": "/srv/my models"}
    chat = group("hyperstack", {"flavor": "n3-H100x1", "spot": True}, **keys)
    stack.configure({"chat": chat}).up()
    [vm] = cloud.machines()
    shown = stack.outputs().nodes["chat-0"].ssh.host_key
    assert shown != vm["_planted"]["ed25519_public"]
    assert shown == vm["_host"].run("cat /etc/ssh/ssh_host_ed25519_key.pub")
    vm["_host"].reboot()
    assert vm["_host"].run("findmnt -no FSTYPE '/srv/my models'") == "ext4"
    a_router_on_rented_machines_is_let_in(stack, clouds, chat)

    cloud.remove(vm)  # reclaimed
    again = stack.up()
    assert again.changes["chat-0/machine"] == "create" and "smol answers" in again.text
    assert re.search(r"chat-0.* took .*: machine .*, login .*, load and test ", again.text)
    assert note(stack) == ["made"]

    assert "(16 GB) is kept, and bills $0.0015 an hour" in stack.destroy().text
    [volume] = cloud.volumes.values()
    assert sorted(cloud.leftovers()) == sorted([volume["name"], volume["environment"]["name"]])
    adopted = stack.up().text
    assert "adopting gpunode-" in adopted and "smol answers" in adopted
    assert downloads.times_fetched("/cdn/test/smol/smol-Q8_0.gguf") == 1
    assert downloads.times_fetched("ollama-linux-amd64.tar.zst") == 1

    stack.destroy()
    with cloud.disk_file(volume).open("r+b") as disk:
        disk.write(unknown := b"data of no known kind".ljust(4096))
    failed = stack.up(ok=False).text
    assert "holds data but no file system" in failed and "bills $2.0083 an hour" in failed
    with cloud.disk_file(volume).open("rb") as disk:
        assert disk.read(4096) == unknown


def test_a_new_address_a_blocked_port_and_a_rotated_key(stack, clouds):
    cloud = clouds["hyperstack"]
    del stack.environment["HYPERSTACK_API_KEY"]
    stack.environment["GPUNODE_IP_LOOKUP_URL"] = f"{NOWHERE},{cloud.url}/ip"
    cloud.accounts = {"the-first-key": 1}
    stack.set_secret("hyperstack_api_key", "the-first-key")
    stack.configure({"chat": group("hyperstack")}).up()
    exported = stack.pulumi("stack", "export") + stack.printed
    assert "the-first-key" not in exported and "PRIVATE KEY" not in exported

    cloud.move_operator("198.51.100.1")
    cloud.calls.clear()
    assert stack.up().changes == {"chat-0/firewall": "update", "chat-0": "update"}
    assert [call.split()[0] for call in cloud.changes() if "sg-rules" in call] == ["POST", "DELETE"]
    assert len(cloud.changes()) == 2 and stack.outputs().nodes["chat-0"].status == "ready"

    cloud.accounts = {"the-second-key": 1}
    stack.set_secret("hyperstack_api_key", "the-second-key")
    assert stack.up().changes == {}

    stack.environment["GPUNODE_IP_LOOKUP_URL"] = NOWHERE
    assert "as in gpunode:allow_from" in stack.preview(ok=False).text
    cloud.move_operator("192.0.2.1")
    cloud.accounts = {"the-third-key": 1}
    assert "set HYPERSTACK_API_KEY" in stack.destroy(ok=False).text
    assert "chat-0/machine" in stack.resources()
    stack.environment["HYPERSTACK_API_KEY"] = "the-third-key"
    stack.destroy()
    assert cloud.leftovers() == []


def test_only_a_confirmed_absence_leaves_the_state(stack, vast):
    vast.switch_on("key_refused", 1)
    assert "refuses our key" in stack.configure({"chat": group("vast")}).up().text
    [instance] = vast.machines()
    a_rented_machine_is_not_forgotten_and_its_end_is_told(stack, instance)
    a_cloud_that_fails_changes_nothing(stack, vast, instance)
    rewritten_keys_and_a_new_port_are_followed(stack, vast, instance)
    a_machine_that_is_gone_is_rented_again(stack, vast, instance)
    a_failed_delete_keeps_it_in_the_state(stack, vast)


def a_rented_machine_is_not_forgotten_and_its_end_is_told(stack, instance):
    refused = stack.gpunode("forget", "chat-0", "--yes", ok=False)
    assert "is rented, and would bill unseen" in refused
    instance["end_date"] = time.time() + 3600
    assert "chat-0: its rental ends in " in stack.gpunode("status")


def a_cloud_that_fails_changes_nothing(stack, vast, instance):
    known = stack.resources()
    assert {"chat-0/claim", "chat-0/machine"} <= known
    vast.switch_on("list_gone")
    assert "HTTP 410" in stack.up().text
    vast.switch_off("list_gone")
    vast.accounts = {}
    assert "Invalid user key" in stack.up().text
    vast.accounts = {"key": 1}
    assert (stack.resources(), vast.machines()) == (known, [instance])


def rewritten_keys_and_a_new_port_are_followed(stack, vast, instance):
    vast.rewrite_keys(instance)
    vast.publish(instance)
    stack.up()
    port = int(instance["ports"]["22/tcp"][0]["HostPort"])
    assert stack.outputs().nodes["chat-0"].ssh.port == port
    assert note(stack) == ["made"]


def a_machine_that_is_gone_is_rented_again(stack, vast, instance):
    vast.remove(instance)
    assert stack.up().changes["chat-0/step.note"] == "update"
    assert note(stack) == ["made"]


def a_failed_delete_keeps_it_in_the_state(stack, vast):
    vast.switch_on("delete_fails")
    assert "is still there and bills $0.4125 an hour" in stack.destroy(ok=False).text
    assert {"chat-0/claim", "chat-0/machine"} <= stack.resources()
    vast.switch_off("delete_fails")
    stack.destroy()
    assert vast.leftovers() == []


def test_a_change_of_provider_or_flavor_never_bills_twice(stack, clouds):
    counts = []
    for cloud in clouds.values():
        cloud.after_call = lambda _: counts.append(
            len(clouds["vast"].instances) + len(clouds["hyperstack"].vms)
        )
    moves = [
        ("vast", {}),
        ("hyperstack", {}),
        ("hyperstack", {"flavor": "n3-H100x1"}),
        ("vast", {}),
    ]
    for provider, machine in moves:
        stack.configure({"chat": group(provider, machine | DISPOSABLE)}).up()
        assert len(clouds[provider].machines()) == 1 and note(stack) == ["made"]
    assert max(counts) == 1 and clouds["hyperstack"].leftovers() == []
    assert sum(cloud.created for cloud in clouds.values()) == 4


def test_a_machine_is_kept_when_its_successor_cannot_be_had(stack, clouds):
    stack.configure({"chat": group("vast")}).up()
    clouds["hyperstack"].sold_out.add("n3-L40x1")
    cases = {
        "did you mean n3-L40x1": group("hyperstack", {"flavor": "n3-L4"} | DISPOSABLE),
        "the old machine is kept, since no new one can be had": group("hyperstack", DISPOSABLE),
        "nothing that fits is in stock": group("vast", {"gpu": "H200"} | DISPOSABLE),
    }
    for said, written in cases.items():
        assert said in stack.configure({"chat": written}).up(ok=False).text
    assert stack.configure({"chat": group("vast")}).up().changes == {}
    assert (len(clouds["vast"].machines()), clouds["vast"].created) == (1, 1)


def test_prices_caps_and_offers(stack, clouds):
    groups = {"chat": group("vast"), "big": group("hyperstack", count=0)}
    assert "chat: $0.4125 an hour (up $0.4125)" in stack.configure(groups).preview().text
    offers = json.loads(stack.gpunode("offers", "--json"))["chat"]
    assert [offer["usd_per_hour"] for offer in offers[:2]] == [0.4125, 0.4225]
    stack.up()

    groups["big"]["count"] = 2
    text = stack.configure(groups).preview().text
    for line in ("big: $2.0134 an hour (up $2.0134)", "chat: $0.4125 an hour (no change)"):
        assert line in text
    assert "the stack: $2.4259 an hour (up $2.0134)" in text
    stack.configure(max_usd_per_hour=2)
    for refused in (stack.preview(ok=False), stack.up("--continue-on-error", ok=False)):
        assert "the stack would cost $2.4259 an hour" in refused.text
    assert "1x RTX 4090 in Texas, US  $0.4225" in stack.gpunode("offers", "chat")

    known = stack.resources()
    stack.configure({"chat": group("vast", cuont=1)}).up("--continue-on-error", ok=False)
    assert stack.resources() == known and len(clouds["vast"].machines()) == 1
    assert clouds["hyperstack"].changes() == []


def test_a_preview_says_when_an_unsure_figure_chose_the_machine(stack, clouds, downloads):
    engines = {"vllm": {"model": gpus.add_model(downloads, "test/novel", model_type="novel")}}
    text = stack.configure({"chat": group("vast", {"gpu": None}, engines=engines)}).preview().text
    assert "chosen by an unsure figure (for test/novel, the architecture novel is not" in text


def test_audit_sees_other_stacks_and_deletes_only_what_is_named(stack, clouds, tmp_path):
    def audit(*arguments, ok=True, **options):
        return stack.gpunode("audit", *arguments, ok=ok, **options)

    groups = {"chat": group("vast"), "big": group("hyperstack", volume={"size_gb": 1})}
    stack.configure({"chat": groups["chat"]}).up()
    shared = {k: v for k, v in stack.environment.items() if not k.startswith("PULUMI_")}
    with Stack(tmp_path / "same-name", shared) as other:
        other.configure(groups).up()  # and then its state is lost
    items = json.loads(audit("--json"))
    assert [item["stack"] for item in items] == [None, None, "test", None]
    assert sum(item["usd_per_hour"] for item in items) == pytest.approx(1.841817, abs=1e-5)
    assert audit(cwd=tmp_path).count("  UNKNOWN\n") == 4

    vm, volume, ours, theirs = (item["id"] for item in items)
    assert "belongs to the stack test" in audit("--delete", ours, "--yes", ok=False)
    assert "add --yes" in audit("--delete", vm, ok=False)
    stack.destroy()
    assert [item["id"] for item in json.loads(audit("--json"))] == [vm, volume, theirs]
    audit("--delete", volume, "--delete", vm, "--yes")
    assert [item["id"] for item in json.loads(audit("--json"))] == [theirs]


def test_a_container_is_on_loopback_gets_its_gpus_and_is_started_again(stack, rig_image):
    with docker.daemon() as daemon:
        daemon.add_image(NOWHERE)
        stack.environment |= daemon.environment
        machine = {"provider": "docker", "image": docker.IMAGE}
        stack.configure({"chat": {"machine": machine | {"gpu_ids": [0, 1]}}})
        assert "install the NVIDIA Container Toolkit" in stack.up(ok=False).text
        assert daemon.machines() == []

        stack.configure({"chat": {"machine": machine, "steps": STEPS}}).up()
        [container] = daemon.machines()
        assert daemon.run("port", container).startswith("22/tcp -> 127.0.0.1:")
        absent = {"machine": machine | {"image": "127.0.0.1:1/absent"}}
        assert "disposable: true" in stack.configure({"chat": absent}).preview(ok=False).text
        absent["machine"] |= DISPOSABLE
        assert "the old machine is kept" in stack.configure({"chat": absent}).up(ok=False).text
        daemon.run("stop", container)
        stack.rename("other", "moved")
        stack.configure({"chat": {"machine": machine, "steps": STEPS}}).up()
        assert (daemon.machines(), note(stack)) == ([container], ["made"])

        assert "it is parked" in stack.gpunode("park") and not daemon.run("ps", "--quiet")
        # The state would forget the step, and a resume without `up` would never undo it.
        removed = stack.configure({"chat": {"machine": machine}}).up("--refresh=false", ok=False)
        assert "the node is parked; run pulumi up with a refresh" in removed.text
        stack.destroy()
        assert daemon.machines() == []


def test_a_containers_entry_point_installs_sshd(hosts):
    """On a host, since the tests' containers reach no package mirror."""
    host, pair = hosts.start(), generate()
    host.run("apt-get -qq purge openssh-server")
    command = shlex.join(["systemd-run", "sh", "/entry", containers.onstart(pair.public)])
    (host.root / "entry").write_text(_ENTRY_POINT)
    # Unlike an image, a host would start the service and take the port.
    host.run(f"systemctl mask ssh ssh.socket; {command}")
    login = Login(address=f"root@{host.ip}", private_key=pair.private, is_rented=True, is_new=True)
    link = pool.retry_ssh(lambda: pool.link(login), login, 120, print)
    assert link.run("id -un", "").lines == ["root"]
