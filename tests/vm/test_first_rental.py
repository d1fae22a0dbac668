"""A rental on a real virtual machine, whose cloud-init gets the user data that gpunode sends."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulators.hyperstack import Hyperstack
from tests.support.machines import virtual_machines, visitors
from tests.support.nodes import MACHINES
from tests.support.stacks import eventually

# These hold for an emulated processor that gets only a part of a core.
SLOW_SECONDS = 1200
TIMEOUTS = {"ssh": "20m", "confirm": "5m"}
QUESTION = {"model": "smol", "messages": [{"role": "user", "content": visitors.QUESTION}]}
QUESTION |= {"temperature": 0, "max_tokens": 8}


@pytest.fixture
def cloud(stack, hosts, downloads):
    with ThreadPoolExecutor(1) as pool:  # with an empty cache, each keeps a core busy
        image = pool.submit(virtual_machines.build_image)
        downloads.add_makers()
        image.result()
    with Hyperstack(hosts, clock=time.monotonic) as cloud:
        cloud.virtual_machine = virtual_machines.VirtualMachine
        stack.environment |= cloud.environment
        yield cloud


def connect(visitor, stack, vm):
    stack.gpunode("client", "laptop", "-o", profile := stack.folder / "laptop")
    # Only this machine knows the simulator's public addresses.
    settings = (profile / "gn-test.conf").read_text().replace(vm["floating_ip"], vm["fixed_ip"])
    (visitor.root / "etc/wireguard/gn-test.conf").write_text(settings)
    visitor.run("systemctl start wg-quick@gn-test")


class Rental:
    """The first `up`, which rents the guest, and a host that visits it over WireGuard."""

    def __init__(self, stack, hosts, cloud):
        self.visitor = hosts.start()
        self.visitor.install("wireguard-tools", "wireguard-go")
        group = {
            "machine": MACHINES["hyperstack"],
            "volume": {"size_gb": 1},
            "engines": {"ollama": {"model": {"hf": "test/smol"}, "device": "cpu", "context": 512}},
            "access": {"mode": "wireguard", "allow_from": ["self", self.visitor.inner_ip]},
            "timeouts": TIMEOUTS,
        }
        self.said = stack.configure({"chat": group}, clients=["laptop"]).up().text
        [self.vm], [self.volume] = cloud.machines(), cloud.volumes.values()
        self.guest, self.outputs = self.vm["_host"], stack.outputs()

    def volume_holds_the_models(self):
        disk = f"$(realpath {self.volume['attachments'][0]['device']})"
        return self.guest.run(f"findmnt -no TARGET {disk}") == "/var/lib/gpunode/models"

    def ask(self):
        url = f"{self.outputs.endpoint().url}/chat/completions"
        key = self.outputs.api_key("laptop")
        return visitors.curl(self.visitor, url, "-m", SLOW_SECONDS, key=key, body=QUESTION)


@pytest.mark.timeout(3600)
def test_a_rented_machine_answers_before_and_after_a_power_cut(stack, hosts, downloads, cloud):
    rental = Rental(stack, hosts, cloud)
    assert "untested" not in rental.said
    the_first_login_replaced_the_planted_host_key(rental)
    the_volume_is_mounted_and_wireguard_is_the_kernels(rental)
    ufw_keeps_clients_out_until_its_owner_follows_the_warning(stack, rental)
    all_is_back_after_a_power_cut(stack, rental, downloads)
    destroy_keeps_only_the_volume(stack, rental, cloud)


def the_first_login_replaced_the_planted_host_key(rental):
    guest, planted = rental.guest, rental.vm["_planted"]["ed25519_public"]
    pinned = rental.outputs.nodes["chat-0"].ssh.host_key
    # Without that warning, the machine has shown the planted key. Its console may show either,
    # since cloud-init prints the key when sshd is already up.
    assert "did not take" not in rental.said and pinned != planted
    assert guest.run("cat /etc/ssh/ssh_host_ed25519_key.pub") == pinned
    assert "Failed with result" not in guest.run("journalctl -u ssh -o cat")


def the_volume_is_mounted_and_wireguard_is_the_kernels(rental):
    assert rental.volume_holds_the_models()
    assert "wireguard" in rental.guest.run("ip -details link show gpunode")
    assert rental.guest.run("ls /sys/module/wireguard/initstate; ! command -v wireguard-go")


def ufw_keeps_clients_out_until_its_owner_follows_the_warning(stack, rental):
    connect(rental.visitor, stack, rental.vm)
    assert rental.ask() == (0, "")
    rental.guest.run(re.search(r"own firewall \(ufw\).*run there: (.*)", rental.said)[1])
    eventually(lambda: "Paris" in rental.ask()[1], SLOW_SECONDS)


def all_is_back_after_a_power_cut(stack, rental, downloads):
    guest = rental.guest
    boot = guest.run("cat /proc/sys/kernel/random/boot_id")
    guest.cut_power()
    assert guest.run("cat /proc/sys/kernel/random/boot_id") != boot
    eventually(lambda: "Paris" in rental.ask()[1], SLOW_SECONDS)
    assert rental.volume_holds_the_models()
    assert downloads.times_fetched("/cdn/test/smol/smol-Q8_0.gguf") == 1
    assert stack.preview().changes == {}
    assert guest.run("ip route show default; systemctl --failed --no-legend") == ""


def destroy_keeps_only_the_volume(stack, rental, cloud):
    assert "(1 GB) is kept" in stack.destroy().text
    assert not cloud.machines() and not rental.guest.exists()
    volume = rental.volume
    assert sorted(cloud.leftovers()) == sorted([volume["name"], volume["environment"]["name"]])
