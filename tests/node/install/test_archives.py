"""An archive is unpacked while it arrives, only inside its folder, and only if it is right."""

import os
import stat
import threading

import pytest
import zstandard

from gpunode.common.step_errors import StepError
from gpunode.node.install import archives, tools
from gpunode.node.install.releases import Asset
from gpunode.node.job.context import Job
from gpunode.node.layout import Layout
from gpunode.node.system.processes import wait_until
from tests.support.assets import packed

NOISE = os.urandom(1 << 20)


@pytest.fixture
def install(tmp_path, downloads, monkeypatch):
    monkeypatch.setattr(archives, "has_zstd", lambda: False)
    monkeypatch.setattr(tools, "python_package", lambda *_: os.path.dirname(zstandard.__path__[0]))
    job = Job(Layout("user", tmp_path, tmp_path), "engine", {}, {}, {}, {})

    def run(content, name="a.tar.gz", sha256=None):
        file = downloads.add_file(name, content)
        asset = Asset(file["url"], sha256 or file["sha256"], tmp_path / "cache/a" / name)
        tools.unpack_release(job, asset, tmp_path / "tools/inside")
        assert os.listdir(tmp_path / "tools") == ["inside"] and not asset.target.exists()
        return tmp_path / "tools/inside"

    return run


@pytest.mark.parametrize(
    "entry", [("../outside", b"."), ("link", ".."), ("link", "/etc"), ("/outside", b".")]
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, install, entry):
    name = str(tmp_path) + entry[0] if entry[0].startswith("/") else entry[0]
    with pytest.raises(StepError, match="points outside"):
        install(packed([(name, entry[1])]))
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.zst"])
def test_it_is_not_read_again_once_it_has_arrived(install, monkeypatch, name):
    monkeypatch.delattr(archives, "unpack")
    entries = [("lib/a.so", "a.so.1"), ("lib/a.so.1", NOISE), ("run", b"#!/bin/sh")]
    content = packed(entries) if name.endswith("gz") else zstandard.compress(packed(entries, "w"))
    folder = install(content, name)
    assert (folder / "lib/a.so").is_symlink() and (folder / "lib/a.so").read_bytes() == NOISE
    assert os.access(folder / "run", os.X_OK)


def test_a_file_behind_a_link_is_unpacked_once_the_archive_is_verified(install):
    folder = install(packed([("lib/a", b"a"), ("lib64", "lib"), ("lib64/b", b"b")]))
    assert sorted(os.listdir(folder / "lib")) == ["a", "b"]


def test_a_wrong_checksum_leaves_nothing(tmp_path, install):
    with pytest.raises(StepError, match="has the checksum"):
        install(packed([("run", NOISE)]), sha256="0" * 64)
    assert os.listdir(tmp_path / "tools") == []


def test_what_is_no_archive_is_named(install):
    with pytest.raises(StepError, match=r"a\.tar\.gz cannot be unpacked"):
        install(NOISE)


def test_files_are_unpacked_before_the_end_arrives_and_no_other_user_gets_at_them(tmp_path):
    content = packed([("link", "first"), ("first", b"1"), ("second", NOISE)])
    reading, writing = os.pipe()
    quarantine = archives.Quarantine(place := tmp_path / "quarantine", 0)
    with open(reading, "rb") as stream:
        taking = threading.Thread(target=quarantine.take, args=("a.tar.gz", stream, None))
        taking.start()
        with open(writing, "wb") as pipe:
            pipe.write(content[: len(content) // 2])
            assert wait_until((place / "second").exists, 60)
            assert sorted(os.listdir(place)) == ["first", "second"]
            assert stat.S_IMODE(place.stat().st_mode) == 0o700
        taking.join()
    assert not quarantine.is_complete
