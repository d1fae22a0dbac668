"""On RunPod each stop wipes a node's disk, and it serves again without a network or an `up`."""

import pytest

from gpunode.plan.engines import RULES
from tests.simulators.runpod import RunPod
from tests.simulators.server import TIME_SCALE
from tests.support import gpus, pools
from tests.support.consoles import IDLE, Console
from tests.support.machines import pods
from tests.support.nodes import MACHINES
from tests.support.stacks import LLAMACPP, answers_again, eventually

ACCOUNT_KEY = "key-to-the-whole-account"


@pytest.fixture
def runpod(stack, hosts, downloads):
    downloads.add_makers()
    with RunPod(hosts) as cloud:
        cloud.accounts = {ACCOUNT_KEY: 1}
        stack.environment |= cloud.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
        stack.environment["RUNPOD_API_KEY"] = ACCOUNT_KEY
        yield cloud
        for pod in cloud.guests.values():
            print(pod.log())


class PodConsole(Console):
    def __init__(self, stack, cloud, **keys):
        super().__init__(stack, cloud, MACHINES["runpod"] | keys, ACCOUNT_KEY)

    @property
    def host(self):
        return self.backend.guests[self.machine["id"]]

    def is_parked(self):
        return self.machine["status"] == "EXITED"

    def is_wiped(self):
        return self.is_parked() and not self.host.port


class OnRunPod(pools.Site):
    def __init__(self, console, **keys):
        self.console, self.machine = console, MACHINES["runpod"] | keys

    def running(self):
        return int(not self.console.is_wiped())


def it_answers(stack):
    outputs = stack.outputs()
    with stack.tunnel():
        answers_again(outputs.endpoint().url, outputs.api_key(), "smol")


def shows_no_change(stack):
    preview = stack.preview()
    assert preview.changes == {}, preview.text


def test_a_pod_serves_stops_itself_and_is_resumed_without_a_network(
    stack, runpod, downloads, monkeypatch
):
    """Its image lacks sshd and Python, and its volume keeps no owners."""
    monkeypatch.setattr(pods.Pod, "lacks", pods.BARE)
    runpod.switch_on("own_key_cannot_stop")  # on v2
    console = PodConsole(stack, runpod)
    (stack.folder / "notes").write_text("private notes")
    steps = {"once": "echo ran >>~/once"}
    steps["notes"] = {"upload": {"from": "notes", "to": "notes", "mode": "600"}}
    steps["data"] = {"upload": {"from": "Pulumi.yaml", "to": "/workspace/data/"}}
    group = {"engines": {"llamacpp": LLAMACPP}, "steps": steps}
    console.configure({"max_uptime": "2h"}, **group).up()
    it_answers(stack)
    pod, port = console.host, console.host.port
    assert {at for at in pod.listeners() if "127.0.0.1" not in at} == {"0.0.0.0:22", "[::]:22"}
    secrets = [stack.outputs().api_key(), console.machine["_api_key"], "private notes"]
    assert not pod.succeeds(" || ".join(f"grep -rqF '{text}' /workspace" for text in secrets))
    assert not console.host_holds_the_secret()
    assert pod.run("find /workspace/models -name llama-server -o -name '*.gguf' | wc -l") == "2"

    console.pass_a_day()
    eventually(console.is_wiped)
    pod.is_offline, fetched = True, len(downloads.requests)
    stack.gpunode("resume")
    assert pod.port != port and not pod.succeeds(f"curl -m 5 {downloads.url}")
    it_answers(stack)
    assert console.clock()["left"]["max_uptime"] > 3600

    stack.gpunode("park")
    eventually(console.is_wiped)
    console.configure({"idle": f"{10 * IDLE}s", "then": "destroy"}, **group).up()
    assert pod.run("cat ~/once ~/notes; stat -c %a ~/notes") == "ran\nprivate notes600"
    assert not [path for _, path, _ in downloads.requests[fetched:] if "cdn" in path]
    eventually(lambda: not runpod.machines())
    stack.destroy()
    assert runpod.leftovers() == []


