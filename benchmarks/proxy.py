"""A streamed answer through the proxy, and straight from the engine."""

import statistics
from collections.abc import Iterator

from benchmarks import serving
from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect, up

_TOKENS = 32
_PAIRS = 10


def run(lab: Lab) -> Iterator[Figure]:
    [host] = lab.start(1)
    up(serving.stack_for(lab, host))
    proxy, engine, key = serving.endpoint(host)

    def seconds(port: int) -> float:
        command = serving.question(port, key, "Tell a long story about a river.", _TOKENS)
        *lines, taken = host.run(f"{command} -w '%{{time_total}}'").splitlines()
        tokens = sum('"content":"' in line for line in lines)
        expect(tokens == _TOKENS and "data: [DONE]" in lines, f"the answer has {tokens} tokens")
        return float(taken)

    seconds(engine)  # fills the prompt's cache for both
    times: dict[int, list[float]] = {proxy: [], engine: []}
    for port in [proxy, engine, engine, proxy] * (_PAIRS // 2):
        times[port].append(seconds(port))
    through, direct = (statistics.median(times[port]) for port in (proxy, engine))
    what = f"{_TOKENS} streamed tokens through the proxy"
    yield Figure(what, through, peer="the engine alone", theirs=direct, at_most=1.05)
