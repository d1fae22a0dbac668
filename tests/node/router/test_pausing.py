"""Root writes pauses into a folder that belongs to the router's user."""

import os

import pytest

from gpunode.common.scaling import pauses
from gpunode.common.step_errors import StepError
from gpunode.node.layout import Layout
from gpunode.node.router import pausing
from gpunode.node.system import accounts

PAUSE = pauses.by_park("a")


@pytest.fixture
def layout(tmp_path):
    return Layout("container", tmp_path / "root", tmp_path / "models")


@pytest.fixture
def home(layout):
    (path := accounts.home(layout, accounts.ROUTER)).mkdir(parents=True)
    return path


def test_any_user_can_read_a_pause_until_it_is_lifted(layout, home):
    before = os.umask(0o077)
    try:
        pausing.put(layout, [PAUSE])
    finally:
        os.umask(before)
    assert sorted(path.stat().st_mode & 0o777 for path in home.rglob("*")) == [0o644, 0o755]
    assert list(pauses.in_force(home)) == ["a"]
    pausing.put(layout, [pauses.by_park("a", is_lifted=True)] * 2)
    assert not pauses.in_force(home)


def test_a_node_without_a_router_gets_no_file(layout):
    pausing.put(layout, [PAUSE])
    assert not layout.root.exists()


def test_no_link_is_followed(layout, home, tmp_path):
    (other := tmp_path / "other").mkdir(mode=0o700)
    (other / "file").write_text("kept")
    (folder := home / pauses.FOLDER).symlink_to(other)
    with pytest.raises(StepError, match="cannot be written"):
        pausing.put(layout, [PAUSE])
    folder.unlink()
    folder.mkdir()
    (folder / pauses.file_name(PAUSE)).symlink_to(other / "file")
    pausing.put(layout, [PAUSE])
    assert list(pauses.in_force(home)) == ["a"]
    assert [path.read_text() for path in other.iterdir()] == ["kept"]
    assert other.stat().st_mode & 0o777 == 0o700
