"""Requests take TLS, proxies and redirects as they should."""

import base64
import contextlib
import os
import select
import socket
import socketserver
import ssl
import threading

import pytest

from gpunode.common.step_errors import SourceUnavailable
from gpunode.node.install import download
from gpunode.node.install.download import connection
from tests.support import assets
from tests.support.downloads import Downloads
from tests.support.ranged_files import CONTENT, PATH, SHA256

LOGIN = f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """A server whose certificate is trusted for `files.invalid` and 127.0.0.1."""
    pem = tmp_path / "server.pem"
    assets.run(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=files"),
        *("-addext", "subjectAltName=DNS:files.invalid,IP:127.0.0.1", "-keyout", pem, "-out", pem),
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    connection._tls.cache_clear()
    with Downloads(tls=tls) as server:
        yield server
    connection._tls.cache_clear()


def test_ranges_share_their_handshakes(job, secure, target):
    download.fetch(job, secure.add_file("a", CONTENT)["url"], target, SHA256)
    assert target.read_bytes() == CONTENT and secure.connections < len(secure.requests)


def test_a_certificate_for_another_name_is_refused(secure):
    with pytest.raises(SourceUnavailable, match=r"cannot reach .*certificate verify failed"):
        download.read(secure.url.replace("127.0.0.1", "localhost"))
    assert secure.requests == []


def test_https_is_tunnelled_and_the_proxy_sees_no_token(job, secure, target, monkeypatch):
    heads = []

    def tunnel(client, address, server):
        heads.append(client.recv(1 << 16).decode())
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        far = socket.create_connection(("127.0.0.1", secure.server_port))
        with far, contextlib.suppress(OSError):
            other = {client: far, far: client}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    secure.add_file("a", CONTENT)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("https_proxy", f"me:p%40ss@127.0.0.1:{proxy.server_address[1]}")
        download.fetch(job, f"https://files.invalid{PATH}", target, SHA256, "hunter2")
        proxy.shutdown()
    assert heads[0].startswith("CONNECT files.invalid:443 ") and LOGIN in heads[0]
    assert "hunter2" not in str(heads)
    sent = {(h["Host"], h["Authorization"], h["Proxy-Authorization"]) for h in secure.fetched(PATH)}
    assert sent == {("files.invalid", "Bearer hunter2", None)}


def test_http_goes_through_the_proxy_unless_it_is_exempt(downloads, monkeypatch):
    downloads.files |= {"http://files.invalid/a": b"by proxy", "/a": b"direct"}
    monkeypatch.setenv("http_proxy", downloads.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert download.read("http://files.invalid/a")[0] == "by proxy"
    assert download.read(f"{downloads.url}/a")[0] == "direct"
    assert [h["Proxy-Authorization"] for h in downloads.fetched("/a")] == [LOGIN, None]


def test_a_token_that_has_left_its_server_does_not_return(downloads):
    with Downloads() as other:
        downloads.redirects |= {"/a": "b c", "/b c": f"{other.url}/c"}
        other.redirects["/c"] = downloads.add_file("d", b"here")["url"]
        assert download.read(f"{downloads.url}/a", "token")[0] == "here"
    sent = [h["Authorization"] for server in (downloads, other) for h in server.fetched("")]
    assert sent == ["Bearer token", "Bearer token", None, None]


@pytest.mark.parametrize(
    ("location", "told"),
    [("/a", "answered HTTP 302"), ("file:///a", "starts with file:"), ("http://[", "malformed")],
)
def test_a_redirect_that_leads_nowhere_is_named(downloads, location, told):
    downloads.redirects["/a"] = location
    with pytest.raises(SourceUnavailable, match=f"{downloads.url}/a.*{told}"):
        download.read(f"{downloads.url}/a")


def test_a_server_that_hangs_up_between_ranges_is_called_again(job, downloads, target, notes):
    downloads.hooks[PATH] = lambda request: setattr(request, "close_connection", True)
    download.fetch(job, downloads.add_file("a", CONTENT)["url"], target, SHA256)
    assert target.read_bytes() == CONTENT and "trying again" not in str(notes)
