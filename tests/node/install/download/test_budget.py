"""A node has as many connections as help, and its downloads share them."""

import contextlib
import random
import statistics

import pytest

from gpunode.common import files
from gpunode.node.install.download.budget import Budget, Claim, Share, divided
from gpunode.node.install.download.tuning import MOST_CONNECTIONS
from tests.support.ranged_files import CONTENT, PATIENCE, Gate, in_a_process, start_of
from tests.support.stacks import eventually

TICK = 0.1


class Node:
    """Plays downloads against the real budget, on a pretend clock."""

    def __init__(self, *names):
        self.budget, self.open, self.now = Budget(), dict.fromkeys(names, 1), 0
        self._chance = random.Random(0)

    def run(self, seconds, speed_of, noise=0.0):
        """Returns the mean speed and the usual number of connections."""
        speeds, counts = [], []
        for _ in range(int(seconds / TICK)):
            self.now += TICK
            counts.append(count := sum(self.open.values()))
            speeds.append(speed_of(count) * self._chance.uniform(1 - noise, 1 + noise))
            for name, own in self.open.items():
                claim = Claim("hub", 1000, own, self.now, int(speeds[-1] * TICK * own / count))
                self.open[name] = self.budget.report(name, claim, 0)
        return statistics.mean(speeds), statistics.mode(counts)


def filled_by(connections):
    return lambda count: 50e6 * min(count / connections, 1)


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("needed", [1, 2, 5, 8, 20, 100])
def test_the_connections_settle_near_what_fills_the_link(names, needed):
    node, best = Node(*names), min(max(needed, len(names)), MOST_CONNECTIONS)
    speed, usual = node.run(300, filled_by(needed))
    assert best <= usual <= best * 4 / 3 and speed > 0.97 * filled_by(needed)(best)


def test_noise_costs_little():
    assert Node("a").run(600, filled_by(8), noise=0.3)[0] > 0.93 * 50e6


def test_a_server_that_slows_down_above_four_gets_four():
    assert Node("a").run(120, lambda count: count * 10e6 if count <= 4 else 15e6)[1] == 4


def test_the_number_follows_the_link():
    node = Node("a")
    usual = [node.run(300, filled_by(needed))[1] for needed in (16, 2, 8)]
    assert usual == [16, 2, 8]


def test_a_refusal_holds_for_all_files_of_that_host_and_passes():
    node = Node("a", "b")
    node.run(30, filled_by(8))
    node.open["a"] = node.budget.report("a", Claim("hub", 1, 1, node.now), refused_for=30)
    assert node.run(25, filled_by(8))[1] == 5
    assert node.run(60, filled_by(8))[1] == 8


def test_a_download_that_was_killed_loses_its_share():
    node = Node("a", "b")
    node.run(30, filled_by(8))
    del node.open["b"]
    assert node.run(10, filled_by(8))[1] == 8


@pytest.mark.parametrize("seed", range(30))
def test_shares_keep_every_limit_and_waste_nothing(seed):
    chance = random.Random(seed)
    claims = {str(n): Claim(chance.choice("xy"), chance.randint(1, 12), 0) for n in range(4)}
    limit, ceiling = chance.randint(1, 32), chance.randint(0, 9)
    shares = divided(limit, claims, {"x": ceiling})
    at_x, at_y = ([name for name in claims if claims[name].host == host] for host in "xy")
    most_at_x = min(max(ceiling, len(at_x)), sum(claims[name].wanted for name in at_x))
    usable = most_at_x + sum(claims[name].wanted for name in at_y)
    assert all(1 <= shares[name] <= claims[name].wanted for name in claims)
    assert sum(shares[name] for name in at_x) <= most_at_x
    assert sum(shares.values()) == min(max(limit, len(claims)), usable)


@pytest.mark.parametrize("left", [b"", bytes(9), b"[]", b'{"tuning": 1}', b'{"other": 1}'])
def test_a_damaged_budget_starts_afresh(tmp_path, left):
    (path := tmp_path / "budget").write_bytes(left)
    assert Share(path).renew(Claim("hub", 100, 1)) == 4


def test_steps_in_different_processes_share_one_budget(job, downloads, target):
    gate, budget = Gate(lambda request: start_of(request) > 0), job.layout.state / "downloads.json"

    def is_shared():
        found = files.read_json(budget)
        opened = [claim["open"] for claim in found.get("claims", {}).values()]
        return len(opened) == 2 and opened[0] == opened[1] == found["tuning"][0] // 2

    with contextlib.ExitStack() as cleanup:
        for name in "ab":
            downloads.hooks[f"/files/{name}"] = gate
            url = downloads.add_file(name, CONTENT)["url"]
            cleanup.enter_context(in_a_process(job, url, target.with_name(name)))
        cleanup.callback(gate.open)
        eventually(is_shared, PATIENCE)
    assert [path.read_bytes() for path in files.children(target.parent)] == [CONTENT] * 2
    assert files.read_json(budget)["claims"] == {}
