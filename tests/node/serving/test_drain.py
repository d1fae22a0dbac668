"""What clients see while an engine changes, behind a real proxy."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from gpunode.common import files
from gpunode.common.step_errors import StepError
from gpunode.node import services, steps
from gpunode.node.access import entrances
from gpunode.node.limits import use
from gpunode.node.serving import gate, live_config, loopback, proxy
from gpunode.node.serving.liveness import activity
from gpunode.node.serving.liveness.monitor import Monitor
from gpunode.node.serving.liveness.watch import Patience, Probe, Watch, probe_file
from tests.support import assets, gpus
from tests.support.job_node import KEY, JobNode
from tests.support.ports import free_port
from tests.support.stacks import REPOSITORY, eventually

pytestmark = pytest.mark.slow("Caddy and an engine")

CHAT = "/v1/chat/completions"
QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "Count."}], "stream": True}


@pytest.fixture
def node(tmp_path, downloads):
    downloads.add_makers()
    with JobNode(tmp_path, downloads) as made:
        yield made


def client_of(node, key=KEY):
    url, headers = f"http://127.0.0.1:{node.port}", {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def vllm(node, downloads, model="test/model", **config):
    if not (program := node.folder / "vllm").exists():  # a rewritten one would be started again
        node.stand_in("vllm")
    settings = {"type": "vllm", "install": {"path": str(program)}, "served_name": "smol"}
    return settings | {"model": gpus.add_model(downloads, model, **config)}


def proxy_file(node):
    return node.layout.services / "proxy.e" / proxy.FILE


def is_drained(node):
    return loopback.status_of(node.port, "/healthz") == 503


def in_the_background(work):
    threads = ThreadPoolExecutor(1)
    with contextlib.ExitStack() as leaving:
        leaving.callback(threads.shutdown, wait=False)
        return threads.submit(work)


class HeldAnswer:
    """A stream of the stand-in engine, which has begun and ends when it is told to."""

    def __init__(self, node):
        self._go = node.folder / f"go-{time.monotonic_ns()}"
        self._client = client_of(node)
        request = self._client.build_request("POST", CHAT, json=QUESTION | {"until": str(self._go)})
        self._lines = self._client.send(request, stream=True).iter_lines()
        assert next(self._lines).startswith("data: {")

    def ends_well(self):
        self._go.touch()
        with contextlib.closing(self._client), contextlib.suppress(httpx.HTTPError):
            return "data: [DONE]" in list(self._lines)
        return False


CLOSED_BY_A_RELOAD = {"ReadError", "RemoteProtocolError"}  # a kept-alive connection


@contextlib.contextmanager
def steady_load(node, tokens=40, clients=2):
    """Asks without a pause, and tries again where a router would. Yields all that came back."""
    seen, is_over = {"answers": [], "failures": [], "retried": []}, threading.Event()

    def ask(client):
        try:
            reply = client.send(
                client.build_request("POST", CHAT, json=QUESTION | {"max_tokens": tokens}),
                stream=True,
            )
        except httpx.TransportError as error:
            return "retried", type(error).__name__
        try:
            text = reply.read().decode()
        except httpx.TransportError as error:
            return "failures", repr(error)
        if reply.status_code in (502, 503):
            time.sleep(0.05)
            return "retried", reply.status_code
        return "answers" if text.endswith("[DONE]\n\n") else "failures", text

    def loop():
        with client_of(node) as client:
            while not is_over.is_set():
                kind, what = ask(client)
                seen[kind].append(what)

    def one_more_round():
        before = len(seen["answers"])
        eventually(lambda: len(seen["answers"]) > before + clients or seen["failures"])

    loops = [in_the_background(loop) for _ in range(clients)]
    try:
        one_more_round()
        yield seen
        one_more_round()
    finally:
        is_over.set()
        for one in loops:
            one.result()
    assert seen["failures"] == []


def test_answers_finish_before_the_engine_changes(node, downloads):
    node.configure(vllm(node, downloads)).up()
    for stage in (
        _a_change_waits_for_a_stream,
        _a_bad_change_reaches_no_client,
        _a_change_of_the_proxy_cuts_nothing,
        _a_proxy_without_a_gate_gets_one,
        _the_wait_has_an_end,
        _a_killed_step_leaves_nothing_drained,
        _a_routers_probe_is_no_client,
        _an_engine_that_leaves_is_drained,
    ):
        stage(node, downloads)


def _a_change_waits_for_a_stream(node, downloads):
    with client_of(node) as client:
        assert client.get("/v1/models").status_code == 200  # and its connection stays open
        held = HeldAnswer(node)
        node.engine_port = free_port()  # so the proxy's way to the engine changes too
        up = in_the_background(node.configure(vllm(node, downloads, "test/second")).up)
        eventually(lambda: "draining e: 1 running" in " ".join(node.notes))
        for reply in (client.post(CHAT, json=QUESTION), client.get("/v1/models")):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "2")
            assert "being changed" in reply.json()["error"]["message"]
        assert is_drained(node) and node.ask(key="a-stranger") == 401
        assert held.ends_well()
        up.result()
        assert node.ask() == 200 and not is_drained(node) and node.drift("serve") == []
        node.notes.clear()
        node.configure(vllm(node, downloads)).up()
        assert "draining" not in " ".join(node.notes)  # an idle connection is not waited for


def _a_bad_change_reaches_no_client(node, downloads):
    said = r"(?s)HTTP 500.*previous settings are serving again"
    with steady_load(node) as seen, pytest.raises(StepError, match=said):
        node.configure(vllm(node, downloads, "test/bad", refusal=500)).up()
    assert set(seen["retried"]) - CLOSED_BY_A_RELOAD == {503}
    node.configure(vllm(node, downloads)).up()


def _a_change_of_the_proxy_cuts_nothing(node, downloads):
    held, job = HeldAnswer(node), node.job("serve")
    with steady_load(node) as seen:
        for number in range(6):
            job.secrets["api_keys"] = {"default": KEY, "guest": f"key-{number}"}
            entrances.admit(job)
            assert [node.ask(key=f"key-{n}") for n in (number, number - 1)] == [200, 401]
        access = {"port": node.port, "cors": ["*"], "routes": ["POST /tokenize"]}
        node.configure(vllm(node, downloads), access=access).up("serve")
    assert not {503, "ConnectError"} & set(seen["retried"])
    assert gate.answers(files.read_json(proxy_file(node))) == 1 and held.ends_well()


def _as_an_earlier_release_left_it(node):
    text = Path(__file__).with_name("proxy_without_a_gate.json").read_text()
    socket = f"unix/engine-{node.engine_port}.sock"
    older = json.loads(text.replace("127.0.0.1:22222", socket).replace("11111", str(node.port)))
    live_config.edit(node.job("serve"), "proxy.e", lambda found: found.update(older))
    assert loopback.status_of(node.port, "/healthz") == 401


def _a_proxy_without_a_gate_gets_one(node, downloads):
    _as_an_earlier_release_left_it(node)
    held = HeldAnswer(node)
    assert node.ask(key="a-former-key") == 200
    entrances.admit(node.job("serve"))
    assert (node.ask(key="a-former-key"), node.ask()) == (401, 200)
    node.notes.clear()
    up = in_the_background(node.configure(vllm(node, downloads, "test/second")).up)
    eventually(lambda: "draining e: 1 running" in " ".join(node.notes))
    assert node.ask() == 503 and held.ends_well()
    up.result()


def _the_wait_has_an_end(node, downloads):
    held = HeldAnswer(node)
    node.configure(vllm(node, downloads), rollout={"drain": "1s"}).up()
    assert "raise rollout.drain" in " ".join(node.notes)
    assert not held.ends_well() and node.ask() == 200


_DRAINS = """
import json, sys
from gpunode.node.layout import Layout
from gpunode.node.serving import drain
drain.whole_node(Layout.from_json(json.loads(sys.argv[1])), "g-0", lambda stream, text: None)
print(flush=True)
sys.stdin.read()
"""


def _a_killed_step_leaves_nothing_drained(node, downloads):
    manager = services.manager(node.layout)
    monitor, command = Monitor(manager), [sys.executable, "-c", _DRAINS]
    manager.pause("liveness")
    for with_its_child in (False, True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": REPOSITORY}
        with subprocess.Popen([*command, json.dumps(node.layout.to_json())], **pipes) as step:
            step.stdout.readline()
            monitor.tick()
            assert node.ask() == 503
            for pid in activity.family([step.pid]).keys() - {step.pid} if with_its_child else ():
                os.kill(pid, signal.SIGKILL)
            step.kill()
        if with_its_child:  # as in a power cut
            assert is_drained(node)
            monitor.tick()
        eventually(lambda: node.ask() == 200, 30)


def _a_routers_probe_is_no_client(node, downloads):
    manager = services.manager(node.layout)
    pid, probe = manager.pid("engine.e"), Probe(**files.read_json(probe_file(manager, "engine.e")))
    watch, held = Watch(manager, "engine.e", pid, probe, Patience(1, 1)), HeldAnswer(node)
    assert watch._has_clients() and held.ends_well()
    with client_of(node) as router:
        assert router.get("/healthz").status_code == 200
        os.kill(pid, signal.SIGSTOP)
        probing = in_the_background(lambda: router.get("/v1/models"))
        eventually(lambda: gate.listings(files.read_json(proxy_file(node))) == 1)
        assert not watch._has_clients()
        os.kill(pid, signal.SIGCONT)
        assert probing.result().status_code == 200


def _an_engine_that_leaves_is_drained(node, downloads):
    """First another one takes its place and its port, and then that one is removed."""
    _as_an_earlier_release_left_it(node)
    held = HeldAnswer(node)
    up = in_the_background(node.configure(vllm(node, downloads), name="f").up)
    eventually(lambda: is_drained(node))
    assert node.ask() == 503 and held.ends_well()
    up.result()
    live_config.edit_proxies(node.job("serve"), lambda found: use.set_counting(True, found))
    held = HeldAnswer(node)
    removal = in_the_background(lambda: steps.code_of("serve").remove(node.job("serve")))
    eventually(lambda: is_drained(node))
    assert node.ask() == 503 and held.ends_well()
    removal.result()
    assert node.ask() is None


@pytest.mark.parametrize("kind", ["ollama", "llamacpp"])
def test_a_real_engine_changes_its_model_with_no_failed_request(node, downloads, kind):
    def serve(repository, **more):
        model = {"hf": repository, "name": "smol", **more}
        program = assets.conda(kind) / "bin" / {"llamacpp": "llama-server"}.get(kind, kind)
        settings = {"type": kind, "install": {"path": str(program)}, "context": 512}
        node.configure(settings | {"models": [model]}).up()

    other = node.folder / "other.gguf"  # the same weights, under another checksum
    other.write_bytes(
        assets.chat_model().read_bytes().replace(b"<issue_start>", b"<issue_begin>", 1)
    )
    downloads.add_repository("test/other", {"other-Q8_0.gguf": other})
    downloads.add_repository("test/embeds", {"embeds-F16.gguf": assets.embedding_model()})
    serve("test/smol")
    _it_has_the_routes_of_real_clients(node, kind)
    with steady_load(node, tokens=8) as seen:
        serve("test/other")
        assert set(seen["retried"]) - CLOSED_BY_A_RELOAD == {503}
        with pytest.raises(StepError, match="previous settings are serving again"):
            serve("test/embeds", task="chat")


def _it_has_the_routes_of_real_clients(node, kind):
    with client_of(node) as client:
        assert client.get("/v1/models/smol").json()["id"] == "smol"
        assert client.get("/v1/models/unknown").status_code == 404
        counted = client.post("/v1/messages/count_tokens", json=QUESTION)
        if kind == "ollama":
            assert counted.status_code == 404  # it cannot count
            assert client.get("/api/ps").json()["models"][0]["name"] == "smol:latest"
        else:
            assert counted.json()["input_tokens"] > 0
        from_a_page = client.get("/v1/models", headers={"Origin": "https://page.example"})
        assert not [name for name in from_a_page.headers if name.startswith("access-control")]
