"""A router as a service on a host of its own, before two hosts with llama.cpp."""

import contextlib
import json
import shutil
import ssl

import httpx
import openai

from tests.support import assets
from tests.support.clients import official, steady
from tests.support.machines import visitors
from tests.support.machines.hosts import BRIDGE, set_cloud_firewall
from tests.support.stacks import LLAMACPP, ONE_THREAD, answers_again, eventually


@assets.cached("smol-revised.gguf")
def revised_model(path):
    """The chat model with another system prompt, so an answer's token count tells the two apart."""
    content = assets.chat_model().read_bytes()
    assert b"named SmolLM" in content
    path.write_bytes(content.replace(b"named SmolLM", b"of 123456789"))


class Service:
    def __init__(self, stack, hosts, downloads):
        self.stack, self.clients = stack, ["default", "loop"]
        self.edge, self.a, self.b = hosts.start(), hosts.start(), hosts.start()
        self.revised = downloads.add_makers().add_file("revised.gguf", revised_model())
        self.engine = LLAMACPP | {"context": 4096}
        self.groups = {
            "edge": {
                "machine": hosts.machine(edge=visitors.direct(self.edge)),
                "access": {"mode": "https", "allow_from": BRIDGE},
            },
            "chat": {
                "machine": hosts.machine(a=visitors.direct(self.a), b=visitors.direct(self.b)),
                "engines": {"llamacpp": self.engine},
                "timeouts": {"ssh": "5s"},
            },
        }
        self.up()
        self.url = stack.raw_outputs()["url"]
        self.trust = ssl.create_default_context(cadata=stack.outputs().ca_certificate)
        self.completed = []  # the requests of the client `loop`

    def up(self, *arguments, ok=True):
        self.stack.configure(self.groups, router={"runs_on": "edge"}, clients=self.clients)
        return self.stack.up(*arguments, ok=ok)

    def client(self, name):
        return steady.client(self.url, self.stack.outputs().api_key(name), self.trust)

    @contextlib.contextmanager
    def no_request_fails(self):
        with steady.Loop(self.client("loop")) as loop:
            loop.go_on()
            yield loop.requests
        assert not loop.failed, loop.failed
        self.completed += loop.requests

    def usage(self):
        return json.loads(self.stack.gpunode("usage", "--json"))


def engine_of(host):
    return host.name, host.run("pgrep -x llama-server")


def cancelled_at(host):
    return host.run("journalctl -u gpunode-engine.llamacpp | grep 'cancel task' | wc -l")


def test_a_router_on_a_node_loses_no_request(stack, hosts, downloads):
    service = Service(stack, hosts, downloads)
    the_official_clients_verify_it_with_only_what_env_prints(service)
    a_model_changes_under_its_name_on_both_hosts(service)
    a_bad_change_rolls_back_on_one(service)
    a_client_is_added_and_removed(service)
    usage_is_exact_and_survives_a_reboot(service)
    a_killed_host_fails_only_the_answers_that_it_began(service)
    a_new_client_gets_in_while_that_host_is_dead(service)
    the_last_replica_changes_while_requests_are_held(service)
    it_moves_behind_a_tunnel_and_behind_wireguard(service)
    destroy_leaves_nothing(service)


def the_official_clients_verify_it_with_only_what_env_prints(service):
    assert service.url == f"https://{service.edge.inner_ip}:8443/v1"
    assert service.url in (exports := service.stack.gpunode("env"))
    for client in ("openai", "anthropic"):
        assert "Paris" in official.streamed_answer(client, exports)
    assert httpx.get(f"{service.url}/models", verify=service.trust).status_code == 401
    assert visitors.open_ports(service.a, service.edge) == {22}
    assert service.stack.preview().changes == {}


def a_model_changes_under_its_name_on_both_hosts(service):
    with service.no_request_fails() as requests:
        service.engine["model"] = service.revised | {"name": "smol"}
        service.up()
    assert requests[0].usage.prompt_tokens < requests[-1].usage.prompt_tokens
    for host in (service.a, service.b):
        loaded = "awk '/[.]gguf$/ { print $6; exit }' /proc/$(pgrep -x llama-server)/maps"
        assert host.run(f"sha256sum $({loaded})").startswith(service.revised["sha256"])


def a_bad_change_rolls_back_on_one(service):
    before = {engine_of(service.a), engine_of(service.b)}
    with service.no_request_fails():
        service.engine["args"] = ["--no-such-flag"]
        assert "The previous settings are serving again" in service.up(ok=False).text
    service.engine["args"] = ONE_THREAD
    assert len(before & {engine_of(service.a), engine_of(service.b)}) == 1


