"""The user's own files keep their content, owner and mode, or get them back."""

import errno
import itertools
import os

import pytest

from gpunode.node.steps import volume
from gpunode.remote.files import copy
from tests.support.steps import Node

OWNER = (4321, 4322) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
UPLOAD = {"from": "etc", "to": "etc"}


def private(path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"own \xff\n")
    path.chmod(0o600)
    os.chown(path, *OWNER)
    return path


def settings(path):
    status = path.stat()
    return status.st_mode & 0o7777, (status.st_uid, status.st_gid)


def tree(folder):
    return {
        path: os.readlink(path) if path.is_symlink() else (path.read_bytes(), settings(path))
        for path in folder.rglob("*")
        if not path.is_dir()
    }


def furnished(node):
    (node.project / "etc/deep").mkdir(parents=True)
    for name in ("file", "link", "dangling", "deep/new"):
        (node.project / "etc" / name).write_text("uploaded")
        (node.project / "etc" / name).chmod(0o644)
    private(node.home / "etc/file")
    (node.home / "etc/link").symlink_to(f"../{private(node.home / 'real').name}")
    (node.home / "etc/dangling").symlink_to("nowhere")
    return node


@pytest.fixture
def node(tmp_path, monkeypatch):
    return furnished(Node(tmp_path, monkeypatch))


@pytest.mark.parametrize("has_one_file_system", [True, False])
def test_an_upload_gives_back_what_it_replaced(node, monkeypatch, has_one_file_system):
    def refuse(*paths, **options):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not has_one_file_system:
        monkeypatch.setattr(os, "link", refuse)
    before = tree(node.home)
    node.up({"etc": {"upload": UPLOAD}})
    (node.project / "etc/file").write_text("second")
    node.up({"etc": {"upload": UPLOAD}})
    node.up({"renamed": {"upload": UPLOAD}})
    for name, text in {"file": "second", "link": "uploaded"}.items():
        assert (node.home / "etc" / name).read_text() == text
        assert settings(node.home / "etc" / name) == (0o600, OWNER)
    assert node.drift("renamed") == []
    node.destroy()
    assert tree(node.home) == before and node.warnings == []


def test_a_written_mode_holds_until_the_upload_leaves(node):
    node.up({"etc": {"upload": UPLOAD | {"mode": "644"}}})
    assert settings(node.home / "etc/file") == (0o644, OWNER)
    (node.project / "etc/file").unlink()
    node.up({"etc": {"upload": UPLOAD | {"mode": "644"}}})
    assert settings(node.home / "etc/file") == (0o600, OWNER)


def test_an_edited_upload_stays_with_the_original_beside_it(node):
    node.up({"etc": {"upload": UPLOAD}})
    (node.home / "etc/file").write_text("edited")
    node.destroy()
    former = node.home / "etc/.file.before-gpunode"
    assert (node.home / "etc/file").read_text() == "edited" and str(former) in node.warnings[0]
    assert former.read_bytes() == b"own \xff\n" and settings(former) == (0o600, OWNER)


def test_only_a_plain_file_is_replaced(node):
    os.mkfifo(node.home / "pipe")
    for to in ("pipe", "etc"):
        error = node.configure({"s": {"upload": {"from": "etc/file", "to": to}}}).apply("s")
        assert f"{node.home / to} is there and is no plain file" in error


def survives(work, operations):
    """Kills it before that many changes to the file system are made, unless it ends first."""
    if not (child := os.fork()):
        count = itertools.count()

        def fatal(operation):
            return lambda *a, **k: os._exit(1) if next(count) == operations else operation(*a, **k)

        for name in ("link", "replace", "unlink", "mkdir", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        os.fsync = lambda descriptor: None
        try:
            work()
            os._exit(0)
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 2
    return not status


@pytest.mark.slow("a process for each point")
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("killed", ["apply", "apply, and again", "remove"])
def test_a_kill_at_any_point_loses_nothing(tmp_path, monkeypatch, killed):
    for operations in itertools.count():
        node = furnished(Node(tmp_path / str(operations), monkeypatch))
        before = tree(node.home)
        node.configure({"etc": {"upload": UPLOAD}})
        if killed == "remove":
            assert not node.apply("etc")
            has_ended = survives(node.destroy, operations)
        else:
            has_ended = survives(lambda node=node: node.apply("etc"), operations)
        if killed == "apply, and again":
            assert not node.apply("etc")
        node.destroy()
        left = {p: v for p, v in tree(node.home).items() if not p.name.startswith(".gpunode-")}
        assert left == before and not node.warnings, operations
        if has_ended:
            break
    assert operations > 10


def test_a_copy_and_a_line_in_fstab_keep_owner_mode_and_link(tmp_path, monkeypatch):
    real, link = private(tmp_path / "real"), tmp_path / "link"
    link.symlink_to(real)
    monkeypatch.setattr(volume, "_FSTAB", link)
    volume._set_line("ours")
    assert real.read_bytes() == b"own \xff\nours\n"
    (tmp_path / "source").write_text("copied")
    assert copy.copy_file(copy.here, str(tmp_path / "source"), copy.here, str(link))
    assert real.read_text() == "copied" and link.is_symlink() and settings(real) == (0o600, OWNER)
