"""From a bare host to a client's first token, by gpunode and by a shell script."""

import os
import re
import secrets
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import serving
from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect, up
from benchmarks.meter import measure, say
from gpunode.common import Json
from tests.support import assets, link
from tests.support.machines.hosts import Host

_SCRIPT = Path(__file__).parent / "peers" / "install.sh"
_SCRIPTS_PORT = 8000
_ROUNDS = 3
_LEAST_SECONDS = 120
_PADDED_BYTES = 5_400_000_000  # with llama.cpp and Caddy, just over that at the link's speed


def _first_token(host: Host, port: int, key: str) -> None:
    reply = host.run(serving.question(port, key, "What is the capital of France?", 1))
    expect('"content":"The"' in reply, f"the answer is {reply}")


def _by_gpunode(lab: Lab, model: Json | None = None) -> float:
    [host] = lab.start(1)
    stack = serving.stack_for(lab, host, model)

    def work() -> None:
        for told in re.findall(r"\S+ took .*", up(stack))[-1:]:
            say(f"  {told}")
        port, _, key = serving.endpoint(host)
        _first_token(host, port, key)

    seconds = measure("gpunode", work).seconds
    host.stop()
    return seconds


def _by_script(lab: Lab) -> float:
    [host], key = lab.start(1), secrets.token_hex(16)
    values = {name: f"{s['url']} {s['sha256']}" for name, s in serving.sources(lab).items()}
    lines = [f"{name}={shlex.quote(value)}" for name, value in (values | {"KEY": key}).items()]
    # In a function, so that no command reads the rest of the script as its input.
    script = "\n".join([*lines, "main() {", _SCRIPT.read_text(), "}", "main </dev/null"])

    def work() -> None:
        assets.run(*lab.ssh(host), "sudo bash", input=script)
        _first_token(host, _SCRIPTS_PORT, key)

    seconds = measure("script", work).seconds
    host.stop()
    return seconds


def at_full_speed(lab: Lab) -> Iterator[Figure]:
    turns = [(_by_gpunode(lab), _by_script(lab)) for _ in range(_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    yield Figure("Nothing to first token", ours, peer="shell script", theirs=theirs, at_most=1.15)


def _padded_model(lab: Lab) -> Json:
    """The real model, followed by zeros that are downloaded, verified and mapped like weights."""
    path = Path(shutil.copy(assets.chat_model(), lab.folder))
    os.truncate(path, _PADDED_BYTES)
    source: Json = lab.downloads.add_file("padded/smol.gguf", path)
    return source


def over_a_slow_link(lab: Lab) -> Iterator[Figure]:
    files = serving.sources(lab) | {"MODEL": _padded_model(lab)}
    paths = [source["url"].removeprefix(lab.downloads.url) for source in files.values()]
    size = sum(lab.downloads.files[path].stat().st_size for path in paths)
    lab.downloads.link = link.throttled()
    floor = size / lab.downloads.link.per_second
    ours = _by_gpunode(lab, files["MODEL"])
    expect(ours > floor >= _LEAST_SECONDS, f"the downloads took less than {floor:.0f} s")
    what = f"The same, with {size / 1e9:.1f} GB from the throttled server"
    yield Figure(what, ours, peer="the link's own time", theirs=floor, at_most=1.15)
