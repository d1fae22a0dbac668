"""vLLM and SGLang on real hosts, with a stand-in behind their command lines, and the driver."""

import re

import pytest

from gpunode.plan.engines import RULES
from tests.support import gpus
from tests.support.gpus import flag, report
from tests.support.stacks import AWKWARD, eventually

VLLM, SGLANG = ({"install": {"path": f"/usr/local/bin/{name}"}} for name in ("vllm", "sglang"))


@pytest.fixture(autouse=True)
def makers(hosts, downloads):
    downloads.add_makers()


def reaches(source, target, port):
    return source.succeeds(f"timeout 2 bash -c '</dev/tcp/{target.inner_ip}/{port}'")


def open_ports(host):
    """All that listen beyond loopback, but SSH."""
    found = [text.rpartition(":") for text in host.listeners()]
    return [port for address, _, port in found if address == "0.0.0.0" and port != "22"]


class SharedNode:
    """A host with four GPUs: two vLLMs share a pair, and SGLang has the other."""

    def __init__(self, stack, hosts, downloads):
        self.stack, self.host = stack, gpus.configure(hosts.start(), gpus=4)
        self._machine = hosts.machine(gpu=self.host)
        gpus.add_package(downloads, "sglang", RULES["sglang"].BUILDS["pip", "gpu"].version)
        self.host.run(f"echo UV_DEFAULT_INDEX={downloads.add_index()} >>/etc/environment")
        gpus.put(self.host, "/usr/local/cuda/bin/nvcc", gpus.nvcc("12.8"))  # as on Hyperstack
        gpus.add_model(downloads, "test/first", parser="hermes")
        gpus.add_model(downloads, "test/second")

    def configure(self, **chat):
        presets = {
            "first": {"type": "vllm", "model": "test/first", "tool_parser": "hermes", **VLLM},
            "other": {"type": "vllm", "model": "test/second", "context": 1024, **VLLM},
        }
        engines = {
            "chat": {"preset": "first", "served_name": "chat", "gpu_ids": [0, 1], **chat},
            "twin": {"preset": "other", "gpu_ids": [0, 1], "env": {"NOTE": AWKWARD}},
            "sglang": {"model": "test/second", "gpu_ids": "GPU-2abc, 3"},
        }
        group = {"machine": self._machine, "engines": engines}
        return self.stack.configure({"big": group}, presets=presets)


def test_engines_share_a_node_and_a_bad_change_keeps_the_old_one(stack, hosts, downloads):
    node = SharedNode(stack, hosts, downloads)
    assert "chat: chat needs about 3.0 GiB" in node.configure().preview().text
    assert "and calls tools" in stack.up().text
    assert not downloads.fetched("consolidated.pth")
    with stack.tunnel():
        chat, twin, sglang = (report(stack, name) for name in ("chat", "twin", "sglang"))
        two_vllms_share_their_gpus(chat, twin)
        sglang_has_its_own_gpus_and_toolkit(sglang)
        strangers_reach_no_engine(node.host, hosts.start())
        a_later_commit_of_a_model_changes_nothing(stack, downloads)
        bad_changes_keep_the_old_engine(stack, node, downloads, chat)
        another_preset_restarts_only_its_engine(stack, node, twin)
    a_misfit_is_refused_without_a_login(node, downloads)
    gpus.keep_command_lines("one-node", node.host)
    a_misfit_does_not_block_destroy(stack, node.host)


def two_vllms_share_their_gpus(chat, twin):
    assert [flag(said, "--gpu-memory-utilization") for said in (chat, twin)] == ["0.45"] * 2
    assert (flag(chat, "--max-model-len"), flag(chat, "--tensor-parallel-size")) == ("4096", "2")
    assert twin["environment"]["NOTE"] == AWKWARD and chat["uid"] != 0
    assert chat["environment"]["VLLM_NO_USAGE_STATS"] == "1"


