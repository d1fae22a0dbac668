"""The operator's proxy variables. `*.invalid` is reached only through the tests' own proxy."""

import contextlib
import os
import select
import socket
import socketserver
import ssl
import threading

import httpx
import pytest
import requests

from gpunode import clouds, web
from gpunode.clouds import pace
from gpunode.common.errors import GpunodeError
from gpunode.models.lookup import look_up
from gpunode.models.query import Query
from gpunode.remote import binaries
from gpunode.spec.providers import registry
from tests.support import assets
from tests.support.downloads import Downloads
from tests.support.stacks import CLOUD_PREFIXES, CLOUD_URLS, NOWHERE

KEYS = {name: spec.API_KEY.variable for name, spec in registry.specs().items() if spec.API_KEY}
DEAD = "socks://user:hunter2@127.0.0.1:1/"
GNOME = {
    "http_proxy": "http://proxy.invalid:8080/",
    "HTTPS_PROXY": "http://proxy.invalid:8443/",
    "all_proxy": "socks://proxy.invalid:1080/",
    "no_proxy": "localhost,127.0.0.0/8,::1, fd00::/8,10.0.0.0/8,"
    "*.corp.invalid,b.invalid:81,[2001:db8::1]",
}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(pace, "_SCALE", 0.001)
    monkeypatch.setattr(clouds, "_clouds", {})
    return lambda **values: [monkeypatch.setenv(*pair) for pair in values.items()]


@pytest.fixture
def socks(downloads):
    """A SOCKS 5 proxy that leads every name to the download server."""

    def relay(client, address, server):
        client.recv(16)
        client.sendall(b"\5\0")
        client.recv(512)
        client.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", downloads.server_port)) as target:
            other = {client: target, target: client}
            with contextlib.suppress(OSError):
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def model_at(url):
    places = dict.fromkeys(("hub", "ollama"), "http://127.0.0.1:1")
    return look_up(Query(source={"url": url}, format="gguf", wants_shape=False, **places))


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://a.invalid", "HTTPS_PROXY"),
        ("http://b.invalid", "http_proxy"),
        ("http://notcorp.invalid", "http_proxy"),
        ("http://11.0.0.1", "http_proxy"),
        ("http://b.invalid:81", None),
        ("https://a.corp.invalid", None),
        ("https://10.1.2.3", None),
        ("https://[fd12::1]:5000", None),
        ("https://[2001:db8::1]", None),
    ],
)
def test_which_proxy_a_request_takes(variables, url, variable):
    variables(**GNOME)
    assert getattr(web.proxy_for(url), "variable", None) == variable


@pytest.mark.parametrize(
    "values",
    [GNOME, {"all_proxy": DEAD}, {"ALL_PROXY": "socks5://127.0.0.1:1"}, {"no_proxy": "fd00::/8"}],
)
def test_variables_that_a_request_does_not_need_do_no_harm(variables, downloads, values):
    variables(**values)
    assert model_at(downloads.add_file("m", b"1234")["url"]).disk_bytes == 4


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
def test_a_socks_proxy_is_used(variables, downloads, socks, scheme):
    variables(all_proxy=f"{scheme}://{socks}/", no_proxy="fd00::/8")
    downloads.add_file("m", b"1234")
    assert model_at("http://models.invalid/files/m").disk_bytes == 4
    with requests.Session() as session:  # as OpenStack's library has one
        web.route(session)
        assert session.get("http://cloud.invalid/files/m").content == b"1234"


@pytest.mark.parametrize("proxy", [DEAD, "http://user:hunter2@127.0.0.1:1", "ftp://a:hunter2@b:x"])
@pytest.mark.parametrize("asked", [*KEYS, "openstack", "model", "agent"])
def test_a_proxy_that_does_not_work_is_named(variables, tmp_path, asked, proxy):
    far = "http://far.invalid"
    variables(all_proxy=proxy, OS_AUTH_URL=f"{far}/v3", OS_TOKEN="t", OS_PROJECT_ID="p")
    variables(**dict.fromkeys(CLOUD_URLS, far), **dict.fromkeys(KEYS.values(), "k"))
    with pytest.raises(GpunodeError, match=r"all_proxy.*; .*unset") as raised:
        if asked == "model":
            raise GpunodeError(model_at(far).problem)
        if asked == "agent":
            binaries._download(far, tmp_path / "program")
        clouds.connect(asked, lambda key: None).carrying("token")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", KEYS)
def test_the_tests_lead_every_cloud_nowhere(variables, monkeypatch, name):
    asked = []

    def stop(url):
        asked.append(url)
        raise web.ProxyProblem("nothing is sent")

    assert KEYS[name].startswith(CLOUD_PREFIXES) and KEYS[name] not in os.environ
    monkeypatch.setattr(web, "proxy_for", stop)
    variables(**{KEYS[name]: "k"})
    cloud = clouds.connect(name, lambda key: None)
    for call in (cloud.find_account, lambda: cloud.carrying("token")):
        with contextlib.suppress(GpunodeError):
            call()
    assert asked and all(url.startswith(f"{NOWHERE}/") for url in asked)


def test_a_socks_proxy_that_stays_silent_is_given_up(variables):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables(all_proxy=f"socks://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(web.ProxyProblem, match="does not speak SOCKS"):
            web.client(timeout=0.1).get("http://far.invalid")


def test_a_redirect_from_plain_http_to_https_is_verified(variables, downloads, tmp_path):
    pem = tmp_path / "server.pem"
    assets.run(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=files"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem),
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with Downloads(tls=tls) as secure:
        downloads.redirects["/a"] = secure.add_file("a", b"content")["url"]
        with web.client() as http, pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY"):
            http.get(f"{downloads.url}/a", follow_redirects=True)
        variables(SSL_CERT_FILE=str(pem))
        with web.client() as http:
            assert http.get(f"{downloads.url}/a", follow_redirects=True).content == b"content"
