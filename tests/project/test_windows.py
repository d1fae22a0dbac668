"""The operator's side on Windows, as far as Linux can show it."""

import sys

import pytest

from gpunode.plan import uploads
from gpunode.spec.steps import Upload
from tests.support import assets
from tests.support.stacks import REPOSITORY

# Our modules alone are refused what Windows lacks: other packages look at the platform themselves.
IMPORT_AS_ON_WINDOWS = """
import builtins, importlib, sys
lacking, real = "fcntl grp posix pty pwd resource syslog termios tty".split(), __import__
def guarded(name, scope=None, *rest, **more):
    user = (scope or {}).get("__name__", "")
    if name in lacking and user.startswith(("gpunode", "components", "dynamic_providers")):
        raise ImportError(f"{user} imports {name}")
    return real(name, scope, *rest, **more)
builtins.__import__ = guarded
for name in sys.argv[1:]:
    importlib.import_module(name)
"""
POSIX_ONLY = ("gpunode.node", "gpunode.remote.ssh.sshd")  # on nodes, and for `provider: local`


@pytest.mark.slow("a process that imports everything")
def test_no_module_of_the_operator_imports_what_windows_lacks():
    packages = ("components", "dynamic_providers", "gpunode")
    paths = (path for package in packages for path in (REPOSITORY / package).rglob("*.py"))
    names = (".".join(path.relative_to(REPOSITORY).with_suffix("").parts) for path in paths)
    ours = [n for n in names if not n.startswith(POSIX_ONLY) and not n.endswith("__")]
    assets.run(sys.executable, "-c", IMPORT_AS_ON_WINDOWS, *ours)
    with pytest.raises(AssertionError, match="imports pwd"):
        assets.run(sys.executable, "-c", IMPORT_AS_ON_WINDOWS, "gpunode.remote.ssh.sshd")


def test_an_upload_is_the_same_without_the_files_modes(tmp_path, monkeypatch):
    tracked = {"bin/run é": (b"echo", 0o755), "lib/a.py": (b"#!x", 0o644), "a.cmd": (b"", 0o644)}
    others = {"bin/new": (b"#!/bin/sh", 0o755), "agent": (b"\x7fELF", 0o755), "n": (b"", 0o644)}
    for name, (content, mode) in (tracked | others).items():
        (path := tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(mode)
    assets.run("git", "init", "-q", tmp_path)
    assets.run("git", "add", *tracked, cwd=tmp_path / "files")
    upload = Upload.model_validate({"from": "files", "to": "/srv"})
    here = uploads.Reader(tmp_path).describe(upload)
    for name in tracked | others:  # as Python on Windows reports them
        (tmp_path / "files" / name).chmod(0o777 if name.endswith(".cmd") else 0o666)
    assert uploads.Reader(tmp_path).describe(upload) != here
    monkeypatch.setattr(uploads, "_IS_WINDOWS", True)
    assert uploads.Reader(tmp_path).describe(upload) == here
