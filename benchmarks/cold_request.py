"""From a request to a parked pool to its first token, beside the machine's own start."""

import statistics
import subprocess
import time
from collections.abc import Iterator

import httpx

from benchmarks import serving
from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect
from benchmarks.meter import say
from tests.simulators.server import TIME_SCALE
from tests.simulators.vast import Vast
from tests.support import pools
from tests.support.machines import visitors

_ROUNDS, _PAUSE = 5, 0.02


def _by_the_router(pool: pools.PoolStack) -> float:
    headers = {"Authorization": f"Bearer {pool.stack.outputs().api_key()}"}
    messages = [{"role": "user", "content": visitors.QUESTION}]
    body = {"model": "smol", "messages": messages, "max_tokens": 1, "temperature": 0}
    url = f"{pool.url}/chat/completions"
    with pool.router(), httpx.Client(headers=headers, timeout=120, trust_env=False) as http:
        time.sleep(5)  # a router is seldom asked in its first seconds
        started = time.monotonic()
        reply = http.post(url, json=body | {"stream": True}).text
        seconds = time.monotonic() - started
        expect('"content":"The"' in reply, f"the answer is {reply}")
        pool.await_running(0)
    return seconds


def _by_hand(cloud: Vast) -> float:
    """Starts the machine, and asks on the machine itself as soon as the cloud says that it runs."""
    [machine], started = cloud.machines(), time.monotonic()
    url, key = f"{cloud.url}/api/v0/instances/{machine['id']}/", {"Authorization": "Bearer key"}
    httpx.put(url, json={"state": "running"}, headers=key, trust_env=False).raise_for_status()
    while cloud.machines()[0]["actual_status"] != "running":
        time.sleep(_PAUSE)
    port, _, test_key = serving.endpoint(machine["_host"])
    ask = serving.question(port, test_key, visitors.QUESTION, 1)
    command = [*visitors.inside(machine["_host"]), "sh", "-c", ask]
    while b'"content":"The"' not in subprocess.run(command, capture_output=True).stdout:
        expect(time.monotonic() - started < 120, "the engine does not answer")
        time.sleep(_PAUSE)
    seconds = time.monotonic() - started
    machine["_host"].run("touch /opt/gpunode/limits/parking")  # as the router's parking does
    cloud.stop(machine)
    return seconds


def run(lab: Lab) -> Iterator[Figure]:
    cloud, stack = lab.cleanup.enter_context(Vast(lab.hosts)), lab.empty_stack()
    stack.environment |= cloud.environment | {"GPUNODE_TIME_SCALE": str(TIME_SCALE)}
    lab.downloads.add_makers()
    pool = pools.PoolStack(stack, pools.OnVast(cloud))
    pool.up()
    pool.await_running(0)
    # From here on the cloud, its rate limits and our waits for it take real time.
    del stack.environment["GPUNODE_TIME_SCALE"]
    ahead = cloud.clock() - time.monotonic()
    cloud.clock = lambda: time.monotonic() + ahead
    turns = []
    for _ in range(_ROUNDS):
        turns.append(turn := (_by_the_router(pool), _by_hand(cloud)))
        say("  by the router {:.2f} s, by hand {:.2f} s".format(*turn))
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    yield Figure("A cold request's first token", ours, peer="start and load", theirs=theirs)
    yield Figure("The same: what the router adds", ours - theirs, at_most=2)
