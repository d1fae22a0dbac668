"""A few moves of the random operator. `scripts/soak` makes many."""

import pytest

from tests.soak.game import Game


def break_each_promise(world, promises):
    """In the reverse of the checks' order, so that no damage needs undoing."""
    [machine], [vm] = world.machines().values(), world.hyperstack.machines()

    def is_noticed(words):
        with pytest.raises(AssertionError, match=words):
            promises.check_now()

    machine.host.run("systemctl stop 'gpunode-proxy.*'")
    is_noticed("the endpoint of")
    machine.host.run("systemctl stop gpunode-limits")
    is_noticed("no watchdog runs")
    world.hyperstack.vms[0] = vm | {"id": 0}
    is_noticed("the cloud has")
    (machine.home / "db/marker").unlink()
    is_noticed("has lost ~/db/marker")
    del world.hyperstack.vms[0]


def test_the_promises_hold_through_a_few_moves_and_each_check_can_fail(rig_image, tmp_path):
    game = Game(seed=101, count=4)
    game.play(tmp_path, before_destroy=break_each_promise)
    # Another version of Hypothesis, or another rule, may call for another seed.
    assert {("kill", "killed"), ("take back", "done"), ("fail", "failed")} <= game.passed.keys()
