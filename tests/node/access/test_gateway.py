"""The gateway's step with a real Caddy, and a stand-in engine in the place of the router."""

import asyncio
import contextlib
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gpunode.keys import certificates
from gpunode.node.access import entrances, gateway
from gpunode.node.job import runner
from gpunode.node.job.context import Job
from gpunode.node.job.records import StepFiles
from gpunode.node.steps import gateway as step_code
from tests.router.rig import CHAT, Rig, chunk, question, sse, streamed
from tests.support.job_node import JobNode
from tests.support.plans import plan
from tests.support.ports import free_port
from tests.support.stacks import eventually

pytestmark = pytest.mark.slow("Caddy")

KEYS = {"ann": "gn-ann", "_router": "gn-router"}


class Gateway:
    def __init__(self, node, downloads):
        planned = plan(
            {"g": {"machine": "local", "metrics": True}}, environment=downloads.environment
        )
        step = next(step for step in planned.nodes[0].steps if step.kind == "gateway")
        self.layout, self.port = node.layout, free_port()
        self.params = step.params | {"inner_port": free_port(), "port": self.port}
        self.params |= {"address": "127.0.0.1", "sources": []}
        self.secrets = {"api_keys": KEYS}
        self.step = {"name": "gateway", "kind": "gateway", "node": "g-0", "revision": 1}
        self.step |= {"params": self.params, "secrets": self.secrets, "context": step.context}
        self.stored = StepFiles(self.layout, "gateway")

    def apply(self, **params):
        self.params.update(params)
        outcome = runner._outcome(self.stored, self.step, "apply", self.stored.job(self.step))
        assert outcome == {"result": {}}

    def admit(self, **secrets):
        entrances.admit(Job(self.layout, "base", {}, secrets, {}, {}))
        assert step_code.check(self.stored.job(self.step)) == []

    def client(self, scheme="http", **options):
        url = f"{scheme}://127.0.0.1:{self.port}"
        return httpx.Client(base_url=url, trust_env=False, timeout=30, **options)


@pytest.fixture
def edge(tmp_path, downloads):
    with JobNode(tmp_path, downloads.add_makers()) as node:
        yield Gateway(node, downloads)


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as rig:
        yield rig


def it_tells_strangers_only_that_it_is_there(http):
    assert (http.get("/healthz").status_code, http.get("/healthz").text) == (200, "ok")
    assert http.get("/v1/models").status_code == 401
    assert http.get("/v1/models", headers={"x-api-key": "gn-ann"}).status_code == 404


def it_leaves_the_key_to_the_router(http, rig, router):
    assert http.post(CHAT, json=question(), headers=rig.key("bob")).status_code == 200
    refusal = http.post(CHAT, json=question())
    assert refusal.json()["error"]["message"] == "no such key"
    assert refusal.headers["Connection"] == "close"  # the router has not read the body
    assert http.get("/_metrics/node", headers=rig.key("bob")).status_code == 401
    assert [path for path, *_ in router.requests] == [CHAT]


def it_streams_and_cancels(http, rig, router):
    async def never_ends(request, body):
        await streamed(request, sse(chunk("first")))
        await asyncio.Event().wait()

    router.answer = never_ends
    with http.stream("POST", CHAT, json=question(), headers=rig.key("bob")) as answer:
        assert "first" in next(answer.iter_lines())
    eventually(lambda: router.cancelled, 20)
    router.answer = router.chat


def it_waits_for_the_router(http, rig, router):
    long = question("x" * 1_000_000)
    rig.call(router.stop())
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(http.post, CHAT, json=long, headers=rig.key("bob"))
        with pytest.raises(TimeoutError):
            asked.result(0.5)
        rig.call(router.start())
        assert asked.result().status_code == 200 and router.requests[-1][2] == long
    rig.call(router.stop())
    refusal = http.post(CHAT, json=question(), headers=rig.key("bob"))
    assert refusal.status_code == 503 and refusal.headers["Retry-After"]
    assert "the router is down" in refusal.json()["error"]["message"]
    rig.call(router.start())


def test_the_gateway_leads_to_the_router(edge, rig, monkeypatch):
    monkeypatch.setattr(gateway, "_ROUTER_WAIT", "3s")
    router = rig.add_engine("router")
    router.keys.add("gn-bob")
    with edge.client() as http:
        edge.apply()
        it_tells_strangers_only_that_it_is_there(http)
        edge.apply(router=router.port)
        edge.admit(api_keys={"_router": "gn-router"}, router_keys=KEYS)
        it_leaves_the_key_to_the_router(http, rig, router)
        it_streams_and_cancels(http, rig, router)
        it_waits_for_the_router(http, rig, router)


def test_under_mutual_tls_a_client_that_only_the_router_admits_keeps_its_pin(edge, tmp_path):
    authority_key = certificates.new_key()
    authority = certificates.self_signed("test", authority_key)

    def issued(name, use):
        key = certificates.new_key()
        return certificates.issue(authority, authority_key, key, name, "test", use, [name]), key

    own, edge.secrets["key"] = issued("127.0.0.1", "server")
    certificate, key = issued("bob", "client")
    (tmp_path / "bob.pem").write_text(certificate + key)
    context = ssl.create_default_context(cadata=authority)
    context.load_cert_chain(tmp_path / "bob.pem")

    def gets_in():
        with (
            contextlib.suppress(httpx.TransportError),
            edge.client("https", verify=context) as http,
        ):
            return http.get("/healthz").is_success

    pins = {"bob": certificates.key_pin(certificate)}
    edge.apply(certificate=own, authority=authority, client_keys=pins)
    edge.admit(api_keys=KEYS, router_keys=KEYS | {"bob": "gn-bob"})
    assert gets_in()
    edge.admit(api_keys=KEYS, router_keys=KEYS)
    assert not gets_in()


def test_a_change_of_clients_does_not_reload_the_gateway_of_a_router(edge, rig):
    edge.apply(router=rig.add_engine("router").port, metrics={})
    with edge.client() as http:

        def connection():
            return http.get("/healthz").extensions["network_stream"]

        before = connection()
        edge.admit(api_keys=KEYS | {"bob": "gn-bob"})
        assert connection() is before
