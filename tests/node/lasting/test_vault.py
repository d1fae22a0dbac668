import errno
import os
import shutil

import pytest

from gpunode.common import files
from gpunode.node.lasting import keeping
from gpunode.node.lasting.vault import Vault
from tests.support.stacks import AWKWARD


class Disk:
    def __init__(self, folder):
        self.top, self.mount, self.key = folder / "top", folder / "mount", folder / "key"
        self._known = folder / "known"
        self.key.write_text("a-key\n")
        self.vault = Vault(self.mount, self.key, self._known)
        files.write(self.top / "state/secret", "a secret", 0o600)
        files.write(self.top / "tools/one/program", "a program", 0o755)

    def save(self):
        self.vault.save(keeping.groups(keeping.Part("part", self.top, self.vault)))

    def archives(self):
        return set(self.mount.glob("?" * 64))

    def content(self):
        return {
            path: (path.lstat().st_mode, path.is_file() and (files.stamp(path), path.read_bytes()))
            for path in self.top.rglob("*")
        }

    def wipe_and_restore(self):
        shutil.rmtree(self.top)
        self._known.unlink()
        return self.vault.restore()


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


def test_files_come_back_as_they_were_and_cannot_be_read_meanwhile(disk):
    for name in (f"{AWKWARD}\n", "--exclude=*", os.fsdecode(b"\xff")):
        (disk.top / name).write_text("a secret")
    (disk.top / "empty").mkdir(0o700)
    (disk.top / "link").symlink_to("/nowhere")
    disk.save()
    before, archives = disk.content(), disk.archives()
    assert not any(b"secret" in path.read_bytes() for path in disk.mount.iterdir())
    assert disk.wipe_and_restore() and disk.content() == before
    assert os.readlink(disk.top / "link") == "/nowhere"
    disk.save()
    assert disk.archives() == archives


def test_only_what_has_changed_is_written_and_what_was_deleted_stays_so(disk):
    disk.save()
    before = disk.archives()
    (disk.top / "state/secret").unlink()
    disk.save()
    assert len(before - disk.archives()) == len(disk.archives() - before) == 1
    assert disk.wipe_and_restore() and files.children(disk.top / "state") == []


def test_what_was_deleted_from_the_mount_is_saved_again(disk):
    disk.save()
    before = disk.content()
    shutil.rmtree(disk.mount)
    disk.save()
    assert disk.wipe_and_restore() and disk.content() == before


@pytest.mark.parametrize("change", ["archive", "missing", "index", "key"])
def test_a_change_is_noticed_and_no_later_save_deletes_the_rest(disk, change):
    disk.save()
    largest = max(disk.archives(), key=files.stamp)
    if change == "missing":
        largest.unlink()
    else:
        path = {"archive": largest, "index": disk.mount / "index", "key": disk.key}[change]
        path.write_bytes(path.read_bytes() + b" ")
    names = {path.name for path in disk.archives()}
    assert not disk.wipe_and_restore()
    disk.save()
    kept = {path.name for path in files.children(disk.mount / "damaged")}
    assert kept == {"archive": {largest.name}, "missing": set()}.get(change, names)


def test_a_full_mount_keeps_the_former_copy(disk, monkeypatch):
    disk.save()
    before, archives = disk.content(), disk.archives()
    for name in ("state/more", "tools/one/more"):
        (disk.top / name).write_text("more")
    room = iter([True])

    def flush(descriptor):
        if not next(room, False):
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "fsync", flush)
        disk.save()
    assert set(disk.mount.iterdir()) == {*archives, disk.mount / "index"}
    assert disk.wipe_and_restore() and disk.content() == before