@pytest.mark.soak
def test_a_new_node_adopts_a_volume_with_its_models_and_none_of_the_former_keys(
    stack, runpod, downloads
):
    """Ollama writes its own store, on a volume that keeps no owners."""
    console = PodConsole(stack, runpod)
    engines = {"ollama": {"model": LLAMACPP["model"], "device": "cpu", "context": 512}}
    console.configure({"idle": "1h"}, engines=engines, volume={"size_gb": 50, "name": "kept"}).up()
    it_answers(stack)
    former = console.host.run("cat ~/.ssh/authorized_keys /etc/ssh/ssh_host_ed25519_key.pub")
    stack.destroy()
    assert runpod.leftovers() == ["gpunode_kept"]

    fetched = len(downloads.requests)
    stack.up()
    it_answers(stack)
    assert not [path for _, path, _ in downloads.requests[fetched:] if "/cdn/" in path]
    assert not [path for _, path, _ in downloads.requests[fetched:] if path.endswith(".tar.zst")]
    keys = console.host.run("cat ~/.ssh/authorized_keys /etc/ssh/ssh_host_ed25519_key.pub")
    assert not set(former.splitlines()) & set(keys.splitlines())
    shows_no_change(stack)


def test_a_pod_whose_gpu_is_full_is_replaced_and_vllm_resumes_from_the_volume(
    stack, runpod, downloads, monkeypatch
):
    gpus.add_package(downloads, "vllm", RULES["vllm"].BUILDS["pip", "gpu"].version)
    monkeypatch.setattr(pods.Pod, "variables", [f"UV_DEFAULT_INDEX={downloads.add_index()}"])
    runpod.switch_on("gpu_memory_full", 1)
    console = PodConsole(stack, runpod)
    engines = {"vllm": {"model": gpus.add_model(downloads, "test/small")}}
    run = console.configure({"idle": "1h"}, engines=engines).up()
    assert "others on its host hold" in run.text and runpod.created == 2
    [pod] = (runpod.guests[machine["id"]] for machine in runpod.machines())

    stack.gpunode("park")
    eventually(console.is_wiped)
    pod.is_offline, fetched = True, len(downloads.requests)
    stack.gpunode("resume")
    with stack.tunnel():
        assert gpus.flag(gpus.report(stack), "--served-model-name") == "test/small"
    assert downloads.requests[fetched:] == []
    stack.destroy()
    assert runpod.leftovers() == []


def test_a_request_wakes_a_pod_unless_it_starts_without_a_gpu(stack, runpod, downloads):
    """Its volume keeps owners, and a step that changes the system runs again at each wake."""
    runpod.switch_on("mount_keeps_owners")
    console = PodConsole(stack, runpod)
    pool = pools.PoolStack(stack, OnRunPod(console, disposable=True))
    pool.group["steps"] = {"system": {"run": "touch /etc/ours; echo ran >>~/runs", "sudo": True}}
    pool.up()
    pod, port = console.host, console.host.port
    with pool.router():
        pool.await_running(0)
        pod.is_offline, fetched = True, len(downloads.requests)
        assert "Paris" in pool.answer()
        assert pod.port != port and pod.run("ls /etc/ours; cat ~/runs") == "/etc/ours\nran\nran"
        assert downloads.requests[fetched:] == []
        pool.await_running(0)

        runpod.switch_on("start_hides_lost_gpu")
        calls = len(runpod.calls)
        with pytest.raises(Exception, match="GPU"):
            pool.answer()
        eventually(console.is_wiped)
        assert any(call.own for call in runpod.calls[calls:])
        assert (pod.mount / "models").is_dir()
    shows_no_change(stack)
    stack.destroy()
    assert runpod.leftovers() == []
