"""A pool of three llama.cpp nodes on Vast.ai's simulator, behind `gpunode router`."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support import pools
from tests.support.clients import steady
from tests.support.stacks import eventually


def test_a_pool_follows_its_load_and_parks_without_its_router(stack, hosts, downloads, vast):
    downloads.add_makers()
    pool = pools.PoolStack(stack, pools.OnVast(vast), count=3, target=2, up_after="1h")
    pool.keys["clients"] = ["default", "leaver"]
    pool.up()
    with pool.router():
        pool.await_running(0)
        nothing_but_inference_with_a_valid_key_wakes_it(pool)
        fifty_requests_at_once_start_one_node_once(pool)
        people_come_and_go_while_it_stays_parked(pool)
        a_taken_gpu_is_passed_over(pool)
        it_rises_and_falls_with_no_failed_request(pool)
    for step in ("starting", "serving", "parking"):
        its_nodes_park_after_the_router_is_killed(pool, step)
    stack.destroy()
    assert vast.leftovers() == []


def client_of(pool, name="default"):
    return steady.client(pool.url, pool.stack.outputs().api_key(name))


@contextlib.contextmanager
def starting(pool, count):
    """The block asks the cloud for that many starts, and the pool is parked after it."""
    before = pool.site.starts()
    yield
    if not count:
        time.sleep(2)  # a wake would have been asked for by now
    pool.await_running(0)
    assert pool.site.starts() - before == count


def nothing_but_inference_with_a_valid_key_wakes_it(pool):
    key = {"Authorization": f"Bearer {pool.stack.outputs().api_key()}"}
    with starting(pool, 0), httpx.Client(base_url=pool.url, trust_env=False) as http:
        assert [model["id"] for model in http.get("/models", headers=key).json()["data"]] == [
            "smol"
        ]
        assert http.get(pool.url.replace("/v1", "/healthz")).status_code == 200
        assert http.post("/completions", json={"model": "smol"}).status_code == 401
        assert http.post("/completions", json={"model": "other"}, headers=key).status_code == 404
        assert http.post("/completions", content="{", headers=key).status_code == 400
        statuses = json.loads(pool.stack.gpunode("status", "--json"))
        assert {statuses[f"chat-{n}"]["status"] for n in range(3)} == {"parked"}


def fifty_requests_at_once_start_one_node_once(pool):
    """Some of them go through a second router."""
    key = pool.stack.outputs().api_key()
    with pool.second_router() as other, starting(pool, 1), ThreadPoolExecutor(50) as threads:
        clients = [steady.client(url, key) for url in (pool.url, other)]
        sent = [steady.Request(is_streamed=n % 3 == 0, tokens=2) for n in range(50)]
        list(threads.map(lambda n: sent[n].send(clients[n % 2]), range(50)))
        assert all(request.is_whole for request in sent), sent


def people_come_and_go_while_it_stays_parked(pool):
    leaver = client_of(pool, "leaver")
    with starting(pool, 0):
        pool.keys["clients"] = ["default", "newcomer"]
        pool.scale["up_after"] = "2s"
        assert not [name for name in pool.up().changes if name.startswith("chat-")]
        refused = steady.Request(is_streamed=False).send(leaver)
        assert isinstance(refused.error, openai.AuthenticationError)
    with starting(pool, 1):
        assert steady.Request(is_streamed=True).send(client_of(pool, "newcomer")).is_whole


def a_taken_gpu_is_passed_over(pool):
    cloud = pool.site.cloud
    with starting(pool, 2):
        cloud.switch_on("start_queued", times=1)
        assert steady.Request(is_streamed=True).send(client_of(pool)).is_whole
        assert pool.site.running() == 1  # so the queued start was cancelled


def it_rises_and_falls_with_no_failed_request(pool):
    client, seen = client_of(pool), [0]

    def passes(count):
        def is_there():
            if (running := pool.site.running()) != seen[-1]:
                seen.append(running)
            return running == count

        eventually(is_there, 180)

    with steady.Trickle(client) as trickle:
        passes(1)
        trickle.go_on()
        with steady.Crowd(client) as crowd:
            passes(3)
            eventually(lambda: len(pool.answering_nodes()) == 3, 180)
        passes(1)
    passes(0)
    assert [count for count in seen if count != 2] == [0, 1, 3, 1, 0]
    assert not (failed := trickle.failed + crowd.failed), failed


def its_nodes_park_after_the_router_is_killed(pool, step):
    cloud, client = pool.site.cloud, client_of(pool)
    with pool.router() as router:

        def kill():
            os.killpg(router.pid, signal.SIGKILL)
            router.wait()

        if step == "starting":
            cloud.after_call = lambda call: pool.site.asks_for(call, "running") and kill()
            assert steady.Request(is_streamed=True).send(client).error
        elif step == "serving":
            with steady.Crowd(client):
                eventually(lambda: len(pool.answering_nodes()) == 3, 180)
                kill()
        else:  # the node is drained, and the cloud has not stopped it
            assert steady.Request(is_streamed=True).send(client).is_whole
            cloud.switch_on("stop_fails")
            calls = len(cloud.calls)
            eventually(lambda: any(pool.site.asks_for(c, "stopped") for c in cloud.calls[calls:]))
            kill()
            cloud.switch_off("stop_fails")
        cloud.after_call = lambda call: None
        assert router.wait(60) and pool.site.running()
    pool.await_running(0)
