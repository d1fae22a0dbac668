"""2 GB from a stand-in for the Hub, by gpunode and by its peers."""

import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.downloads import peers
from benchmarks.figures import Figure
from benchmarks.lab import Lab, expect
from benchmarks.meter import measure
from gpunode.common import Json, files
from tests.support import assets, link
from tests.support.downloads import digest
from tests.support.signing_hub import SigningHub
from tests.support.stacks import REPOSITORY

BYTES = 2_000_000_000
_SHARDS = 12
_MODEL, _FILE = "bench/model", "model.gguf"
_OURS, _ARIA2C, _HF, _CURL = "gpunode", "`aria2c -x8`", "`hf download`", "`curl` and `sha256sum`"


class _Race:
    def __init__(self, lab: Lab, names: list[str]) -> None:
        self._folder = lab.folder / "downloaded"
        self._files = {name: _noise(lab.folder / name, BYTES // len(names)) for name in names}
        self.server = lab.cleanup.enter_context(SigningHub())
        self.server.add_repository(_MODEL, self._files)
        self.peak_mb = 0.0

    @property
    def file(self) -> tuple[str, str, str]:
        """The address, name and checksum of the only file.

        The address is the CDN's. From the Hub, aria2c would get one for each range, mix them up
        and be left with one connection.
        """
        return self.server.signed(_FILE), _FILE, digest(self._files[_FILE])

    def ours(self, folder: Path) -> None:
        model: Json = {"hf": _MODEL}
        command = (sys.executable, "-m", "benchmarks.downloads.node", folder, self.server.hub.url)
        printed = assets.run(*command, json.dumps(model), cwd=REPOSITORY)
        self.peak_mb = max(self.peak_mb, float(printed))

    def medians(self, rounds: int, sides: Mapping[str, peers.Download]) -> dict[str, float]:
        taken = [
            {name: self._time(name, one) for name, one in sides.items()} for _ in range(rounds)
        ]
        return {name: statistics.median(turn[name] for turn in taken) for name in sides}

    def _time(self, side: str, download: peers.Download) -> float:
        self._folder.mkdir()
        os.sync()  # so that no side pays for what another wrote
        seconds = measure(side, lambda: download(self._folder)).seconds
        for name, original in self._files.items():
            found = files.checksum_if_present(self._folder / name)
            expect(found == digest(original), f"{side} did not download {name}")
        shutil.rmtree(self._folder)
        return seconds


def _noise(path: Path, size: int) -> Path:
    """No two blocks are alike, so a misplaced range changes the checksum."""
    block = os.urandom(files.BLOCK)
    with path.open("wb") as file:
        for position in range(0, size, len(block)):
            file.write((os.urandom(16) + block[16:])[: size - position])
    return path


def one_file(lab: Lab) -> Iterator[Figure]:
    race = _Race(lab, [_FILE])
    race.server.cdn.link = throttled = link.throttled()
    took = race.medians(1, {_OURS: race.ours, _ARIA2C: peers.aria2c(*race.file)})
    what, floor = "One file of 2 GB, throttled", BYTES / throttled.per_second
    yield Figure(what, took[_OURS], peer=_ARIA2C, theirs=took[_ARIA2C], at_most=1.1)
    yield Figure(what, took[_OURS], peer="the link alone", theirs=floor, at_most=1.15)


def shards(lab: Lab) -> Iterator[Figure]:
    race = _Race(lab, [f"model-{n + 1:05}-of-{_SHARDS:05}.gguf" for n in range(_SHARDS)])
    race.server.cdn.link = link.throttled()
    took = race.medians(1, {_OURS: race.ours, _HF: peers.hf(race.server.hub.url, _MODEL)})
    what = f"2 GB in {_SHARDS} shards, throttled"
    yield Figure(what, took[_OURS], peer=_HF, theirs=took[_HF], at_most=1)


def at_full_speed(lab: Lab) -> Iterator[Figure]:
    race = _Race(lab, [_FILE])
    took = race.medians(3, {_OURS: race.ours, _CURL: peers.curl(*race.file)})
    what = "One file of 2 GB, with no limit"
    yield Figure(what, took[_OURS], peer=_CURL, theirs=took[_CURL], at_most=1.1)
    yield Figure("The same: memory", race.peak_mb, "MB", at_most=100)
