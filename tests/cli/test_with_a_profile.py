"""The commands that connect, as processes, before a real sshd, a real router and real TLS."""

import asyncio
import contextlib
import json
import pathlib
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest

from gpunode.keys import certificates
from gpunode.state.login import Login
from tests.router.rig import CHAT, Rig, chunk, question, sse, streamed
from tests.support import assets, profiles
from tests.support.machines.lines import Echo, Line, echoes
from tests.support.machines.sshd import Sshd, make_key
from tests.support.ports import free_port
from tests.support.profiles import endpoint
from tests.support.stacks import eventually

pytestmark = pytest.mark.slow("sshd, Caddy and many commands")


@pytest.fixture
def sshd(tmp_path):
    with Sshd(tmp_path / "sshd", make_key(tmp_path / "id")) as server:
        yield server


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path / "router")) as rig:
        yield rig


def login(sshd, port=None):
    address = sshd.address.replace(f":{sshd.port}", f":{port or sshd.port}")
    key = (sshd.folder.parent / "id").read_text()
    return Login(address=address, private_key=key, host_key=sshd.host_keys["ecdsa"], is_rented=True)


def gpunode(folder, *arguments, ok=True, environment=None):
    command = [shutil.which("gpunode"), *map(str, arguments), "--profile", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode == 0) == ok and "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.contextmanager
def running(folder, *arguments):
    """Yields a function that returns what the command has printed."""
    command, log = ["gpunode", *map(str, arguments), "--profile", folder], folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            eventually(lambda: process.poll() is not None or "/v1" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield log.read_text
        finally:
            process.send_signal(signal.SIGTERM)
    assert "Traceback" not in log.read_text(), log.read_text()


def test_a_tunnel_follows_its_nodes_and_cuts_no_other_stream(sshd, tmp_path):
    folder = tmp_path / "profile"
    with Echo() as echo, Line(sshd.port) as before, contextlib.ExitStack() as taken:
        ports = [free_port() for _ in range(6)]
        obstacle = taken.enter_context(socket.create_server(("127.0.0.1", ports[5])))

        def on(node, number, via=None):
            way = {"engine": f"e{number}", "login": login(sshd, via)}
            return endpoint(node, echo.port, ports[number], **way)

        staying = [on("stays", 0), on("stays", 1)]
        profiles.write(folder, *staying, on("moves", 2, before.port), on("goes", 3))
        with (
            running(folder, "tunnel") as printed,
            socket.create_connection(("127.0.0.1", ports[0])) as stream,
        ):
            assert all(map(echoes, [stream, *ports[:4]])) and sshd.logins() == 3
            assert "end the other tunnel" in gpunode(folder, "tunnel", ok=False).stderr

            (folder / "profile.json").write_text("{")
            eventually(lambda: "the last reading stays in use" in printed())
            before.is_silent = True
            profiles.write(folder, *staying, on("moves", 2), on("stays", 4), on("comes", 5))
            eventually(lambda: f"comes: cannot listen on port {ports[5]}" in printed())
            obstacle.close()
            eventually(lambda: all(echoes(ports[number]) for number in (5, 4, 2)))
            assert echoes(stream) and not echoes(ports[3])
            assert "goes/e3 is no longer served" in printed()
    eventually(lambda: not any(map(echoes, ports)))


def test_a_router_from_a_profile_counts_in_its_folder(sshd, rig, tmp_path):
    engine, port = rig.add_engine("node"), free_port()
    engine.keys.add("gn-ann")
    folder = profiles.write(tmp_path / "profile", endpoint("n", engine.port, login=login(sshd)))
    assert gpunode(folder, "usage", "--json").stdout == "[]\n"
    with running(folder, "router", "--port", port):
        told = json.loads(gpunode(folder, "env", "--json", "--port", port).stdout)
        url, body = (
            f"{told['OPENAI_BASE_URL']}/chat/completions",
            question(model=told["OPENAI_MODEL"]),
        )
        statuses = [
            httpx.post(url, json=body, headers=rig.key(n)).status_code for n in ("ann", "x")
        ]
        assert statuses == [200, 401]
    assert [line.split() for line in gpunode(folder, "usage").stdout.splitlines()[1:]] == [
        ["ann", "smol", "1", "7", "3"],
        ["TOTAL", "1", "7", "3"],
    ]
    for since, count in {"1h": 1, "2001-01-01": 1, "2999-01-01T00:00+01:00": 0}.items():
        assert len(json.loads(gpunode(folder, "usage", "--json", "--since", since).stdout)) == count
    assert "--since 7 is no time" in gpunode(folder, "usage", "--since", "7", ok=False).stderr


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self._key = folder, certificates.new_key()
        self.text = certificates.self_signed(folder.name, self._key)

    def issue(self, use):
        key = certificates.new_key()
        return certificates.issue(self.text, self._key, key, use, "t", use, ["127.0.0.1"]), key

    @contextlib.contextmanager
    def gateway(self, port_behind, is_mutual=False):
        """Yields the URL of a real Caddy with this authority's certificate."""
        port, folder = free_port(), self.folder
        for name, text in zip(
            ("crt", "key", "ca"), (*self.issue("server"), self.text), strict=True
        ):
            (folder / name).write_text(text)
        mutual = f"client_auth {{\ntrust_pool file {folder}/ca\n}}\n" if is_mutual else ""
        (folder / "Caddyfile").write_text(
            "{\nadmin off\nauto_https off\npersist_config off\n"
            "servers {\nstrict_sni_host insecure_off\nprotocols h1 h2\nenable_full_duplex\n}\n}\n"
            f"https://:{port} {{\nbind 127.0.0.1\ntls {folder}/crt {folder}/key {{\n{mutual}}}\n"
            f"reverse_proxy 127.0.0.1:{port_behind}\n}}\n"
        )
        command = [assets.conda("caddy") / "bin/caddy", "run"]
        with subprocess.Popen(command, cwd=folder, env={"HOME": folder}) as caddy:
            try:
                eventually(lambda: caddy.poll() is not None or listens(port))
                yield f"https://127.0.0.1:{port}/v1"
            finally:
                caddy.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_router_on_a_node_gets_a_plain_url_in_each_mode(sshd, rig, tmp_path):
    engine, port, authority = rig.add_engine("node"), free_port(), Authority(tmp_path / "ca")
    rig.add_client("bob")
    assert rig.answerer(client="bob") == "node"
    certificate, key = authority.issue("client")
    keys = {"authority": authority.text, "certificate": certificate, "key": key}
    plain = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=rig.key("ann"))

    def ask():
        return plain.post(CHAT, json=question("x" * 1_000_000, stream=True))

    with plain, contextlib.ExitStack() as gateway:
        url = gateway.enter_context(authority.gateway(rig.port, is_mutual=True))
        router = endpoint("edge", rig.port, port, access="https", url=url)
        folder = profiles.write(tmp_path / "profile", router=router, is_limited=True, **keys)
        assert f"gpunode env --port {port}" in gpunode(folder, "env").stderr
        with running(folder, "router") as printed:
            assert ask().text.endswith("data: [DONE]\n\n")
            assert plain.get("/v1/models", headers=rig.key("nobody")).status_code == 401
            assert gpunode(folder, "chat", "Hello").stdout == "node!\n"
            [row] = json.loads(gpunode(folder, "usage", "--json").stdout)
            assert (row["client"], row["requests"]) == ("ann", 2)

            engine.answer = lambda request, body: never_ends(request)
            with plain.stream("POST", CHAT, json=question(stream=True)) as answer:
                assert "begun" in next(answer.iter_lines())
            eventually(lambda: engine.cancelled == 1)
            with plain.stream("POST", CHAT, json=question(stream=True)) as answer:
                gateway.close()
                with pytest.raises(httpx.TransportError):
                    answer.read()
            refused = ask()
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "3")
            assert "edge: no answer" in printed()

            engine.answer = engine.chat
            profiles.write(folder, router=endpoint("edge", rig.port, port, login=login(sshd)))
            eventually(lambda: ask().is_success)
    with running(folder, "tunnel") as printed:
        assert printed() == f"router: http://127.0.0.1:{port}/v1\n"
        assert httpx.get(f"http://127.0.0.1:{port}/healthz").is_success
        assert "such as gpunode tunnel" in gpunode(folder, "router", ok=False).stderr


