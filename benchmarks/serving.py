"""One host with llama.cpp and a chat model, as several benchmarks need it."""

import json
import shlex
from typing import NamedTuple

from benchmarks.lab import Lab
from gpunode.common import Json
from gpunode.node.serving import gate
from tests.support import assets
from tests.support.machines.hosts import Host
from tests.support.stacks import ONE_THREAD, Stack


class Endpoint(NamedTuple):
    port: int
    engine_port: int
    key: str


def sources(lab: Lab) -> dict[str, Json]:
    """The `url` and `sha256` of each download."""
    add = lab.downloads.add_makers().add_file
    return {
        "ENGINE": add("llamacpp.tar.gz", assets.llamacpp_release()),
        "CADDY": add("caddy.tar.gz", assets.single_program_release("caddy")),
        "MODEL": add("smol.gguf", assets.chat_model()),
    }


def stack_for(lab: Lab, host: Host, model: Json | None = None) -> Stack:
    files = sources(lab)
    engine = {"model": model or files["MODEL"], "device": "cpu", "context": 512, "args": ONE_THREAD}
    return lab.stack([host], {"engines": {"llamacpp": engine | files["ENGINE"]}})


def endpoint(host: Host) -> Endpoint:
    """From the proxy's file, so that no command of the operator's adds to a time."""
    settings = json.loads(
        (host.root / "opt/gpunode/services/proxy.llamacpp/caddy.json").read_text()
    )
    record = host.root / "opt/gpunode/state/steps/serve.llamacpp/record.json"
    params = json.loads(record.read_text())["params"]
    key = gate.key_in(settings)
    assert key
    return Endpoint(params["port"], params["engine_port"], key)


def question(port: int, key: str, text: str, tokens: int) -> str:
    """A command that streams an answer."""
    messages = [{"role": "user", "content": text}]
    body = {"model": "smol", "messages": messages, "max_tokens": tokens, "temperature": 0}
    return shlex.join(
        [
            *("curl", "-fsS", "-H", f"Authorization: Bearer {key}"),
            *("--json", json.dumps(body | {"stream": True})),
            f"127.0.0.1:{port}/v1/chat/completions",
        ]
    )
