"""Two moves of the random operator of a pool. `scripts/soak` makes many."""

import signal

import httpx
import pytest

from tests.soak.pool import clients
from tests.soak.pool.game import PoolGame
from tests.soak.stack_file import first_file

SEED = 11610


def is_noticed(words):
    return pytest.raises(AssertionError, match=words)


def break_each_promise(world, promises):
    [instance], router, key = world.vast.instances, world.routers[-1], promises.keys["default"]
    [held] = clients.send(router.url, key, is_held=True)
    assert held.begun().has_begun  # it keeps the node running

    def start_it():
        url, headers = (
            f"{world.vast.url}/api/v0/instances/{instance}/",
            {"Authorization": "Bearer key"},
        )
        httpx.put(url, json={"state": "running"}, headers=headers, trust_env=False)

    with is_noticed("0 nodes were to start"), promises.starting(0):
        start_it()
    with is_noticed("started twice"), promises.starting(1):
        start_it()
        start_it()
    promises.revoked.add(key)
    with is_noticed("was to get 401"):
        promises.check_revoked_keys(router.url)
    with is_noticed("are not parked"):
        promises.check_parks(seconds=0)
    router.end(signal.SIGKILL)
    with is_noticed("1 of 1 requests failed"):
        promises.check_answers([held])
    router.log.write_text("Traceback")
    with is_noticed("printed a traceback"):
        promises.check_after_a_scene()
    promises._volume_of["vast", 0] = 1  # as if it had had one
    with is_noticed("lost its volume"):
        promises.check_now()
    world.write(first_file(SEED))  # with the client that the moves have removed
    with is_noticed("the preview shows changes"):
        promises.check_preview()


def test_a_pool_keeps_its_promises_through_two_moves_and_each_check_can_fail(rig_image, tmp_path):
    game = PoolGame(SEED, count=2)
    # Another version of Hypothesis, or another rule, may call for another seed.
    assert [move.words for move in game.moves] == [
        "kill the router while a node wakes, and leave it dead",
        "remove a client while parked, with a router",
    ]
    game.play(tmp_path, before_destroy=break_each_promise)
