"""A download goes on after a crash, and trusts only what was flushed."""

import itertools
import json
import os
import random

import pytest

from gpunode.common import files
from gpunode.common.step_errors import SourceUnavailable
from gpunode.node.install import download
from gpunode.node.install.download.ranges import Range, gaps, merged
from tests.support.downloads import digest
from tests.support.ranged_files import (
    CONTENT,
    OTHER,
    PATH,
    PATIENCE,
    RANGE,
    SHA256,
    Gate,
    in_a_process,
    start_of,
)
from tests.support.stacks import eventually

HOLES = (3 * RANGE, 11 * RANGE)


def listed(target):
    return files.read_json(target.with_name("a.part.ranges")).get("ranges", [])


@pytest.fixture
def url(downloads):
    return downloads.add_file("a", CONTENT)["url"]


@pytest.fixture
def broken_off(job, downloads, url, target, waits):
    def leave(sha256):
        downloads.cuts[PATH] = 7 * RANGE + 5
        with pytest.raises(SourceUnavailable):
            download.fetch(job, url, target, sha256)
        downloads.cuts.clear()
        downloads.requests.clear()

    return leave


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_after_kill_9_only_the_holes_are_fetched(job, downloads, url, target, sha256):
    gate = downloads.hooks[PATH] = Gate(lambda request: start_of(request) in HOLES)
    with in_a_process(job, url, target, sha256) as step:
        try:
            eventually(lambda: sum(b - a for a, b in listed(target)) == 18 * RANGE + 7, PATIENCE)
        finally:
            step.kill()
    part = target.with_name("a.part")
    assert part.stat().st_size <= len(CONTENT)
    with part.open("r+b") as file:  # a power cut may leave anything where nothing was flushed
        for hole in HOLES:
            os.pwrite(file.fileno(), OTHER[:RANGE], hole)
    gate.open()
    downloads.requests.clear()
    assert download.fetch(job, url, target, sha256) == SHA256
    assert set(downloads.ranges(PATH)) == {(hole, hole + RANGE - 1) for hole in HOLES}
    assert target.read_bytes() == CONTENT and list(target.parent.iterdir()) == [target]


def test_a_power_cut_at_any_moment_leaves_a_true_list(job, url, target, monkeypatch):
    """The disk is taken to hold only what was in the part when its last flush began."""
    part, disk, checked, written = target.with_name("a.part"), [b""], [], []
    fsync, replace, pwrite = os.fsync, os.replace, os.pwrite
    monkeypatch.setattr("gpunode.node.install.download.transfer._SAVE_SECONDS", 0.001)

    def flush(descriptor):
        if part.exists() and os.path.samestat(os.fstat(descriptor), part.stat()):
            disk.append(part.read_bytes())
        fsync(descriptor)

    def write(descriptor, data, position):
        assert part.with_name("a.part.ranges").exists()  # else it would pass for a gapless part
        if len(written) == 10:
            eventually(lambda: listed(target), PATIENCE)
        written.append(position)
        return pwrite(descriptor, data, position)

    def rename(old, new):
        ranges = [[0, None]] if new == target else files.read_json(part.parent / old)["ranges"]
        checked.extend(any(d[a:b] == CONTENT[a:b] for d in disk) for a, b in ranges)
        replace(old, new)

    for name, watcher in {"fsync": flush, "replace": rename, "pwrite": write}.items():
        monkeypatch.setattr(os, name, watcher)
    download.fetch(job, url, target, None)
    assert len(checked) > 1 and all(checked)


@pytest.mark.parametrize("length", [0, 1, 7 * RANGE + 5, len(CONTENT)])
def test_a_part_without_a_list_is_the_front_of_the_file(job, downloads, url, target, length):
    target.parent.mkdir()
    target.with_name("a.part").write_bytes(CONTENT[:length])
    download.fetch(job, url, target, SHA256)
    assert target.read_bytes() == CONTENT and min(downloads.ranges(PATH))[0] == length


@pytest.mark.parametrize("left", [OTHER[:RANGE], OTHER + b"!", CONTENT + b"!"], ids=len)
@pytest.mark.parametrize("sha256", [SHA256, None])
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_part_of_another_file_does_no_harm(job, downloads, url, target, left, sha256, has_ranges):
    if not has_ranges:
        downloads.rangeless.add(PATH)
    target.parent.mkdir()
    target.with_name("a.part").write_bytes(left)
    assert download.fetch(job, url, target, sha256) == SHA256
    assert target.read_bytes() == CONTENT


@pytest.mark.slow("many downloads")
@pytest.mark.parametrize("damage", ["empty list", "odd list", "no list", "no part", "short part"])
@pytest.mark.parametrize("sha256", [SHA256, None])
def test_damaged_leftovers_do_no_harm(job, url, target, broken_off, damage, sha256):
    broken_off(sha256)
    part, ranges = target.with_name("a.part"), target.with_name("a.part.ranges")
    {
        "empty list": lambda: ranges.write_bytes(bytes(40)),
        "odd list": lambda: ranges.write_text(json.dumps(files.read_json(ranges) | {"ranges": 1})),
        "no list": ranges.unlink,
        "no part": part.unlink,
        "short part": lambda: os.truncate(part, RANGE),
    }[damage]()
    assert download.fetch(job, url, target, sha256) == SHA256
    assert target.read_bytes() == CONTENT and list(target.parent.iterdir()) == [target]


def test_a_file_without_a_checksum_that_changed_since_starts_over(
    job, downloads, url, target, broken_off
):
    broken_off(None)
    downloads.files[PATH] = OTHER
    assert download.fetch(job, url, target, None) == digest(OTHER)
    assert target.read_bytes() == OTHER


def test_another_mirror_goes_on_where_the_first_stopped(
    job, downloads, target, broken_off, tmp_path
):
    broken_off(SHA256)
    (copy := tmp_path / "copy").write_bytes(CONTENT)
    download.fetch(job, downloads.add_file("b", copy)["url"], target, SHA256)
    assert target.read_bytes() == CONTENT and min(downloads.ranges("/b"))[0] == 7 * RANGE + 5


@pytest.mark.parametrize("seed", range(20))
def test_ranges_and_their_gaps_agree_with_sets(seed):
    chance = random.Random(seed)
    within, *given = (Range(*sorted(chance.choices(range(60), k=2))) for _ in range(6))
    covered = {byte for one in given for byte in range(*one)}
    held = merged(given)
    assert [byte for one in held for byte in range(*one)] == sorted(covered)
    assert all(one.end < following.start for one, following in itertools.pairwise(held))
    missing = [byte for gap in gaps(held, within) for byte in range(*gap)]
    assert missing == sorted(set(range(*within)) - covered)
