"""One HTTP server with the layouts of GitHub's releases, the Hub and Ollama's registry."""

import base64
import contextlib
import functools
import hashlib
import http.server
import io
import json
import re
import shutil
import socket
import ssl
import sys
import threading
import urllib.parse
from pathlib import Path

from gpunode.plan.engines import RULES
from gpunode.plan.environment import TOOL_VERSIONS
from tests.support import assets, servers
from tests.support.link import Link
from tests.support.stacks import REPOSITORY

OLLAMA_VERSION = RULES["ollama"].BUILDS["release", "cpu"].version
LLAMACPP_TAG = RULES["llamacpp"].BUILDS["release", "cpu"].version
_COMMIT = "c" * 40
_IP_FREEBIND = 15  # the hosts' bridge comes and goes


def _open(content):
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


@functools.cache
def digest(content, algorithm="sha256"):
    with _open(content) as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _tag(content):
    is_file = isinstance(content, Path)
    return f'"{content.stat().st_mtime_ns if is_file else hash(content):x}"'


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self._waits = {}  # a connection keeps its pace from one request to the next
        self.server.connections += 1
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def _reply(self, status, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": 0, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        server.requests.append((self.command, path, self.headers))
        if path in server.hooks and (answer := server.hooks[path](self)):
            return self._reply(answer[0], **answer[1])
        if server.refusals.get(path):
            status, headers, body = server.refusals[path].pop(0)
            self._reply(status, Content_Length=len(body), **headers)
            return self.wfile.write(body if self.command == "GET" else b"")
        if (
            path in server.tokens
            and self.headers["Authorization"] != f"Bearer {server.tokens[path]}"
        ):
            return self._reply(401)
        if server.queries.get(path) not in (None, self.path.partition("?")[2]):
            return self._reply(403)
        if server.login and path not in server.queries and self._login() != server.login:
            return self._reply(401)
        if path in server.redirects:
            return self._reply(302, Location=server.redirects[path])
        if path not in server.files:
            return self._reply(404)
        with _open(content := server.files[path]) as file:
            return self._send(path, content, file)

    do_HEAD = do_GET

    def _login(self):
        return base64.b64decode((self.headers["Authorization"] or "").partition(" ")[2]).decode()

    def _span(self, path, size):
        """The first and last byte that were asked for, or None for the whole file."""
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not span or path in self.server.rangeless:
            return None
        return int(span[1]), min(int(span[2] or size), size - 1)

    def _send(self, path, content, file):
        size = file.seek(0, io.SEEK_END)
        span = self._span(path, size)
        first, last = span or (0, size - 1)
        if span and first >= size:
            self._reply(416, Content_Range=f"bytes */{size}")
            return
        # Ollama asks every blob's answer for a Location.
        self._reply(
            206 if span else 200,
            Content_Length=last + 1 - first,
            Location=self.path,
            Content_Type="text/html" if path.endswith("/") else "application/octet-stream",
            **({"Content_Range": f"bytes {first}-{last}/{size}"} if span else {}),
            **({"ETag": _tag(content)} if path not in self.server.tagless else {}),
        )
        if self.command == "HEAD":
            return
        if path in self.server.holds:
            self.server.holds[path].wait()
        end = min(last + 1, self.server.cuts.get(path, size))
        self.close_connection |= end <= last
        link = self.server.link_of(path, size)
        if link and link not in self._waits:
            self._waits[link] = link.connection()
        step = link.block if link else max(size, 1)
        for start in range(first, end, step):
            count = min(step, end - start)
            if link:
                self._waits[link](count)
            file.seek(start)
            self.connection.sendfile(file, start, count)


class Downloads(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address="127.0.0.1", tls=None):
        super().__init__((address, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"http{'s' if tls else ''}://{address}:{self.server_port}"
        self.files, self.redirects, self.tokens = {}, {}, {}
        self.queries = {}  # a path, and the query that it is served with
        self.login = None  # user:password, which all other paths then want
        self.cuts = {}  # a path, and the byte at which its download breaks off
        self.seconds = {}  # a path, and how long its download takes
        self.holds = {}  # a path, and the event that its download waits for
        self.refusals = {}  # a path, and the status, headers and body of its next answers
        self.hooks = {}  # a path, and what sees each request and may return a status and headers
        self.rangeless = set()  # paths that are always sent whole
        self.tagless = set()  # paths that are sent without an ETag
        self.link = None  # the `Link` that all files pass, if their speed is limited
        self.requests, self.connections, self._slow_links = [], 0, {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_bind(self):
        if sys.platform == "linux":
            self.socket.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def __exit__(self, *exception):
        servers.close(self)

    @property
    def environment(self):
        return {
            "GPUNODE_GITHUB_URL": self.url,
            "GPUNODE_GITHUB_API_URL": f"{self.url}/api",
            "HF_ENDPOINT": self.url,
        }

    def link_of(self, path, size):
        if seconds := self.seconds.get(path):
            return self._slow_links.setdefault((path, seconds), Link(size / seconds))
        return self.link

    def fetched(self, ending):
        """The headers of each request for a file."""
        return [h for verb, path, h in self.requests if verb == "GET" and path.endswith(ending)]

    def ranges(self, ending):
        """The first and last byte of each bounded range of a file that was asked for."""
        asked = (re.fullmatch(r"bytes=(\d+)-(\d+)", h["Range"] or "") for h in self.fetched(ending))
        return [(int(found[1]), int(found[2])) for found in asked if found]

    def times_fetched(self, ending):
        """How often a file's download began, however many ranges it took."""
        return sum((h["Range"] or "bytes=0-").startswith("bytes=0-") for h in self.fetched(ending))

    def add_file(self, name, content):
        self.files[f"/files/{name}"] = content
        return {"url": f"{self.url}/files/{name}", "sha256": digest(content)}

    def add_signed_file(self, name, content, signature):
        query = self.queries[f"/files/{name}"] = f"X-Amz-Credential=a/b&X-Amz-Signature={signature}"
        file = self.add_file(name, content)
        return file | {"url": f"{file['url']}?{query}"}

    def add_release(self, repository, tag, files):
        for name, content in files.items():
            self.files[f"/{repository}/releases/download/{tag}/{name}"] = content
        listed = [{"name": name, "digest": f"sha256:{digest(c)}"} for name, c in files.items()]
        self.files[f"/api/repos/{repository}/releases/tags/{tag}"] = _json({"assets": listed})

    def add_repository(self, name, files, token=None, sizes=None, commit=_COMMIT):
        """`sizes` are listed in place of the files' own."""
        tree = [
            {
                "type": "file",
                "path": file,
                "size": size_of(content),
                "lfs": {"oid": digest(content)},
            }
            | ({"size": sizes[file]} if file in (sizes or {}) else {})
            for file, content in files.items()
        ]
        self.files[f"/api/models/{name}/tree/main"] = _json(tree)
        self.files[f"/api/models/{name}/revision/main"] = _json({"sha": commit})
        self.files[f"/api/models/{name}/tree/{commit}"] = _json(tree)
        for file, content in files.items():
            path = f"/{name}/resolve/{commit}/{file}"
            stored = f"/cdn/{name}/{file}" if commit == _COMMIT else f"/cdn/{commit}/{file}"
            self.redirects[path], self.files[stored] = stored, content
            if token:
                self.tokens[path] = token

    def add_registry(self):
        """Returns the name by which Ollama pulls the chat model from here."""
        store = assets.ollama_store()
        self.files["/v2/library/smol/manifests/latest"] = next(store.glob("manifests/*/*/smol/*"))
        for blob in (store / "blobs").iterdir():
            self.files[f"/v2/library/smol/blobs/{blob.name.replace('-', ':')}"] = blob
        return f"{self.url}/library/smol"

    def add_index(self):
        """A package index with what nodes install, for those that reach no registry."""
        for wheel in assets.node_wheels().iterdir():
            link = f'<a href="/files/{wheel.name}">{wheel.name}</a>'
            self.files[f"/simple/{wheel.name.split('-')[0]}/"] = link.encode()
            self.add_file(wheel.name, wheel)
        return f"{self.url}/simple"

    def add_micromamba(self):
        name, program = "micromamba-linux-64", Path(shutil.which("micromamba"))
        files = {name: program, f"{name}.sha256": f"{digest(program)}\n".encode()}
        self.add_release("mamba-org/micromamba-releases", TOOL_VERSIONS["micromamba"], files)

    def add_pulumi(self):
        archive = assets.pulumi_release()
        version = re.search(r"PULUMI_VERSION=(.*)", (REPOSITORY / "scripts/setup").read_text())[1]
        name = f"pulumi-v{version}-linux-x64.tar.gz"
        sums = {f"pulumi-{version}-checksums.txt": f"{digest(archive)}  {name}\n".encode()}
        self.add_release("pulumi/pulumi", f"v{version}", {name: archive, **sums})

    def add_makers(self):
        """The x86-64 release of the engines, Caddy and uv, and the repository `test/smol`."""
        name, archive = "ollama-linux-amd64.tar.zst", assets.ollama_release()
        sums = f"{'0' * 64}  ./ollama-darwin.tgz\n{digest(archive)}  ./{name}\n".encode()
        self.add_release(
            "ollama/ollama", f"v{OLLAMA_VERSION}", {name: archive, "sha256sum.txt": sums}
        )

        name = f"llama-{LLAMACPP_TAG}-bin-ubuntu-x64.tar.gz"
        self.add_release("ggml-org/llama.cpp", LLAMACPP_TAG, {name: assets.llamacpp_release()})

        version, archive = TOOL_VERSIONS["caddy"], assets.single_program_release("caddy")
        name = f"caddy_{version}_linux_amd64.tar.gz"
        sums = {f"caddy_{version}_checksums.txt": f"{digest(archive, 'sha512')}  {name}\n".encode()}
        self.add_release("caddyserver/caddy", f"v{version}", {name: archive, **sums})

        name, archive = "uv-x86_64-unknown-linux-musl.tar.gz", assets.single_program_release("uv")
        sums = {f"{name}.sha256": f"{digest(archive)} *{name}\n".encode()}
        self.add_release("astral-sh/uv", TOOL_VERSIONS["uv"], {name: archive, **sums})

        self.add_repository("test/smol", {"smol-Q8_0.gguf": assets.chat_model(), "README.md": b"."})
        return self


def _json(value):
    return json.dumps(value).encode()
