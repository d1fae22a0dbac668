"""A small file that takes many ranges, and ways to misbehave at one of them."""

import itertools
import random
import subprocess
import sys
import threading

from tests.support.downloads import digest
from tests.support.stacks import REPOSITORY

RANGE = 50_000
CONTENT = random.Random(0).randbytes(20 * RANGE + 7)
OTHER = random.Random(1).randbytes(len(CONTENT))
SHA256, PATH = digest(CONTENT), "/files/a"
PATIENCE = 120  # only a test that fails waits this long

_STEP = f"""
import sys
from pathlib import Path
from gpunode.node.install import download
from gpunode.node.install.download import lanes
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout

lanes.FIRST_RANGE = lanes.SHORTEST_RANGE = lanes.LONGEST_RANGE = {RANGE}
root, url, target, sha256 = sys.argv[1:]
job = Job(Layout("user", Path(root), Path(root)), "step", {{}}, {{}}, {{}}, {{}})
download.fetch(job, url, Path(target), sha256 or None)
"""


def in_a_process(job, url, target, sha256=SHA256):
    command = [sys.executable, "-c", _STEP, job.layout.root, url, target, sha256 or ""]
    return subprocess.Popen(command, cwd=REPOSITORY)


def start_of(request):
    return int((request.headers["Range"] or "=0-").partition("=")[2].partition("-")[0])


def at_request(number, action):
    """A hook that acts once, on the request with this number. The first has 1."""
    numbers = itertools.count(1)
    return lambda request: action() if next(numbers) == number else None


class Gate:
    """A hook that holds back the requests that `holds` chooses, until it is opened."""

    def __init__(self, holds):
        self._holds, self._opened, self.waiting = holds, threading.Event(), []

    def __call__(self, request):
        if not self._opened.is_set() and self._holds(request):
            self.waiting.append(request)
            self._opened.wait(PATIENCE)

    def open(self):
        self._opened.set()