async def never_ends(request):
    await streamed(request, sse(chunk("begun")))
    await asyncio.Event().wait()


CLIENTS = """
import sys, anthropic, httpx, ollama, openai, requests
assert openai.OpenAI().models.list().data and anthropic.Anthropic().models.list().data
assert ollama.list().models
for url in sys.argv[1:]:
    assert httpx.get(url).is_success and requests.get(url).ok
"""


def test_env_adds_each_stacks_authority_to_what_the_shell_trusts(rig, tmp_path):
    rig.add_engine("node")
    authorities = [Authority(tmp_path / name) for name in ("office", "first", "second")]
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(one.gateway(rig.port)) for one in authorities]
        names = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE")
        shell = dict.fromkeys(names, str(tmp_path / "office/ca"))

        def env(number, shell):
            routes = ["POST /v1/messages", "/api/*"]
            router = endpoint("edge", 1, access="https", url=urls[number], routes=routes)
            texts = {"router": router, "authority": authorities[number].text}
            folder = profiles.write(tmp_path / f"profile{number}", **texts)
            return shell | json.loads(gpunode(folder, "env", "--json", environment=shell).stdout)

        shell = env(2, env(1, shell))
        assert env(2, shell) == shell
        sites = [url.replace("/v1", "/healthz") for url in urls]
        assets.run(sys.executable, "-I", "-c", CLIENTS, *sites, env=shell)
        assets.run(shutil.which("curl"), "--fail", "--silent", *sites, env=shell)

        usual = ssl.create_default_context(cafile=env(1, {})["SSL_CERT_FILE"])
        trusted = set(usual.get_ca_certs(binary_form=True))
        assert trusted > set(httpx.create_ssl_context(trust_env=False).get_ca_certs(True))
        assert httpx.get(sites[1], verify=usual).is_success
        assert pathlib.Path(shell["NODE_EXTRA_CA_CERTS"]).read_text().count("BEGIN") == 3
