import os
from types import SimpleNamespace

import pytest

from gpunode.common.errors import GpunodeError
from gpunode.node.rpc import transfer
from gpunode.remote import pool
from gpunode.remote.errors import NodeError
from gpunode.remote.files import copy


@pytest.mark.parametrize("size", [0, 1, transfer.CHUNK, 2 * transfer.CHUNK + 1])
def test_an_upload_is_whole_and_skipped_when_equal(tmp_path, connection, size):
    source, target = tmp_path / "source", tmp_path / "new/folder/target"
    source.write_bytes(os.urandom(size))
    ends = (copy.here, str(source), pool.client(connection).files, str(target))
    assert copy.copy_file(*ends)
    assert target.read_bytes() == source.read_bytes()
    assert not copy.copy_file(*ends)
    assert list(target.parent.iterdir()) == [target]


def test_a_file_that_changes_on_the_way_leaves_the_old_one(tmp_path, connection):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_text("new")
    target.write_text("old")
    ends = (copy.here, str(source), pool.client(connection).files, str(target))
    with pytest.raises(NodeError, match="changed while it was being copied"):
        copy.copy_file(*ends, progress=lambda text: source.write_text("bad"))
    assert target.read_text() == "old"


def test_a_node_cannot_name_a_file_outside_the_folder(tmp_path):
    node = SimpleNamespace(
        is_folder=lambda path: True,
        describe=lambda path: {"type": "folder", "files": ["../outside"]},
    )

    with pytest.raises(GpunodeError, match="points outside"):
        list(copy.copy(node, "folder", copy.here, str(tmp_path / "target")))