def sglang_has_its_own_gpus_and_toolkit(sglang):
    assert "--mem-fraction-static" not in sglang["arguments"]
    assert flag(sglang, "--tp-size") == "2"
    assert "/opt/gpunode/engines/sglang/" in sglang["environment"]["CUDA_HOME"]
    assert sglang["environment"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert "/opt/gpunode/engines/sglang/" in sglang["environment"]["PATH"]


def strangers_reach_no_engine(host, stranger):
    assert len(ports := open_ports(host)) == 3 and reaches(stranger, host, 22)
    assert not any(reaches(stranger, host, port) for port in ports)


def a_later_commit_of_a_model_changes_nothing(stack, downloads):
    gpus.add_model(downloads, "test/first", commit="d" * 40, fatal="a later commit")
    assert stack.up().changes == {}


def bad_changes_keep_the_old_engine(stack, node, downloads, before):
    fatal = "No available memory for the cache blocks"
    broken = gpus.add_model(downloads, "test/broken", fatal=fatal)
    failed = node.configure(model=broken).up(ok=False).text
    assert "the weights leave no room for the cache" in failed
    assert "The previous settings are serving again" in failed
    assert "made no tool call" in node.configure(tool_parser="mistral").up(ok=False).text
    assert report(stack, "chat")["config"] == before["config"]


def another_preset_restarts_only_its_engine(stack, node, twin):
    switched = node.configure(preset="other").up()
    steps = {name for name in switched.changes if name.startswith("gpu")}
    assert steps == {"gpu/models.chat", "gpu/serve.chat"}
    assert flag(report(stack, "chat"), "--max-model-len") == "1024"
    assert report(stack, "twin")["pid"] == twin["pid"]


def a_misfit_is_refused_without_a_login(node, downloads):
    config = downloads.files["/cdn/test/second/config.json"]
    files = {"config.json": config, "model.safetensors": b""}
    downloads.add_repository("test/huge", files, sizes={"model.safetensors": 100 * 2**30})
    node.host.block_ssh(True)
    refused = node.configure(model="test/huge").preview(ok=False).text
    assert re.search(r"fit: chat: chat needs about 106.0 GiB .* it would fit with", refused)
    node.host.block_ssh(False)


def a_misfit_does_not_block_destroy(stack, host):
    host.run("sed -i s/46068/1/ /usr/bin/nvidia-smi")
    stack.destroy()
    assert not host.succeeds("nft list tables | grep gpunode") and open_ports(host) == []


class Cluster:
    """Three hosts with two GPUs and InfiniBand each, and a host that is no member."""

    def __init__(self, stack, hosts, downloads):
        self.stack, self._hosts = stack, hosts
        self.members = {name: gpus.configure(hosts.start(), gpus=2) for name in "abc"}
        self.head, self._stranger = self.members["a"], hosts.start()
        self._model = gpus.add_model(downloads, "test/big")
        port = {"state": "4: ACTIVE", "link_layer": "InfiniBand", "sm_lid": "0x1"}
        for number, host in enumerate(self.members.values()):
            # Every host has the same bridge, and the first default route leads there.
            host.run(
                "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0;"
                "ip route add default dev docker0 metric 1; ip route add default dev eth0 metric 2;"
                f"ip link add apart up type bridge; ip address add 192.168.{number}.1/24 dev apart"
            )
            for name, text in port.items():
                gpus.put(host, f"/fake/mlx5_0/ports/1/{name}", text)

    def configure(self, engine=None, names="abc", **keys):
        machine = self._hosts.machine(**{name: self.members[name] for name in names})
        engines = {"big": {"type": "vllm", "model": self._model, **VLLM, **(engine or {})}}
        group = {"machine": machine, "engines": engines, "cluster": True, **keys}
        return self.stack.configure({"big": group | {"discovery": {"infiniband_root": "/fake"}}})

    def is_closed(self):
        ports = [(host, port) for host in self.members.values() for port in open_ports(host)]
        assert (self.head, "29501") in ports and len(ports) >= 4
        return not any(reaches(self._stranger, host, port) for host, port in ports)


def test_three_hosts_form_a_cluster(stack, hosts, downloads):
    cluster = Cluster(stack, hosts, downloads)
    members_need_a_network_in_common(stack, cluster)
    the_cluster_has_one_endpoint(stack, cluster)
    with stack.tunnel():
        the_ranks_use_the_fabric_behind_a_firewall(stack, cluster)
        a_restart_of_one_rank_restarts_all(stack, cluster)
        a_failure_on_one_rank_rolls_all_back(stack, cluster, downloads)
        a_stopped_member_and_a_rebooted_head_are_repaired(stack, cluster)
        sglang_takes_over_without_the_third_host(stack, cluster)
    gpus.keep_command_lines("cluster", *cluster.members.values())
    stack.destroy()
    assert [open_ports(host) for host in cluster.members.values()] == [[], [], []]


def members_need_a_network_in_common(stack, cluster):
    cluster.members["c"].run("ip route add default dev apart metric 0")
    assert "no private network in common" in cluster.configure().up(ok=False).text
    cluster.members["c"].run("ip route del default dev apart")
    assert "fabric-0: [mlx5_0:1]" in stack.gpunode("doctor")


def the_cluster_has_one_endpoint(stack, cluster):
    cluster.configure(fabrics={"ib": "mlx5_0:1"}).up()
    assert list(stack.outputs().endpoint().urls) == ["a"]
    assert stack.up().changes == {}
    assert {node["status"] for node in stack.status().values()} == {"ready"}


def the_ranks_use_the_fabric_behind_a_firewall(stack, cluster):
    said, head, members = report(stack), cluster.head, cluster.members
    assert said["ranks"] == {"1": members["b"].inner_ip, "2": members["c"].inner_ip}
    sizes = [flag(said, f"--{kind}-parallel-size") for kind in ("tensor", "pipeline")]
    assert sizes == ["2", "3"] and flag(said, "--master-addr") == head.inner_ip
    assert said["environment"]["NCCL_IB_HCA"] == "=mlx5_0:1"
    assert said["environment"]["NCCL_SOCKET_IFNAME"] == "=eth0"
    assert "LimitMEMLOCK=infinity" in head.run("systemctl cat gpunode-engine.big")
    assert cluster.is_closed() and reaches(members["b"], head, 29501)


def a_restart_of_one_rank_restarts_all(stack, cluster):
    def pids():
        command = "systemctl show --value -p MainPID gpunode-engine.big"
        return {(name, host.run(command)) for name, host in cluster.members.items()}

    before = pids()
    assert "a/big is restarted" in stack.gpunode("restart", "c")
    assert not before & pids() and len(report(stack)["ranks"]) == 2
    for node in stack.status().values():
        assert (node["status"], node["engines"]["big"]["restarts"]) == ("ready", 0)
        assert node["gpus"][0] == {"index": 0, "free_mib": 45500, "total_mib": 46068}


def a_failure_on_one_rank_rolls_all_back(stack, cluster, downloads):
    before, fatal = report(stack), "Got completion with error 12"
    broken = gpus.add_model(downloads, "test/bad", fatal=fatal, fatal_rank=2)
    failed = cluster.configure({"model": broken}, fabrics={"ib": "mlx5_0:1"}).up(ok=False).text
    assert "On c: RDMA timed out" in failed and "The previous settings are serving again" in failed
    assert report(stack)["config"] == before["config"]


def a_stopped_member_and_a_rebooted_head_are_repaired(stack, cluster):
    cluster.members["b"].run("systemctl stop gpunode-engine.big")
    cluster.head.reboot()
    eventually(lambda: cluster.head.succeeds(f"grep -x -e '-u -c 0' {gpus.UVM}"))
    assert "on b: gpunode-engine.big.service is not running" in cluster.configure().up().text
    assert len(report(stack)["ranks"]) == 2 and cluster.is_closed()


def sglang_takes_over_without_the_third_host(stack, cluster):
    head, former = cluster.head, cluster.members["c"]
    cluster.configure({"type": "sglang", **SGLANG}, names="ab").up()
    assert flag(report(stack), "--dist-init-addr") == f"{head.inner_ip}:29501"
    assert not reaches(former, head, 29501) and open_ports(former) == []


def test_a_driver_is_installed_only_with_leave(stack, hosts, downloads, tmp_path):
    host, repositories = hosts.start(), gpus.NvidiaRepositories(downloads, tmp_path / "gpg")

    def configure(**driver):
        group = {"machine": hosts.machine(gpu=host), "preflight": {"engines": "vllm"}, **driver}
        return stack.configure({"big": group}, tools=repositories.tools)

    def boot():
        return host.run("cat /proc/sys/kernel/random/boot_id")

    assert "no NVIDIA GPU was found" in configure(driver=True).up(ok=False).text
    gpus.add_card(host)
    assert "write driver: {install: true}" in configure(driver=False).up(ok=False).text
    assert not downloads.fetched(".deb")
    first = boot()
    assert "reboot needed" in configure(driver=True).up(ok=False).text and boot() == first
    configure(driver={"install": True, "reboot": True}).up()
    assert boot() != first and stack.outputs().nodes["gpu"].gpus[0].driver == "580.95.05"
    assert host.run("apt-mark showhold").split() == ["nvidia-driver-pinning-580", "nvidia-open"]

    downloads.requests.clear()
    assert stack.up().changes == {} and not downloads.fetched(".deb")

    # An HGX B200 with the closed modules, which find no such card, and a kernel of another gcc.
    gpus.add_card(host, 0x2901, bridge=True)
    gpus.put(
        host, "/kernel", "Linux version 6.8.0 (x86_64-linux-gnu-gcc-13 (Ubuntu 13.3.0) 13.3.0)"
    )
    host.run("mount --bind /kernel /proc/version; apt-get install -y cuda-drivers")
    gpus.put(host, "/usr/bin/nvidia-smi", gpus.failing_nvidia_smi("No devices were found", 6))
    assert "No devices were found, so one is installed" in stack.up().text
    assert "580.95.05" in host.run("nvidia-smi") and not host.succeeds("dpkg -s cuda-drivers")
    host.run("dpkg -s gcc-13 nvlsm && grep -rx ib_umad /etc/modules-load.d")
    assert host.run("systemctl is-enabled nvidia-fabricmanager") == "enabled"

    mismatch = "Failed to initialize NVML: Driver/library version mismatch"
    gpus.put(host, "/usr/bin/nvidia-smi", gpus.failing_nvidia_smi(mismatch, 18))
    assert "also after a reboot, reboot needed" in stack.up(ok=False).text


def test_an_engine_runs_as_a_container_where_docker_does(stack, hosts, downloads, tmp_path):
    host = gpus.configure(hosts.start(), gpus=1)
    repositories = gpus.NvidiaRepositories(downloads, tmp_path / "gpg")
    host.start_docker()
    image = f"{RULES['vllm'].IMAGE}:v{RULES['vllm'].BUILDS['container', 'gpu'].version}"
    host.run(f"tar -C / -c bin etc lib* usr/bin usr/lib* usr/local | docker import - {image}")
    engine = {"model": gpus.add_model(downloads, "test/big"), "env": {"NOTE": AWKWARD}}
    group = {"machine": hosts.machine(gpu=host), "models_dir": '/var/lib/gpunode/a,"b" c'}

    stack.configure({"big": group | {"engines": {"vllm": engine | {"install": "container"}}}})
    assert "Docker lacks the NVIDIA Container Toolkit" in stack.up(ok=False).text
    group |= {"engines": {"vllm": engine}, "driver": True}
    stack.configure({"big": group}, tools=repositories.tools).up()
    assert not downloads.fetched("cuda-keyring_1.1-1_all.deb")  # the driver works
    assert host.run("cat /var/log/toolkit").splitlines()[0] == "runtime configure --runtime=docker"
    assert host.run("docker ps --format '{{.Names}} {{.Image}}'") == f"gpunode-engine.vllm {image}"
    shown = (
        "{{.HostConfig.IpcMode}} {{.HostConfig.NetworkMode}} {{json .HostConfig.DeviceRequests}}"
    )
    assert re.match(
        r'host host .*"gpu"', host.run(f"docker inspect -f '{shown}' gpunode-engine.vllm")
    )
    with stack.tunnel():
        said = report(stack)
    assert said["uid"] == int(host.run("id -u gpunode")) and flag(said, "--host") == "127.0.0.1"
    assert said["environment"]["NOTE"] == AWKWARD
    assert said["environment"]["VLLM_CACHE_ROOT"].startswith(group["models_dir"])
    stranger = hosts.start()
    assert [reaches(stranger, host, port) for port in open_ports(host)] == [False]
    assert stack.up().changes == {}

    host.run("docker kill gpunode-engine.vllm")
    eventually(lambda: stack.status()["gpu"]["status"] == "ready")
    gpus.keep_command_lines("container", host)
    stack.destroy()
    assert host.run("docker ps --all --quiet") == "" and host.run("docker images --quiet")
