"""Runs the benchmarks, and prints their table. What they are doing goes to standard error."""

import argparse
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable

from benchmarks import (
    cold_request,
    first_token,
    flood,
    large_preview,
    many_files,
    many_nodes,
    office_week,
    proxy,
    unchanged,
)
from benchmarks.downloads import races
from benchmarks.figures import Figure, table
from benchmarks.lab import Lab, opened
from benchmarks.meter import say
from benchmarks.streams import affinity, router, tunnel
from tests.support.machines.hosts import network

BENCHMARKS: dict[str, Callable[[Lab], Iterable[Figure]]] = {
    "unchanged": unchanged.run,
    "first-token": first_token.at_full_speed,
    "slow-link": first_token.over_a_slow_link,
    "25-nodes": many_nodes.beside_one_node,
    "100-nodes": many_nodes.beside_the_floor,
    "250-nodes": large_preview.run,
    "many-files": many_files.run,
    "download": races.one_file,
    "download-shards": races.shards,
    "download-unlimited": races.at_full_speed,
    "proxy": proxy.run,
    "flood": flood.run,
    "router": router.beside_litellm,
    "2000-streams": router.crowded,
    "tunnel": tunnel.run,
    "affinity": affinity.run,
    "cold-request": cold_request.run,
    "office-week": office_week.run,
}


def _run(name: str) -> list[Figure]:
    say(f"{name}: starting at a load average of {os.getloadavg()[0]:.1f}")
    started = time.monotonic()
    with opened() as lab:
        figures = list(BENCHMARKS[name](lab))
    say(f"{name}: {time.monotonic() - started:.0f} s in all")
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if os.geteuid() != 0:
        parser.error("the benchmarks need root, to start their hosts")

    # Every side runs as in a user's terminal. With Ctrl-C ignored, as in a background job,
    # Pulumi would wait 5 s for its provider to end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("PYTHONDONTWRITEBYTECODE", "SSH_AUTH_SOCK"):
        os.environ.pop(name, None)
    # Thousands of streams need more sockets than a shell allows by default.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    found: list[Figure] = []
    try:
        with network():
            for name in names:
                found += _run(name)
    finally:
        print(table(found))
    return int(any(figure.is_missed for figure in found))


sys.exit(main())
