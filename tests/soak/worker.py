"""A process of `scripts/soak`. The tests' helpers read their network's number as they load."""

import importlib
import os
import tempfile
import traceback
from pathlib import Path


def take_a_network(numbers):
    os.environ["PYTEST_XDIST_WORKER"] = f"gw{numbers.get()}"
    importlib.import_module("tests.conftest")  # for the environment that it sets


def play(seed, count):
    """Returns the moves that passed, and whether all went well."""
    from tests.soak.game import Game
    from tests.soak.pool.game import PoolGame
    from tests.soak.stack_file import first_file
    from tests.support.machines.hosts import network

    game = (PoolGame if first_file(seed).has_pool else Game)(seed, count)
    try:
        with network(), tempfile.TemporaryDirectory(prefix="gpunode-soak-") as folder:
            game.play(Path(folder))
    except Exception:
        print(f"seed {seed} FAILED\n{traceback.format_exc()}", flush=True)
        return game.passed, False
    return game.passed, True
