"""Starts the programs between a client and an engine. Each ends with its benchmark."""

import json
import os
import secrets
import subprocess
import sys
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import meter
from benchmarks.lab import Lab, expect
from benchmarks.streams import stand_in
from benchmarks.streams.load import KEY
from gpunode.common.params.router import ROUTER_CLIENT, TABLE_FORMAT, Table
from gpunode.node.serving import loopback, proxy
from gpunode.router.clients import key_digest
from tests.support import assets, programs
from tests.support.stacks import eventually

_NODE_KEY = secrets.token_hex(32)
_ROUTES = ["GET /v1/models", "POST /v1/chat/completions"]


class Server(NamedTuple):
    port: int
    pid: int


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def start(
    lab: Lab, port: int, command: Sequence[object], env: Mapping[str, str] | None = None
) -> Server:
    """Runs the command, and waits until it lists the models on that port."""
    log = lab.folder / f"{port}.log"
    with log.open("w") as file:
        words = list(map(str, command))
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    lab.cleanup.callback(_end, process)

    def answers() -> bool:
        expect(process.poll() is None, f"{' '.join(words)} ended:\n{log.read_text()}")
        try:
            with loopback.request(port, "/v1/models", key=KEY, timeout=10) as response:
                return response.status == 200
        except loopback.NoAnswer:
            return False

    eventually(answers)
    return Server(port, process.pid)


def engine(lab: Lab) -> Server:
    port = loopback.free_port()
    return start(lab, port, [sys.executable, "-m", stand_in.__name__, port])


def caddy(lab: Lab, behind: Server) -> Server:
    """Starts the proxy that a node has before each engine."""
    port, file = loopback.free_port(), lab.folder / proxy.FILE
    file.write_text(proxy.configuration(port, behind.port, _ROUTES, [KEY, _NODE_KEY])[0])
    command = [assets.conda("caddy") / "bin/caddy", "run", "--config", file]
    return start(lab, port, command, {"HOME": str(lab.folder)})


def router(lab: Lab, replicas: Sequence[Server], model: str) -> Server:
    """Starts the router as a node runs it."""
    keys = {"ann": KEY, ROUTER_CLIENT: _NODE_KEY}
    table: Table = {
        "format": TABLE_FORMAT,
        "replicas": [
            {
                "node": f"node-{number}",
                "engine": "llamacpp",
                "models": [model],
                "url": f"http://127.0.0.1:{replica.port}",
                "routes": _ROUTES,
            }
            for number, replica in enumerate(replicas)
        ],
        "clients": {
            name: {"key_sha256": key_digest(key), "limits": {}} for name, key in keys.items()
        },
        "node_key": _NODE_KEY,
        "passes_keys_on": False,
        "cors": [],
        "hold": 600,
    }
    port, file, folder = loopback.free_port(), lab.folder / "table.json", lab.folder / "router"
    file.write_text(json.dumps(table))
    folder.mkdir()
    server = start(lab, port, [sys.executable, "-m", "gpunode.router", file, port, folder])

    def all_are_ready() -> bool:
        found = _ask(server, "/_router/status")["replicas"]
        return [replica["state"] for replica in found] == ["ready"] * len(replicas)

    eventually(all_are_ready)
    return server


def _ask(router: Server, path: str) -> Any:
    with loopback.request(router.port, path, key=_NODE_KEY, timeout=30) as response:
        expect(response.status == 200, f"{path} gave {response.status}")
        return json.load(response)


def tokens_counted(router: Server) -> int:
    rows = _ask(router, "/_router/usage?since=0")
    return sum(row["input_tokens"] + row["output_tokens"] for row in rows)


def litellm(lab: Lab, behind: Server) -> Server:
    """Starts LiteLLM's proxy with one key. To count usage it would need a database."""
    deployment = {
        "model": f"openai/{stand_in.MODEL}",
        "api_base": f"http://127.0.0.1:{behind.port}/v1",
        "api_key": _NODE_KEY,
    }
    models = [{"model_name": stand_in.MODEL, "litellm_params": deployment}]
    file = lab.folder / "litellm.yaml"
    file.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": KEY}}))
    others = set(meter.children(os.getpid()))
    url = lab.cleanup.enter_context(programs.litellm(file))
    [pid] = set(meter.children(os.getpid())) - others
    return Server(urllib.parse.urlsplit(url).port, pid)
