"""How much of a conversation llama.cpp finds in its cache, behind the router and by round robin."""

import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect, opened
from benchmarks.meter import say
from benchmarks.streams import load, servers
from gpunode.node.serving import loopback
from tests.support import assets
from tests.support.stacks import ONE_THREAD

_MODEL = "smol"
_REPLICAS = 3
_CONVERSATIONS, _AT_ONCE, _TURNS = 16, 8, 5
_OPENING_WORDS, _LATER_WORDS, _ANSWER_TOKENS = 80, 20, 8
_WORDS = ("river", "stone", "bridge", "cloud", "horse", "garden", "winter", "lamp", "ship", "bread")


class _Turn(NamedTuple):
    prompt: int
    cached: int


def _replica(lab: Lab) -> servers.Server:
    port = loopback.free_port()
    command = [assets.conda("llamacpp") / "bin/llama-server", "--offline", "--no-webui"]
    command += ["--model", assets.chat_model(), "--alias", _MODEL, "--ctx-size", 4096, *ONE_THREAD]
    return servers.start(lab, port, [*command, "--host", "127.0.0.1", "--port", port])


def _converse(number: int, next_port: Callable[[], int]) -> list[_Turn]:
    """Both sides get the same questions, and no two conversations open alike."""
    chance, messages, turns = random.Random(number), [], []
    for length in [_OPENING_WORDS, *[_LATER_WORDS] * (_TURNS - 1)]:
        question = f"{' '.join(chance.choices(_WORDS, k=length))}. Tell a story with these words."
        messages.append({"role": "user", "content": question})
        body = {"model": _MODEL, "messages": messages, "max_tokens": _ANSWER_TOKENS}
        with loopback.request(
            next_port(),
            "/v1/chat/completions",
            body | {"temperature": 0},
            key=load.KEY,
            timeout=300,
        ) as response:
            expect(response.status == 200, f"a turn got status {response.status}")
            answer = json.load(response)
        messages.append(answer["choices"][0]["message"])
        turns.append(_Turn(answer["usage"]["prompt_tokens"], answer["timings"]["cache_n"]))
    return turns


def _percent_cached(title: str, ports: list[int]) -> float:
    """Sends each request to the next of the ports."""
    next_port, started = itertools.cycle(ports).__next__, time.monotonic()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        talks = list(pool.map(_converse, range(_CONVERSATIONS), itertools.repeat(next_port)))
    prompt, cached = map(sum, zip(*itertools.chain(*talks), strict=True))
    seconds = time.monotonic() - started
    say(f"  {title}: {cached} of {prompt} prompt tokens from the cache, in {seconds:.0f} s")
    return float(100 * cached / prompt)


def run(lab: Lab) -> Iterator[Figure]:
    with opened() as other:  # so that the router's replicas begin with empty caches too
        theirs = _percent_cached("round robin", [_replica(other).port for _ in range(_REPLICAS)])
    router = servers.router(lab, [_replica(lab) for _ in range(_REPLICAS)], _MODEL)
    ours = _percent_cached("the router", [router.port])
    what = f"Prompt tokens from the cache, {_REPLICAS} replicas"
    yield Figure(what, ours, "%", "round robin", theirs)