def a_client_is_added_and_removed(service):
    with service.no_request_fails(), steady.rush(service.client("default")):
        service.clients.append("ann@example.com")
        service.up()
        ann = service.client("ann@example.com")
        assert steady.Request(is_streamed=True).send(ann).is_whole
        service.clients.pop()
        service.up()
        refused = steady.Request(is_streamed=True).send(ann)
        assert isinstance(refused.error, openai.AuthenticationError)


def usage_is_exact_and_survives_a_reboot(service):
    counts = [request.usage for request in service.completed]
    assert {
        "client": "loop",
        "model": "smol",
        "requests": len(counts),
        "input_tokens": sum(usage.prompt_tokens for usage in counts),
        "output_tokens": sum(usage.completion_tokens for usage in counts),
    } in (before := service.usage())
    service.edge.reboot()
    client = service.client("loop")
    eventually(lambda: has_models(client))
    assert service.usage() == before


def has_models(client):
    with contextlib.suppress(openai.APIError):
        return client.models.list().data
    return False


def a_killed_host_fails_only_the_answers_that_it_began(service):
    client, cancelled = service.client("loop"), cancelled_at(service.a)
    # No replica gets over 125% of the mean load, so each host gets some of these.
    long = [steady.Request(is_streamed=True, tokens=100) for _ in range(4)]
    threads = [request.start(client) for request in long]
    eventually(lambda: all(request.has_begun for request in long))
    with steady.Loop(client) as loop:
        # As in a power cut, it closes no connection.
        set_cloud_firewall(service.b, "inet", "type filter hook output priority 0; policy drop;")
        service.b.stop()
        eventually(lambda: not any(thread.is_alive() for thread in threads), 300)
    assert {request.is_whole for request in long} == {True, False}
    for request in (*loop.failed, *(request for request in long if not request.is_whole)):
        # The client raises this very class for an error event.
        assert request.has_begun and type(request.error) is openai.APIError, request
    assert cancelled_at(service.a) == cancelled


def a_new_client_gets_in_while_that_host_is_dead(service):
    with service.no_request_fails():
        service.clients.append("late")
        assert "b: host: " in service.up("--continue-on-error", ok=None).text
        key = json.loads(service.stack.gpunode("env", "--client", "late", "--json"))
        late = steady.client(service.url, key["OPENAI_API_KEY"], service.trust)
        assert steady.Request(is_streamed=True).send(late).is_whole


def the_last_replica_changes_while_requests_are_held(service):
    service.stack.gpunode("forget", "b", "--yes")
    del service.groups["chat"]["machine"]["hosts"]["b"]
    with service.no_request_fails() as requests:
        service.engine["model"] = LLAMACPP["model"]
        service.up()
    assert requests[0].usage.prompt_tokens > requests[-1].usage.prompt_tokens


def it_moves_behind_a_tunnel_and_behind_wireguard(service):
    stack, visitor = service.stack, service.a
    service.groups["edge"]["access"] = "tunnel"
    service.up()
    url = stack.raw_outputs()["url"]
    assert url.startswith("http://127.0.0.1:")
    assert visitors.open_ports(visitor, service.edge) == {22}
    with stack.running("gpunode", "router"):
        answers_again(url, stack.outputs().api_key(), "smol")

    service.groups["edge"]["access"] = {"mode": "wireguard", "allow_from": visitor.inner_ip}
    service.up()
    stack.gpunode("client", "late", "-o", profile := stack.folder / "late")
    visitor.install("wireguard-tools", "wireguard-go")
    shutil.copy(profile / "gn-test.conf", visitor.root / "etc/wireguard")
    visitor.run("systemctl start wg-quick@gn-test")
    assert stack.raw_outputs()["url"] in visitors.with_a_profile(visitor, profile, "env")
    assert "Paris" in visitors.chat(visitor, profile)
    assert [row["requests"] for row in service.usage() if row["client"] == "late"] == [2]


def destroy_leaves_nothing(service):
    service.stack.destroy()
    for host in (service.edge, service.a):
        assert "gpunode" not in host.run("ps -eo user:32,args; cat /etc/passwd /etc/group")
        assert not host.run("nft list ruleset; find /opt /etc -name '*gpunode*'")
    assert not service.edge.run("find / -xdev -name 'usage.sqlite*'")
