"""A real router and stand-in engines on loopback, in one event loop beside the test's thread."""

import asyncio
import contextlib
import copy
import json
import socket
import threading

import httpx
from aiohttp import web

from gpunode.router import server
from gpunode.router.clients import key_digest
from gpunode.router.usage import FILE, Usage
from tests.support.stacks import PLAIN_HTTP, eventually

NODE_KEY = "gn-router"
CHAT = "/v1/chat/completions"


def sse(*events):
    return [f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode() for e in events]


def chunk(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


def question(text="Hello", model="smol", **more):
    return {"model": model, "messages": [{"role": "user", "content": text}], **more}


async def streamed(request, pieces, kind="text/event-stream"):
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


class Engine:
    """Answers as an engine behind its proxy. A test changes `answer` to make it misbehave."""

    def __init__(self, name, models):
        self.name, self.models = name, models
        self.status, self.keys = 200, {NODE_KEY}
        self.is_silent = self.list_hangs = False
        self.requests, self.probes, self.cancelled = [], 0, 0
        self.answer = self.chat
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    async def start(self):
        application = web.Application(client_max_size=1 << 30)
        application.add_routes([web.route("*", "/{path:.*}", self._handle)])
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if self.is_silent or (self.list_hangs and request.path == "/v1/models"):
            await asyncio.Event().wait()
        if request.path == "/healthz":
            return web.Response(status=self.status)
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.keys:
            return web.json_response({"error": {"message": "no such key"}}, status=401)
        if self.status != 200:
            return web.json_response({}, status=self.status)
        if request.path == "/v1/models":
            self.probes += 1
            return web.json_response({"data": [{"id": name} for name in self.models]})
        body = await request.json() if request.can_read_body else None
        self.requests.append((request.path_qs, request.headers, body))
        try:
            return await self.answer(request, body)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def chat(self, request, body):
        usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": {"content": self.name}}], **usage})
        counts = [{"choices": [], **usage}] * body["stream_options"]["include_usage"]
        return await streamed(request, sse(chunk(self.name), chunk("!"), *counts, "[DONE]"))


class Rig:
    def __init__(self, folder):
        self.folder, self.engines, self._read = folder, [], None
        self.table = {"format": 1, "replicas": [], "clients": {}, "node_key": NODE_KEY}
        self.table |= {"passes_keys_on": False, "cors": [], "hold": 30}
        self.add_client("ann")
        self.add_client("_router")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.start()

    def read(self):
        table = copy.deepcopy(self.table)
        if table == self._read:
            return None
        self._read = table
        return table

    def cloud_key(self, name):
        return None

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def start(self):
        ports, self._ending, self._read = [], asyncio.Event(), None
        serving = server.serve(self, 0, self.folder, ports.append, self._ending)
        self.serving = asyncio.run_coroutine_threadsafe(serving, self._loop)
        eventually(lambda: ports or self.serving.done())
        self.port = ports[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers=self.key("ann"), **PLAIN_HTTP)
        self.http.timeout = 30

    def end(self):
        self._loop.call_soon_threadsafe(self._ending.set)

    def stop(self):
        self.http.close()
        self.end()
        self.serving.result(30)

    def close(self):
        for engine in self.engines:
            self.call(engine.stop())
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @staticmethod
    def key(client):
        return {"Authorization": f"Bearer gn-{client}"}

    def add_client(self, name, **limits):
        self.table["clients"][name] = {"key_sha256": key_digest(f"gn-{name}"), "limits": limits}

    def add_engine(self, name, models=("smol",), **entry):
        self.engines.append(engine := Engine(name, list(models)))
        self.call(engine.start())
        replica = {"node": name, "engine": "e", "models": list(models), **entry}
        self.table["replicas"].append({"url": f"http://127.0.0.1:{engine.port}", **replica})
        self.await_state(name, "parked" if entry.get("parked") else "ready")
        return engine

    def replicas(self):
        status = self.http.get("/_router/status", headers=self.key("_router")).json()
        return {replica["node"]: replica for replica in status["replicas"]}

    def await_state(self, node, state):
        eventually(lambda: self.replicas()[node]["state"] == state, 20)

    def ask(self, body=None, client="ann", path=CHAT):
        return self.http.post(path, json=body or question(), headers=self.key(client))

    def answerer(self, body=None, client="ann"):
        return self.ask(body, client).raise_for_status().json()["choices"][0]["message"]["content"]

    def metric(self, start):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"gpunode_router_{start}"))

    def usage(self):
        with contextlib.closing(Usage(self.folder / FILE)) as usage:
            return [tuple(row.values()) for row in usage.rows(0)]

    def send(self, head, body=b""):
        """Starts a request on a bare socket, which reads nothing unless the test does."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        lines = [f"POST {CHAT} HTTP/1.1", "Host: x", "Authorization: Bearer gn-ann", head]
        connection.sendall("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        return connection

    def send_json(self, body):
        data = json.dumps(body).encode()
        return self.send(f"Content-Length: {len(data)}", data)
