"""Plays several seeds side by side, each in a process and a network of its own."""

import argparse
import collections
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("moves", type=int, nargs="?", default=50, help="for each seed")
    parser.add_argument("seeds", type=int, nargs="*", default=range(1, 10))
    parser.add_argument("--jobs", type=int, default=2, help="how many seeds run at once")
    options = parser.parse_args()
    if min(options.moves, options.jobs) < 1:
        parser.error("the moves and --jobs must be 1 or more")
    if os.geteuid() != 0:
        parser.error("it needs root, to start hosts with systemd-nspawn")

    # A worker imports this module by its name, which `__main__` is not.
    from tests.soak.worker import play, take_a_network

    started, context = time.monotonic(), multiprocessing.get_context("spawn")
    numbers = context.SimpleQueue()
    for number in range(options.jobs):
        numbers.put(number)
    with ProcessPoolExecutor(options.jobs, context, take_a_network, (numbers,)) as workers:
        results = list(workers.map(play, options.seeds, [options.moves] * len(options.seeds)))
    failed = [seed for seed, (_, is_ok) in zip(options.seeds, results, strict=True) if not is_ok]
    moves = sum((passed for passed, _ in results), collections.Counter())
    for (kind, ending), count in sorted(moves.items()):
        print(f"{count:4}  {kind}: {ending}")
    total, seconds = moves.total(), time.monotonic() - started
    verdict = f"failed: seeds {', '.join(map(str, failed))}" if failed else "all passed"
    print(f"{total} moves done over {len(results)} seeds in {seconds:.0f} s; {verdict}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
